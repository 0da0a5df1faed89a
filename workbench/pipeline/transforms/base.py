"""What every transform of the weights provides, and what they share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from workbench.core import Recipe, Source
from workbench.engine import Output
from workbench.pipeline.loading import Model
from workbench.tasks import Encoded, Inputs, Task
from workbench.workspace import Session


class Transform(ABC):
    """A change to the PyTorch model, made before it is exported."""

    name = ""
    """The value of `Recipe.prune` that asks for it. One that has a field of its own overrides `wanted`."""
    about = ""
    """One line for the panel."""
    leaves_zeros = False
    """Whether the weights that it removes stay in the file, as zeros."""

    def wanted(self, recipe: Recipe) -> bool:
        return recipe.prune == self.name

    def check(self, model: Model) -> None:  # noqa: B027 - most transforms take any model
        """Raise a WorkbenchError if the transform cannot work on this model. It is called before any work is done."""

    @abstractmethod
    def apply(self, session: Session, model: Model) -> Model:
        """Return the model with new weights, which a stage has saved with `models.loading.save`."""


def with_weights(model: Model, saved: Output) -> Model:
    """Return the model with the weights that a stage has saved."""
    weights = model.weights.model_copy(update={"folder": saved.folder, "fingerprint": saved.cache_key})
    return replace(model, weights=weights, findings=(*model.findings, *saved.findings))


@dataclass(frozen=True)
class Fitting:
    """A model, and as much of the calibration data as a transform of it is fitted on."""

    source: Source
    task: Task
    calibration: Encoded
    amount: int

    @classmethod
    def of(cls, model: Model) -> "Fitting":
        amount = min(model.recipe.calibration_tokens, model.calibration.total_length)
        return cls(model.weights, model.task, model.calibration, amount)

    def inputs(self) -> Inputs:
        return self.task.inputs.load(self.calibration.folder).for_fitting(self.amount)
