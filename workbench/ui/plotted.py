"""Which runs the Results tab plots, and the caption that says what is left out or in doubt."""

from collections.abc import Callable
from typing import Any

from workbench.ui.listing import cannot_tell_apart, difference
from workbench.ui.plots import overview, sweep_curves
from workbench.ui.screen import Screen
from workbench.workspace import Run

MAX_KEPT = 32
_DRAWN: dict[str, str] = {}
"""The latest plots, so that a slider can go back and forth without waiting for them."""


def plots_of(screen: Screen) -> tuple[str, str]:
    """Return the plots as SVG, and their caption."""
    run = screen.current
    if run is None or not run.ok:
        return "", ""
    measured = [each for each in screen.runs if each.ok and each.quality]
    if screen.swept and not screen.ticked and (run.id in screen.sweep or not run.number):
        points = [each for each in measured if each.id in screen.sweep or each.id == run.id]
        if points:
            ordered = sorted(points, key=lambda each: [*screen.sweep, run.id].index(each.id))
            caption = f"This is the sweep of {screen.swept}. Tick Compare to plot other runs."
            return _drawn(sweep_curves, ordered, run.id, screen.swept), caption + _ties(run, points)

    # Until a run has a quality, the plots show the earlier runs that it will join.
    basis = run if run.quality else _newest_like(run, measured)
    if basis is None:
        return "", ""
    wanted = [x for x in measured if not screen.ticked or x.id in (*screen.ticked, basis.id)]
    wanted = [x for x in wanted if x.number or x.id == run.id]
    plotted = [x for x in wanted if not difference(x, basis)]
    left_out: dict[str, list[Run]] = {}
    for other in wanted:
        reason = difference(other, basis)
        if reason:
            left_out.setdefault(reason, []).append(other)
    reasons = "; ".join(f"{_numbers(runs)} ({reason})" for reason, runs in left_out.items())
    caption = f"Not in these plots: {reasons}." if reasons else ""
    return _drawn(_overview, plotted, basis.id, run.quality is not None), (caption + _ties(run, plotted)).strip()


def _newest_like(run: Run, measured: list[Run]) -> Run | None:
    def subject(each: Run) -> object:
        return each.job.model.fingerprint, each.job.data.undivided().digest

    return next((other for other in reversed(measured) if subject(other) == subject(run)), None)


def _overview(runs: list[Run], basis: str, is_chosen: bool) -> str:
    return overview(runs, next(run for run in runs if run.id == basis), is_chosen)


def _drawn(draw: Callable[..., str], runs: list[Run], *options: Any) -> str:
    key = repr([options, *((x.id, x.number, x.latency, x.generation, x.quality) for x in runs)])
    if key not in _DRAWN:
        if len(_DRAWN) >= MAX_KEPT:
            _DRAWN.pop(next(iter(_DRAWN)))
        _DRAWN[key] = draw(runs, *options)
    return _DRAWN[key]


def _ties(run: Run, plotted: list[Run]) -> str:
    tied = [other for other in plotted if other.id != run.id and cannot_tell_apart(run, other)]
    return f" The timing cannot tell this run from {_numbers(tied)}." if tied else ""


def _numbers(runs: list[Run]) -> str:
    return ", ".join(f"#{run.number}" for run in runs)
