"""How a stage, inside its worker, says how far it is."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
Listener = Callable[[str, float | None], None]
listeners: list[Listener] = []


def report(detail: str, fraction: float | None = None) -> None:
    for listener in listeners:
        listener(detail, fraction)


def track(items: Sequence[T], detail: str = "") -> Iterator[T]:
    """Yield the items, and report progress about a hundred times on the way."""
    every = max(1, len(items) // 100)
    for index, item in enumerate(items):
        if index % every == 0:
            report(detail, index / len(items))
        yield item
