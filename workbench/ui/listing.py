"""Runs as the rows of a table, and which of them can share a plot."""

from pathlib import Path

from workbench.core.card import html_table, megabytes, milliseconds
from workbench.workspace import Run

COLUMNS = ["Run", "Size", "Latency", "Speed-up", "Quality", "Change"]


def short_name(path: str) -> str:
    name = Path(path).name
    return name if len(name) <= 24 else f"{name[:10]}\u2026{name[-13:]}"


def full_name(run: Run) -> str:
    return f"{run.name} ({short_name(run.job.model.name)})"


def difference(run: Run, other: Run) -> str | None:
    """Return what keeps `run` out of a plot with `other`, or None. A search's result is plotted with its trials."""
    shapes = [x.latency and (x.latency.batch_size, x.latency.length, x.latency.threads) for x in (run, other)]
    if not run.ok:
        return "no result"
    if (run.job.model.fingerprint, run.job.task) != (other.job.model.fingerprint, other.job.task):
        return "another model"
    if run.job.data.digest != other.job.data.digest and all(trial.run_id != run.id for trial in other.trials):
        return "other data"
    if run.timed_alike != other.timed_alike:
        return "another machine"
    return "another timing setting" if shapes[0] != shapes[1] else None


def on_one_scale(runs: list[Run]) -> list[Run]:
    """Return the runs with each one's latency on the scale of the newest that was timed like it."""

    def setting(run: Run) -> object:
        return run.timed_alike, run.latency and (run.latency.batch_size, run.latency.length, run.latency.threads)

    newest = {setting(run): run.latency for run in runs}
    scales = (newest[setting(run)] for run in runs)
    return [
        x.replace(latency=x.latency.on_scale_of(y)) if x.latency and y else x for x, y in zip(runs, scales, strict=True)
    ]


def rows(runs: list[Run]) -> list[list[str]]:
    """Return a row for each run: its id, and then its cells. A name has the model and the data where those vary."""
    models, data = {run.job.model.name for run in runs}, {run.job.data.name for run in runs if not run.job.data.part}

    def row(run: Run) -> list[str]:
        sources = [run.job.model.name] * (len(models) > 1) + [run.job.data.name] * (len(data) > 1)
        name = f"{run.name} ({', '.join(map(short_name, sources))})" if sources else run.name
        if not (run.ok and run.size and run.latency and run.quality):
            return [run.id, name, "nothing fits" if run.fits_no_budget else "failed", "", "", "", ""]
        quality, latency = run.quality, run.latency
        timing = [milliseconds(latency.median_ms), f"{latency.speedup:.1f}\u00d7"]
        timing[1] += " busy" * (latency.busy or latency.baseline_busy)
        score = f"{quality.figure:.1f} {quality.metric.removesuffix(' to the original')}"
        return [run.id, name, megabytes(run.size.total), *timing, score, quality.change(quality.drop)]

    return list(map(row, runs))


def trials_table(search: Run, runs: list[Run]) -> str:
    """Return an HTML table of what a search tried, in order."""
    stored, table = {run.id: run for run in runs}, []
    for trial in search.trials:
        run = stored.get(trial.run_id)
        speed = f"{run.latency.speedup:.1f}\u00d7" if run and run.latency else ""
        outcome = "chosen" if search.ok and run and run.recipe == search.recipe else ""
        table.append(
            [f"#{run.number} {trial.label}" if run else trial.label, speed, f"{trial.estimated_drop:.2f}", outcome]
        )
    return html_table(["The search tried", "Speed-up", "Estimated loss", ""], table) if table else ""
