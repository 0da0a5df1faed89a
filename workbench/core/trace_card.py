"""A trace in a few lines of text."""

from workbench.core.card import finding_text
from workbench.core.traces import TraceRecord

MOST_SUSPECTS = 10
HEADER = f"  {'Harm':>8} {'Won back':>9} {'Added':>8} {'Built up':>9}  Layer and cause"
LEGEND = (
    "Errors are in percent. Harm is the output's error if only this layer were as it is, and won back is what "
    "restoring only this layer gains.\nAdded is the layer's own error on the original's input, and built up is its "
    "error as the model runs."
)


def as_text(trace: TraceRecord) -> str:
    lines = [f"{trace.subject} against {trace.original}", trace.verdict]
    quality = trace.quality
    if quality and quality.value is not None:
        scores = f"{quality.shown(quality.value)}, and the original's is {quality.shown(quality.after(0))}"
        lines.append(f"On {quality.rows:,} rows, its {quality.metric} is {scores}.")
    if trace.layers:
        lines.append(f"{len(trace.layers)} layers were compared, on {trace.examples}.")
    if trace.suspects:
        lines.append(HEADER)
        for layer in trace.suspects[:MOST_SUSPECTS]:
            figures = f"{layer.harm:8.3g} {layer.won_back:9.3g} {layer.added:8.3g} {layer.built_up:9.3g}"
            lines.append(f"  {figures}  {layer.name}, {layer.cause}: {layer.why}")
        if len(trace.suspects) > MOST_SUSPECTS:
            lines.append(f"  There are {len(trace.suspects) - MOST_SUSPECTS} more suspects.")
        lines.append(LEGEND)
    lines += trace.unpaired
    for finding in trace.findings:
        lines.append(finding.fix if finding.message == trace.verdict and not finding.script else finding_text(finding))
    return "\n".join(filter(None, lines))
