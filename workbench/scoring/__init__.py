"""Turns a model's outputs into answers and scores. Each kind of answer has a `Scorer`."""

from workbench.scoring.scorer import OutputPairs, Scored, Scorer, Tensor
