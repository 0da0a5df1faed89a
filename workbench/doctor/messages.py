"""Recognises pasted error text. With no model to look at, the cause is only a likely one."""

import re
import tomllib
from pathlib import Path

from workbench.core import Finding, StageFailed

MAX_TEXT = 100_000
KNOWN = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))["errors"]


def recognise(text: str) -> Finding | None:
    for pattern, code, cause, fix in map(dict.values, KNOWN):
        if found := re.search(pattern, text[-MAX_TEXT:], re.IGNORECASE):
            message = f"Likely cause only, going by the words {found[0][:80]!r}: {cause}."
            return Finding.warning(code, message, fix)
    return None


def explain(failure: StageFailed) -> Finding:
    """Return the finding for a stage that failed: the one that it raised, or else what its error suggests."""
    if failure.finding:
        return failure.finding
    error = str(failure)[:600]
    if "No space left" in error:
        return Finding.error("disk-full", error, "Free some disk space and run again.")
    if (likely := recognise(error)) and likely.code in ("out-of-memory", "invalid-graph"):
        return likely.model_copy(update={"severity": "error", "message": f"{failure.stage} failed. {error}"})
    fix = "Try the recipe without pruning or quantization to narrow it down. run.traceback has the details."
    return Finding.error("stage-failed", f"{failure.stage} failed. {error}", fix)
