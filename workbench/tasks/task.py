"""A task pairs a kind of input with a model's head and a scorer."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from workbench.checkpoints import Original
from workbench.core import Examples, Source
from workbench.engine.code import added_code
from workbench.inputs import Inputs, Reader, Runner
from workbench.inputs.reader import Encoding, Question
from workbench.scoring import Scorer
from workbench.tasks.head import Head


class Sample(NamedTuple):
    """The bundled data that is used when the user gives none: files in `samples/`, or absolute paths."""

    evaluation: str
    calibration: str
    labels: Set[str] = frozenset()
    """The labels that a model must have for the sample's labels to count."""


class Clients(NamedTuple):
    """How other libraries load and ask the saved folder, for its README. A library with no entry is left out."""

    hub_task: str = ""
    """The Hub's name for the task."""
    optimum: tuple[str, str, str] | None = None
    """Optimum's class after "ORTModelFor", the pipeline's name, and what to ask it."""
    sentence_transformers: tuple[str, str] | None = None
    """The class, and the call to make."""
    javascript: str = ""
    """What to ask the pipeline of transformers.js."""
    javascript_texts: str = ""
    """Where that has no pipeline, its tokenizer's arguments up to the options."""


REVIEWS = Sample("reviews-evaluation.tsv", "reviews-calibration.tsv")
SAFE_SPARSITY = {"structured": 0.1, "magnitude": 0.2, "block": 0.05}


@dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    name: str
    reader: Reader
    head: Head
    scorer: Scorer
    aliases: tuple[str, ...] = ()
    stands_in_for: tuple[str, ...] = ()
    """The other tasks that a user may name and mean this one, where only this one suits the checkpoint."""
    sample: Sample = REVIEWS
    safe_sparsity: Mapping[str, float] = field(default_factory=SAFE_SPARSITY.copy)
    """For each kind of pruning, a sparsity that such models survive. docs/benchmarks.md has the measurements."""
    prunes_evenly: bool = False
    """Whether every layer loses the same share. A few examples show few of many classes, so the last layers, whose
    neurons each serve some classes, would seem idle."""
    can_cascade: bool = False
    """Whether its one output is a logit for each label of a text, so that a small model can answer in its place."""
    clients: Clients = field(default_factory=Clients)

    def __eq__(self, other: object) -> bool:
        """A task goes by its name, so that a worker's copy of it is the same task."""
        return isinstance(other, Task) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def cache_key(self) -> object:
        return self.name, self.head, added_code(self.reader, self.head, self.scorer)

    @property
    def inputs(self) -> type[Inputs]:
        return self.reader.inputs

    def encode(self, model: Source, examples: Examples) -> Encoding:
        """Return the examples as the model's inputs, with notes on what was changed."""
        return self.reader.encode(model, self.head.auto_class, examples)

    def template(self, model: Source, original: Original, files: Path) -> Encoding:
        """Return inputs to build batches of any shape from, and write to `files` what goes with every export."""
        inputs, notes = self.reader.template(model, self.head.auto_class, original, files)
        return inputs, notes + self.head.write_files(model, original, files)

    def ask(self, run: Runner, model: Source, question: Question) -> list[np.ndarray]:
        """Return a model's outputs for a question, ready for the scorer to describe."""
        answers = self.reader.ask(run, model, self.head.auto_class, question)
        return [self.scorer.trim_for_display(*answer) for answer in answers]
