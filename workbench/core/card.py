"""A run in a few lines, as text and as HTML."""

from collections.abc import Iterable
from html import escape

from workbench.core.errors import Finding
from workbench.core.run import RunRecord

MUTED = "color:var(--jp-ui-font-color2,#666)"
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


def headlines(run: RunRecord) -> list[tuple[str, str, str]]:
    """Return each headline figure's value, how it compares with the original, and how it was measured."""
    figures = []
    if size := run.size:
        zipped = f", {megabytes(size.compressed_bytes)} zipped" if size.compressed_bytes else ""
        ratio = _ratio_text(size.original / size.total, "smaller", "larger")
        figures.append((megabytes(size.total), ratio, f"from {megabytes(size.original)}{zipped}"))
    if latency := run.latency:
        setting = f"{latency.batch_size} \u00d7 {latency.length} {latency.unit}".strip() + f", {latency.threads} thread"
        ratio = _ratio_text(latency.speedup, "faster", "slower")
        figures.append((milliseconds(latency.median_ms), ratio, setting + "s" * (latency.threads > 1)))
    if quality := run.quality:
        ends = sorted(quality.interval, key=quality.after)
        change = f"{quality.change(quality.drop)} ({' to '.join(map(quality.change, ends))})"
        value = f"{quality.figure:.1f}" + " %" * (not quality.metric.startswith(("perplexity", "Spearman")))
        figures.append((value, change, f"{quality.metric}, {quality.rows:,} rows, 95% interval"))
    if not run.ok:
        figures.append(("failed", run.stage or "", ""))
    elif check := run.verification:
        figures.append(("verified", f"error {check.max_error:.0e}", f"float export, {len(check.shapes)} shapes"))
    return figures


def further_figures(run: RunRecord) -> str:
    if not run.quality or run.quality.value is None:
        return ""
    metrics = {run.quality.metric: (run.quality.value, run.quality.baseline), **run.quality.others}
    listed = "".join(f"{name} {before:.1f} \u2192 {after:.1f}; " for name, (after, before) in metrics.items())
    return f"{listed}agreement with the original {run.quality.agreement:.1f}"


def finding_text(finding: Finding) -> str:
    return f"{finding}\n\nThis script shows it:\n\n{finding.script}" if finding.script else str(finding)


def as_text(run: RunRecord) -> str:
    figures = [f"  {value:<10} {change:<22} {method}".rstrip() for value, change, method in headlines(run)]
    figures += [f"  {further}"] if (further := further_figures(run)) else []
    return "\n".join([f"{run.job.model.name}: {run.recipe.label}", *figures, *map(finding_text, run.findings)])


def figures_html(run: RunRecord) -> str:
    cells = "".join(
        '<div style="flex:1 1 auto;line-height:1.3">'
        f'<div style="font-size:1.6em;font-weight:600;white-space:nowrap">{escape(value)}</div>'
        f'<div>{escape(change)}</div><div style="font-size:.85em;{MUTED}">{escape(method)}</div></div>'
        for value, change, method in headlines(run)
    )
    further = f'<div style="font-size:.85em;{MUTED}">{escape(further_figures(run))}</div>'
    return f'<div style="display:flex;gap:14px">{cells}</div>{further}'


def finding_html(finding: Finding) -> str:
    details = f"<details><summary>Script for a bug report</summary><pre>{escape(finding.script or '')}</pre></details>"
    script = details if finding.script else ""
    offers = "".join(f"<div>{escape(x.label)}: <code>{escape(x.to_python())}</code></div>" for x in finding.repairs)
    where = f" <code>{escape(finding.where)}</code>" if finding.where else ""
    return (
        f'<div style="border-left:3px solid {COLOURS[finding.severity]};padding-left:8px;margin:4px 0;'
        f'line-height:1.35;overflow-wrap:anywhere"><b>{finding.severity} \u00b7 {escape(finding.code)}</b>{where} '
        f"{escape(finding.message)} <i>{escape(finding.fix)}</i>{offers}{script}</div>"
    )


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: list(COLOURS).index(finding.severity))


def traceback_html(run: RunRecord) -> str:
    return f"<details><summary>Traceback</summary><pre>{escape(run.traceback)}</pre></details>" if run.traceback else ""


def as_html(run: RunRecord) -> str:
    title = f'<div><b>{escape(run.recipe.label)}</b> <span style="{MUTED}">{escape(run.job.model.name)}</span></div>'
    findings = "".join(map(finding_html, worst_first(run.findings))) + traceback_html(run)
    return f'<div class="tex2jax_ignore mathjax_ignore">{title}{figures_html(run)}{findings}</div>'


def html_table(header: list[str], rows: list[list[str]]) -> str:
    def line(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>"
