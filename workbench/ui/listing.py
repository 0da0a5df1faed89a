"""Runs as the rows of a table, and which of them can share a plot."""

from pathlib import Path

from workbench.core.card import megabytes, milliseconds
from workbench.workspace import Run

COLUMNS = ["Run", "Size", "Latency", "Speed-up", "Quality", "Change"]


def comparable(run: Run, other: Run) -> bool:
    """Return whether `run` can share a plot with `other`: it has the same setting, or is one of its search's trials."""

    def setting(run: Run) -> object:
        timing = run.latency and (run.latency.batch_size, run.latency.length, run.latency.threads)
        return run.job.model.fingerprint, run.job.task, run.job.data.digest, timing

    return run.ok and (setting(run) == setting(other) or any(trial.run_id == run.id for trial in other.trials))


def row(number: int, run: Run, with_model: bool) -> list[str]:
    kind = "trial: " if run.job.data.part == "choosing" else "found: " if run.trials else ""
    label = "search" if run.stage == "Searching" else kind + run.recipe.label
    model = Path(run.job.model.name).name
    model = model if len(model) <= 24 else f"{model[:10]}\u2026{model[-13:]}"
    name = f"#{number} {label}" + f" ({model})" * with_model
    if not (run.ok and run.size and run.latency and run.quality):
        return [run.id, name, "failed", "", "", "", ""]
    quality, latency = run.quality, run.latency
    timing = [milliseconds(latency.median_ms), f"{latency.speedup:.1f}\u00d7"]
    return [run.id, name, megabytes(run.size.total), *timing, f"{quality.figure:.1f}", quality.change(quality.drop)]


def rows(runs: dict[int, Run]) -> list[list[str]]:
    """Return a row for each run: its id, and then its cells."""
    several = len({run.job.model.name for run in runs.values()}) > 1
    return [row(number, run, several) for number, run in runs.items()]
