"""Runs as the rows of a table, and which of them can share a plot."""

from pathlib import Path

from workbench.core.card import html_table, megabytes, milliseconds
from workbench.workspace import Run

COLUMNS = ["Run", "Size", "Latency", "Speed-up", "Quality", "Change"]


def short_name(path: str) -> str:
    name = Path(path).name
    return name if len(name) <= 34 else f"{name[:15]}\u2026{name[-18:]}"


def full_name(run: Run) -> str:
    return f"{run.name} ({short_name(run.job.model.name)})"


def difference(run: Run, other: Run) -> str | None:
    """Return what keeps `run` out of a plot with `other`, or None. A search's result is plotted with its trials."""
    shapes = [x.latency and (x.latency.batch_size, x.latency.length, x.latency.threads) for x in (run, other)]
    if not run.ok:
        return "no result"
    if (run.job.model.fingerprint, run.job.task) != (other.job.model.fingerprint, other.job.task):
        return "another model"
    # A run that set rows aside shares a plot with one that did not, since each is placed by its own drop.
    same_data = run.job.data.undivided().digest == other.job.data.undivided().digest
    if not same_data and all(trial.run_id != run.id for trial in other.trials):
        return "other data"
    if run.job.metric != other.job.metric or (
        run.quality and other.quality and run.quality.metric != other.quality.metric
    ):
        return "another metric"
    if other.ok and bool(run.generation) != bool(other.generation):
        return "timed as it writes" if run.generation else "no cache, so not timed as it writes"
    if run.timed_alike != other.timed_alike:
        return "another machine"
    return "another timing setting" if shapes[0] != shapes[1] else None


def on_one_scale(runs: list[Run]) -> list[Run]:
    """Return the runs with each one's speed on the scale of the newest that was timed like it."""

    def setting(run: Run) -> object:
        shape = run.latency and (run.latency.batch_size, run.latency.length, run.latency.threads)
        return run.timed_alike, shape

    def scaled(run: Run) -> Run:
        if run.latency:
            latency = latencies[setting(run)]
            if latency:
                run = run.replace(latency=run.latency.on_scale_of(latency))
        speed = run.generation
        if speed:
            run = run.replace(generation=speed.on_scale_of(writing[setting(run), speed.prompt_tokens]))
        return run

    latencies = {setting(run): run.latency for run in runs}
    writing = {(setting(run), run.generation.prompt_tokens): run.generation for run in runs if run.generation}
    return list(map(scaled, runs))


def rows(runs: list[Run]) -> list[list[str]]:
    """Return a row for each run, newest first: its id, and then its cells. A heading, which has no id, names the
    model, the metric and the data of the runs below it."""
    groups: dict[str, list[list[str]]] = {}
    for run in reversed(runs):
        quality = run.quality
        latency = run.latency
        data = run.job.data
        where = short_name(data.name)
        if data.part == "choosing":
            where += ", the rows that choose a search's winner"
        heading = short_name(run.job.model.name) + (f": {quality.metric} on {where}" if quality else "")
        cells = ["nothing fits" if run.fits_no_budget else "failed", "", "", "", ""]
        if run.ok and run.size and latency and quality:
            busy = " busy" if latency.busy or latency.baseline_busy else ""
            speedup = f"{latency.speedup:.1f}\u00d7{busy}"
            cells = [megabytes(run.size.total), milliseconds(latency.median_ms), speedup]
            speed = run.generation
            if speed:
                busy = " busy" if latency.busy else ""
                cells[1:] = [f"{speed.tokens_per_second:.0f} tokens/s", f"{speed.speedup:.1f}\u00d7{busy}"]
            cells += [quality.shown(quality.figure), quality.change(quality.drop)]
        groups.setdefault(heading, []).append([run.id, run.name, *cells])
    return [row for heading, members in groups.items() for row in (["", heading], *members)]


def trials_table(search: Run, runs: list[Run]) -> str:
    """Return an HTML table of what a search tried, in order."""
    stored = {run.id: run for run in runs}
    table = []
    for trial in search.trials:
        run = stored.get(trial.run_id)
        speed = f"{run.latency.speedup:.1f}\u00d7" if run and run.latency else ""
        outcome = "chosen" if search.ok and run and run.recipe == search.recipe else ""
        table.append(
            [f"#{run.number} {trial.label}" if run else trial.label, speed, f"{trial.estimated_drop:g}", outcome]
        )
    return html_table(["The search tried", "Speed-up", "Estimated loss", ""], table) if table else ""
