"""A run in a few lines, as text and as HTML."""

from collections.abc import Iterable, Sequence
from html import escape
from itertools import chain, repeat
from pathlib import Path

from workbench.core.errors import Finding
from workbench.core.job import EXAMPLE, SAMPLE
from workbench.core.measurements import Cascade, Latency
from workbench.core.run import RunRecord
from workbench.core.traces import Mending

MUTED = "color:var(--wb-muted,var(--jp-ui-font-color2,#666))"
PROVISIONAL = f"font-style:italic;{MUTED}"
COLOURS = {
    "error": "var(--jp-error-color1,#c62828)",
    "warning": "var(--jp-warn-color1,#b26a00)",
    "info": "var(--jp-border-color1,#999)",
}


def megabytes(size: float) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e5 else f"{size / 1e3:.0f} kB"


def disk_text(use: dict[str, int]) -> str:
    parts = ", ".join(f"{kind} {megabytes(size)}" for kind, size in use.items())
    return f"The workspace takes {megabytes(sum(use.values()))}: {parts}."


def milliseconds(time: float) -> str:
    return f"{time:.1f} ms" if time >= 1 else f"{time:.2g} ms"


def _ratio_text(ratio: float, better: str, worse: str) -> str:
    if 0.95 < ratio < 1.05:
        return f"no {better}"
    return f"{ratio:.1f}\u00d7 {better}" if ratio > 1 else f"{1 / ratio:.1f}\u00d7 {worse}"


def speedup_text(latency: Latency) -> str:
    """Return how a latency compares with the original's, with the range in the same direction as the figure."""
    text = _ratio_text(latency.speedup, "faster", "slower")
    if not latency.speedup_range:
        return text
    is_slower = text.endswith("slower")
    low, high = sorted(1 / end if is_slower else end for end in latency.speedup_range)
    return f"{text} ({low:.1f} to {high:.1f})"


def timing_doubt(run: RunRecord) -> str:
    """Return the word that marks a timing which may not hold on this machine when it is quiet, if this is one."""
    latency = run.latency
    if run.timed_elsewhere:
        return "elsewhere"
    is_busy = latency and (latency.busy or (latency.baseline_busy and not run.generation))
    return "busy" if is_busy else ""


def verdict(run: RunRecord) -> str:
    """Return a run's headline. It keeps apart whether the export is right and what compression costs."""
    if run.fits_no_budget and not run.trials:
        return "The search ran out of time before any trial finished."
    if run.fits_no_budget:
        return "The search ended, and no recipe that it tried fits the budget."
    if not run.ok:
        return f"This run failed at the step \u201c{run.stage}\u201d."
    source = "your ONNX file" if run.job.model.is_graph else "PyTorch"
    export = "large model's export" if run.cascade else "export"
    matches = f"The {export} matches {source}." if run.verification else "The export has not been checked yet."
    if run.mended and not run.verification:
        matches = "Traced again, the mended file differs from the original only by rounding."
    quality = run.quality
    if not quality:
        return matches
    if quality.out_of:
        return f"{matches} The {quality.metric} is still being measured."
    if any(finding.code == "no-signal" for finding in run.findings):
        return f"{matches} The {quality.metric} tells nothing on this data."
    if not run.mended and run.job.model.is_graph and any(x.code == "already-quantized" for x in run.findings):
        return f"{matches} That file is quantized already, and only its original can show what that cost."
    cause = "Compression" if run.recipe.quantizes or run.recipe.changes_model or run.cascade else "The fixed length"
    cause = cause if cause == "Compression" or run.recipe.lengths else "The float model"
    cause = "It" if run.mended else cause
    if quality.drop < 0.05 * quality.point and quality.counts_errors:
        return f"{matches} {cause} does not raise the {quality.metric} on this data."
    if quality.drop < 0.05 * quality.point:
        return f"{matches} {cause} loses no {quality.metric} on this data."
    if quality.unit == "%":
        return f"{matches} {cause} raises {quality.metric} by {quality.drop:.1f}%."
    if quality.counts_errors:
        return f"{matches} {cause} raises the {quality.metric} by {quality.drop:.1f} points."
    return f"{matches} {cause} costs {quality.loss}."


def mending_text(mending: Mending) -> str:
    """Return what was done to a faulty file."""
    ways = {
        "Returned to float": mending.in_float,
        "Quantized again, with a scale for each channel and each token": mending.rounded_afresh,
    }
    sentences = [f"{way}: {', '.join(layers)}." for way, layers in ways.items() if layers]
    count = len(mending.in_float) + len(mending.rounded_afresh)
    changed = {0: "no layer changed", 1: "one layer changed"}.get(count, f"{count} layers changed")
    return " ".join([f"This is {mending.file} with {changed}.", *sentences])


def warnings_of(run: RunRecord) -> list[Finding]:
    """Return the findings that stand above a run's figures, wherever it is shown."""
    return [finding for finding in run.findings if finding.severity == "warning"]


