"""What a search is asked for."""

import math
from dataclasses import dataclass

from workbench.core import Recipe, WorkbenchError

DEFAULT_SECONDS = 600.0


@dataclass(frozen=True)
class Goal:
    max_drop: float
    objective: str
    seconds: float
    base: Recipe
    """What the user has chosen for a language model's every trial."""

    def __post_init__(self) -> None:
        if not isinstance(self.max_drop, int | float) or not math.isfinite(self.max_drop):
            message = f"max_drop={self.max_drop!r} cannot work. Give the points that may be lost, such as 1."
            raise WorkbenchError(message)
        if self.objective not in ("latency", "size"):
            raise WorkbenchError(f'objective={self.objective!r} cannot work. Give "latency" or "size".')
        if not isinstance(self.seconds, int | float) or not 0 < self.seconds <= 10**6:
            raise WorkbenchError(f"time_budget={self.seconds!r} cannot work. Give seconds, from above 0 to a million.")

    @property
    def budget(self) -> str:
        return "1 point" if self.max_drop == 1 else f"{self.max_drop:g} points"
