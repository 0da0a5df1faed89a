"""Reads a run's measurements for results that would disappoint."""

from workbench.recipe import Recipe
from workbench.run import Finding, Run

QUANTIZATION_DROP = 1.0
"""Points. Quantization alone should not lose more than this beyond doubt."""


def review(run: Run, asked: Recipe) -> list[Finding]:
    recipe, size, quality, findings = run.recipe, run.size, run.quality, []
    if asked.prune == "none" and asked.sparsity:
        message = f"sparsity={asked.sparsity} did nothing, because prune is none."
        findings.append(Finding(code="unused-option", severity="warning", message=message, fix="Choose a pruning."))
    if size and size.compressed_bytes:
        findings.append(
            Finding(
                code="not-smaller",
                severity="info",
                message=f"Zeros are stored and multiplied like any other number, so magnitude pruning makes the file "
                f"no smaller and no faster than the same export unpruned. Zipped, its {size.total / 1e6:.1f} MB become "
                f"{size.compressed_bytes / 1e6:.1f} MB.",
                fix="Structured pruning removes the weights.",
            )
        )
    if quality and quality.interval[0] > QUANTIZATION_DROP:
        pruned = recipe.prune != "none"
        findings.append(
            Finding(
                code="quality-drop",
                severity="info" if pruned else "warning",
                message=f"This run loses {quality.drop:.1f} points of {quality.metric}, more than chance explains.",
                fix="Lower the sparsity, or calibrate on text like your own."
                if pruned
                else "Turn on per-channel scales and smoothing, or keep the most sensitive layers in float.",
            )
        )
    return findings