def headlines(run: RunRecord) -> list[tuple[str, str, str]]:
    """Return each headline figure's value, how it compares with the original, and how it was measured."""
    figures = []
    size = run.size
    if size:
        zipped = f"; {megabytes(size.compressed_bytes)} zipped" if size.compressed_bytes else ""
        ratio = _ratio_text(size.original / size.total, "smaller", "larger")
        figures.append((megabytes(size.total), ratio, f"the original is {megabytes(size.original)}{zipped}"))
    speed = run.generation
    doubt = f" ({timing_doubt(run)})" if timing_doubt(run) else ""
    if speed and run.latency:
        value = f"{speed.tokens_per_second:.0f} tokens/s{doubt}"
        first = f"first token after {milliseconds(speed.first_token_ms)}"
        figures.append((value, _ratio_text(speed.speedup, "faster", "slower"), first))
    elif run.latency:
        latency = run.latency
        shape = latency.shape or f"{latency.batch_size} \u00d7 {latency.length}"
        threads = "threads" if latency.threads > 1 else "thread"
        setting = f"{shape} {latency.unit}".strip() + f", {latency.threads} {threads}"
        if latency.new_tokens:
            setting = f"to write {latency.new_tokens} tokens, on {latency.threads} {threads}"
        if run.cascade:
            setting = f"mean on real rows; {run.cascade.early:.0%} answered early"
        figures.append((milliseconds(latency.median_ms) + doubt, speedup_text(latency), setting))
    quality = run.quality
    if quality:
        ends = sorted(quality.interval, key=quality.after)
        change = f"{quality.change(quality.drop)} (95% interval {' to '.join(map(quality.change, ends))})"
        is_share = not (quality.own or quality.metric.startswith(("perplexity", "Spearman", "nDCG", "chrF", "ROUGE")))
        value = quality.shown(quality.figure)
        if is_share:
            value += " %"
        before = "" if quality.baseline is None else f"; the original has {quality.shown(quality.baseline)}"
        if quality.out_of:
            figures.append((f"\u2248 {value}", change, f"provisional: {quality.rows:,} of {quality.out_of:,} rows"))
        else:
            figures.append((value, change, quality.metric + before))
    return figures


def small_print(run: RunRecord) -> list[str]:
    """Return sentences on which data the score is from, and on what was checked."""
    lines = []
    rows = run.job.data
    quality = run.quality
    if quality and not quality.out_of:
        where = {SAMPLE: "the bundled sample", EXAMPLE: "the example inputs"}.get(rows.name, Path(rows.name).name)
        scored = f"{rows.queries:,} queries and {rows.count:,} documents" if rows.queries else f"{quality.rows:,} rows"
        lines.append(f"Scored on {scored} of {where}.")
        if rows.name == SAMPLE and quality.counts_errors:
            lines.append("Its speech is synthetic and clear, so models make fewer errors than on real recordings.")
        elif rows.name == SAMPLE and rows.labelled:
            lines.append("It is model-labelled and hard, so models score lower than on public sets.")
        others = [
            "{} {:.{digits}f} \u2192 {:.{digits}f}".format(name, *both[::-1], digits=3 if 0 < max(both) < 2 else 1)
            for name, both in quality.others.items()
        ]
        if quality.value is not None:
            lines.append(f"Agreement {'; '.join([f'{quality.agreement:.1f}', *others])}.")
        elif others:
            lines.append(f"Also measured: {'; '.join(others)}.")
    speed = run.generation
    if speed and run.latency:
        timed = f"{speed.new_tokens} tokens after a prompt of {speed.prompt_tokens}, on {run.latency.threads} threads"
        lines.append(f"Timed over {timed}. 1,000 tokens of cache take {megabytes(1000 * speed.cache_bytes_per_token)}.")
    if run.cascade and run.latency:
        lines.append(cascade_text(run.cascade, run.latency))
    for part in run.parts:
        figures = f"{megabytes(part.size_bytes)}, takes {milliseconds(part.time_ms)} and is {part.error:.1f}% off"
        lines.append(f"The {part.name} reads {figures}.")
    if run.timed_elsewhere:
        lines.append("It was timed on the machine that prepared this workspace, and not yet on this one.")
    check = run.verification
    if check and run.ok:
        changed = "pruned" if run.recipe.prune != "none" else "narrowed" if run.recipe.width else "merging"
        against = f" against the {changed} model" if run.recipe.changes_model else ""
        largest = check.largest or f"length {check.longest:,}"
        compared = f"Checked{against} at {len(check.shapes)} shapes, up to {largest}"
        if check.steps:
            compared += f", and over {check.steps} steps with the cache"
        lines.append(f"{compared}; the largest difference is {check.max_error:.0e}.")
    return lines


def cascade_text(cascade: Cascade, latency: Latency) -> str:
    slow = milliseconds(latency.median_ms * cascade.slow_time / cascade.time)
    return (
        f"The small model answered {cascade.early:.0%} of the rows. It never answers the {cascade.unfamiliar:.0%} "
        f"that are unlike the calibration text. If every row goes on to the large model, the latency is {slow}."
    )


def finding_text(finding: Finding, run: RunRecord | None = None) -> str:
    text = finding.as_text(run.code_for if run else None)
    return f"{text}\n\nThis script shows it:\n\n{finding.script}" if finding.script else text


