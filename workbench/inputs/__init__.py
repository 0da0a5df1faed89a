"""Turns examples into a model's input arrays. Each kind of input has a `Reader`, which gives `Inputs`."""

from workbench.inputs.batches import (
    DECODER_IDS,
    MASK,
    Axes,
    Batch,
    Encoded,
    FixedShape,
    Inputs,
    Runner,
    shape_of,
    shape_text,
)
from workbench.inputs.reader import Reader
