"""Turns a failed stage into a finding."""

from workbench.doctor.messages import recognise
from workbench.run import Finding
from workbench.worker import Failed


def explain(failure: Failed, stage: str) -> Finding:
    if failure.finding:
        return failure.finding
    error = str(failure)[:600]
    if "No space left" in error:
        return Finding(code="disk-full", severity="error", message=error, fix="Free some disk space and run again.")
    if (likely := recognise(error)) and likely.code in ("out-of-memory", "invalid-graph"):
        return likely.model_copy(update={"severity": "error", "message": f"{stage} failed. {error}"})
    return Finding(
        code="stage-failed",
        severity="error",
        message=f"{stage} failed. {error}",
        fix="Try the recipe without pruning or quantization to narrow it down. run.traceback has the details.",
    )