def as_text(run: RunRecord) -> str:
    figures = [f"  {value:<10} {change:<34} {method}" for value, change, method in headlines(run)]
    warnings = [finding_text(finding, run) for finding in warnings_of(run)]
    notes = [finding_text(finding, run) for finding in run.findings if finding.severity != "warning"]
    details = [f"  {line}" for line in small_print(run)]
    return "\n".join([f"{run.name} of {run.job.model.name}", *warnings, verdict(run), *figures, *details, *notes])


def figures_html(run: RunRecord, with_small_print: bool = True) -> str:
    """Return the headline and the figures. An unfinished run shows which are still to come."""
    figures = headlines(run)
    settled = len(figures) - 1 if run.quality and run.quality.out_of else len(figures)
    if run.ok:
        awaited = ("size", "latency", "quality")[len(figures) :]
        figures += [("\u2026", f"{name} is still to come", "\u00a0") for name in awaited]
    cells = "".join(
        f'<div style="flex:1 1 auto;line-height:1.25;{"" if index < settled else PROVISIONAL}">'
        f'<div style="font-size:1.5em;font-weight:600;white-space:nowrap">{escape(value)}</div>'
        f'<div>{escape(change)}</div><div style="font-size:.9em;{MUTED}">{escape(method)}</div></div>'
        for index, (value, change, method) in enumerate(figures)
    )
    small = f'<div style="font-size:.88em;line-height:1.25;{MUTED}">{escape(" ".join(small_print(run)))}</div>'
    figures_row = f'<div style="display:flex;gap:14px">{cells}</div>'
    return f"<div><b>{escape(verdict(run))}</b></div>{figures_row}{small if with_small_print else ''}"


def finding_html(finding: Finding, run: RunRecord | None = None, with_code: bool = True) -> str:
    """Return a finding, with its cure first if it has one. The code for its repairs makes `run` again."""
    details = f"<details><summary>Script for a bug report</summary><pre>{escape(finding.script or '')}</pre></details>"
    script = details if finding.script else ""
    repairs = finding.offers(run.code_for if run else None) if with_code else []
    offers = "".join(
        f'<div>{escape(label)}: <code style="user-select:all">{escape(code)}</code></div>' for label, code in repairs
    )
    severity = "info" if finding.code == "over-budget" else finding.severity  # it is an answer, and nothing broke
    where = f" <code>{escape(finding.where)}</code>" if finding.where else ""
    cause = f"<b>{severity} \u00b7 {escape(finding.code)}</b>{where} {escape(finding.message)}"
    fix = escape(finding.fix)
    body = f"<div><b>{fix}</b></div>{offers}{cause}" if finding.has_cure else f"{cause} <i>{fix}</i>{offers}"
    role = ' role="alert"' if severity == "warning" else ""
    return (
        f'<div{role} style="border-left:3px solid {COLOURS[severity]};padding-left:8px;margin:4px 0;'
        f'line-height:1.35;overflow-wrap:anywhere">{body}{script}</div>'
    )


def needs_action(finding: Finding) -> bool:
    """Return whether the user must do or decide something. The note on a search index says whether to rebuild it."""
    return finding.severity != "info" or finding.has_cure or finding.code == "index"


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    """Return the errors, the warnings, the notes that ask for something, and then the other notes."""
    return sorted(findings, key=lambda finding: (list(COLOURS).index(finding.severity), not needs_action(finding)))


def traceback_html(run: RunRecord) -> str:
    return f"<details><summary>Traceback</summary><pre>{escape(run.traceback)}</pre></details>" if run.traceback else ""


def _comes_first(finding: Finding) -> bool:
    return finding.has_cure or finding.severity == "warning" or finding.code == "index"


def as_html(run: RunRecord) -> str:
    title = f'<div><b>{escape(run.name)}</b> <span style="{MUTED}">{escape(run.job.model.name)}</span></div>'
    cures, notes = (
        "".join(finding_html(x, run) for x in worst_first(run.findings) if _comes_first(x) == first)
        for first in (True, False)
    )
    body = f"{title}{cures}{figures_html(run)}{notes}{traceback_html(run)}"
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def picture_html(picture: str) -> str:
    return f'<img alt="" height="64" src="data:image/jpeg;base64,{escape(picture)}"> ' if picture else ""


def html_table(header: list[str], rows: list[list[str]], pictures: Sequence[str] = ()) -> str:
    """Return a table of text. Each of the `pictures` goes into its row's first cell."""

    def line(tag: str, cells: list[str], picture: str = "") -> str:
        if len(cells) == 1 < len(header):
            return f'<tr><td colspan="{len(header)}"><i>{escape(cells[0])}</i></td></tr>'
        before = chain([picture_html(picture)], repeat(""))
        return (
            "<tr>"
            + "".join(f"<{tag}>{x}{escape(cell)}</{tag}>" for cell, x in zip(cells, before, strict=False))
            + "</tr>"
        )

    body = map(line, repeat("td"), rows, chain(pictures, repeat("")))
    return f"<table>{line('th', header)}{''.join(body)}</table>"
