"""What every transform of the weights is given, and what it gives back."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import Enum, auto

from workbench.core import Finding, Job, Recipe, Source, Training
from workbench.engine import Output
from workbench.inputs import Encoded, Inputs
from workbench.targets import Written
from workbench.tasks import Task
from workbench.workspace import Session


class Need(Enum):
    """What a transform can ask the pipeline for, beyond the weights."""

    CALIBRATION = auto()
    TEACHER = auto()


@dataclass(frozen=True)
class Fitting:
    """A model, and as much of the calibration data as a transform of it is fitted on."""

    source: Source
    task: Task
    calibration: Encoded
    amount: int

    def inputs(self) -> Inputs:
        return self.task.inputs.load(self.calibration.folder).for_fitting(self.amount)


@dataclass(frozen=True)
class Teacher:
    """The model before any transform."""

    original: Source
    quick: Written | None
    """The same as a verified INT8 file for ONNX Runtime, which answers several times sooner, if it can be made."""


@dataclass(frozen=True)
class Given:
    """The model as the earlier transforms left it, and whatever this one has said that it needs."""

    weights: Source
    task: Task
    recipe: Recipe
    timed_length: int
    threads: int
    calibration: Encoded | None = None
    teacher: Teacher | None = None

    def fitting(self, amount: int | None = None) -> Fitting:
        """Return the model with calibration data of this total length, or else of the recipe's."""
        assert self.calibration, "A transform that is fitted must list Need.CALIBRATION in its needs."
        amount = min(amount or self.recipe.calibration_tokens, self.calibration.total_length)
        return Fitting(self.weights, self.task, self.calibration, amount)


@dataclass(frozen=True, kw_only=True)
class Transformed:
    """What a transform has changed. What it leaves out stays as it was."""

    weights: Output | None = None
    """The output of a stage that has saved a new model with `models.loading.save`."""
    rounded: Output | None = None
    """The output of a stage that has chosen the integers for quantization to store."""
    recipe: Recipe | None = None
    """The recipe with the transform's own choices filled in."""
    findings: tuple[Finding, ...] = ()
    unpruned: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Each layer's heads, neurons or widths before the transform."""
    widths: tuple[int, ...] = ()
    training: Training | None = None


class Transform(ABC):
    """A change to the PyTorch model, made before it is exported."""

    name = ""
    """The value of `Recipe.prune` that asks for it. One that has a field of its own overrides `wanted`."""
    about = ""
    """One line for the panel."""
    needs: tuple[Need, ...] = ()
    leaves_zeros = False
    """Whether the weights that it removes stay in the file, as zeros."""

    def wanted(self, recipe: Recipe) -> bool:
        return recipe.prune == self.name

    def check(self, job: Job, task: Task, recipe: Recipe) -> None:  # noqa: B027 - most transforms take any model
        """Raise a WorkbenchError if the transform cannot work on this model. It is called before any work is done."""

    @abstractmethod
    def apply(self, session: Session, given: Given) -> Transformed:
        """Call the stages that do the work."""
