"""The one shape that every target has."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.cache import Entry
from workbench.recipe import Recipe
from workbench.run import Job, Source, Verification
from workbench.steps import Steps

if TYPE_CHECKING:
    from workbench.measure.verify import Runner


@dataclass(frozen=True)
class Order:
    """What a target is given to build from."""

    job: Job
    recipe: Recipe
    weights: Source
    """The PyTorch model, pruned if the recipe says so."""
    original: Entry
    probes: Entry
    calibration: Entry
    unpruned: dict[str, tuple[int, ...]] | None


class Target(ABC):
    name: str
    outline: str
    """The file that Netron draws."""

    @abstractmethod
    def build(self, steps: Steps, order: Order) -> tuple[Entry, Verification]:
        """Export, verify and quantize, in the target's own order.

        The entry's result holds "files", the names of the model's files, and "layers", bytes by module path.
        """

    @abstractmethod
    def load(self, folder: Path, threads: int) -> "Runner":
        """Called in a worker."""
