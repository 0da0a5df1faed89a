"""The one shape that every target has."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.cache import Entry
from workbench.recipe import Recipe
from workbench.run import Job, Source
from workbench.steps import Steps

if TYPE_CHECKING:
    import numpy as np

    from workbench.measure.verify import Runner
    from workbench.tasks.tokens import Batch


@dataclass(frozen=True)
class Order:
    """What a target is given to build from."""

    job: Job
    recipe: Recipe
    weights: Source
    """The model, pruned and repaired as the recipe says."""
    original: Entry
    example: Entry
    probes: Entry
    calibration: Entry
    unpruned: dict[str, tuple[int, ...]] | None


class Target(ABC):
    name: str
    title: str
    about: str
    file: str
    outline: str
    """The file that Netron draws."""
    attempt: str
    """The plainest Python that exports `module` with the tuple `inputs`. The doctor narrows failures with it."""
    needs_torch = True
    side_by_side = False
    """Whether several threads may each run a batch of their own."""

    pads = False
    """Whether the export pads its input to the next of several lengths, where the others take just one."""
    listing: str | None = None
    """A file with the graph as text."""

    def unavailable(self) -> str | None:
        """Why it cannot be used on this machine, if it cannot."""
        return None

    def fixed_shape(self, recipe: Recipe) -> tuple[int | None, int | None, tuple[int, ...]]:
        """The only batch size and the only length that the export takes, or None; and the lengths that it pads to."""
        if self.pads:
            return recipe.fixed_batch, None, recipe.lengths
        return recipe.fixed_batch, next(iter(recipe.lengths), None), ()

    @abstractmethod
    def export(self, steps: Steps, order: Order) -> Entry:
        """In float."""

    def check(self, steps: Steps, order: Order, exported: Entry) -> Entry:
        """The entry's result holds the "verification"."""
        inputs = (self.name, exported, order.probes, order.job.threads)
        return steps.stage("Verifying", "measure.verify:check", *inputs, torch=self.needs_torch)

    @abstractmethod
    def compress(self, steps: Steps, order: Order, exported: Entry) -> Entry:
        """The entry's result holds the model's "files", bytes by module path as "layers", and "operators"."""

    # The rest are called in a worker.

    def load(self, folder: Path, threads: int) -> "Runner":
        return self.open(folder / self.file, threads)

    @abstractmethod
    def open(self, path: Path, threads: int) -> "Runner":
        """Binds inputs by name, and gives the first output."""

    @abstractmethod
    def inputs(self, path: Path) -> dict[str, str | None]:
        """The names that a file takes, with their types where it says."""

    @abstractmethod
    def intermediates(self, path: Path, batch: "Batch") -> "Iterable[np.ndarray]":
        """All that the file computes on the way to its output."""

    @abstractmethod
    def profile(self, folder: Path, batch: "Batch", threads: int, scratch: Path) -> dict[str, Any]:
        """Milliseconds for one call, by name under "operators"."""


def quantization(recipe: Recipe) -> Recipe:
    """Without the pruning fields: the pruned weights already stand for those in a cache key."""
    return Recipe(**recipe.model_dump(exclude={"prune", "sparsity", "heads", "neurons", "calibration_tokens", "block"}))
