"""A run's record as other people get it: with all its figures, no absolute path and none of the user's rows."""

import re
from pathlib import Path
from typing import TypeVar

from workbench.core import Finding, Rows, RunRecord, Source
from workbench.core.job import EXAMPLE, SAMPLE
from workbench.core.run import DEFAULT_WORKSPACE
from workbench.workspace.paths import last_part, without_paths

R = TypeVar("R", bound=RunRecord)

PLAIN_OPTIONS = ("max_rows", "header_row", "encoding")
"""The options for reading data that repeat nothing of it. Others name its columns, labels and sheets."""
ROW_FREE_STAGES = ("Loading the model", "Exporting", "Reading the graph", "Compiling", "Probing", "Verifying")
"""These are never given the data, so their errors cannot quote it. They are given a module's example inputs."""
NOTES_ON_ROWS = ("data", "search")
ERRORS_ON_ROWS = ("stage-failed", "metric-failed", "input-mismatch", "config-mismatch")
"""The codes of the findings whose messages may quote a row, or pass on an error that does."""
QUOTATION = re.compile(r"""(?<!\w)['"\u201c]|: |(?<=failed)\. |(?<=ignored)\. |(?<= holds) (?=.*sheet=)""")
"""Where a message stops being our own words: at a quotation mark, a colon, another error or a list of sheets."""
WITHHELD = "(the rest is left out, because it may quote the data)."
TRACEBACK_OUTLINE = re.compile(
    r'^ *File ".*", line \d+.*|^Traceback \(most.*|^[\w.]*(?:Error|Exception|Fault)(?=:|$)', re.MULTILINE
)
"""A traceback's places and the classes of its errors, without their messages."""


def shared(run: R, *, with_rows: bool = False) -> R:
    """Return the run as it may be given to others. It seems to lie in the default workspace, wherever that is."""
    if not with_rows:
        run = _without_rows(run)
    job = run.job
    known = _paths_of(run)
    changes = {
        "model": _shared_source(job.model),
        "data": job.data.model_copy(update={"name": last_part(job.data.name)}),
        "calibration": job.calibration.model_copy(update={"name": last_part(job.calibration.name)}),
        "notes": tuple(_finding_without_paths(note, known) for note in job.notes),
    }
    return run.replace(
        job=job.model_copy(update=changes),
        findings=tuple(_finding_without_paths(finding, known) for finding in run.findings),
        traceback=run.traceback and without_paths(run.traceback, known, any_root=True),
        folder=DEFAULT_WORKSPACE / "runs" / run.id,
    )


def is_private(rows: Rows) -> bool:
    """Return whether these are the user's rows. Those that stand for a module's example inputs hold nothing."""
    return rows.name not in (SAMPLE, EXAMPLE)


def is_from_hub(source: Source) -> bool:
    """Return whether the model's name is a Hub name. Its folder is then a commit's snapshot, or lies in one."""
    cached_as = "models--" + repository_of(source.name).replace("/", "--")
    return source.on_disk and (last_part(source.folder) == source.fingerprint or cached_as in source.folder.parts)


def repository_of(name: str) -> str:
    """Return a Hub name without its revision and its path inside the repository."""
    return "/".join(name.partition("@")[0].split("/")[:2])


def public_name(source: Source) -> str:
    return source.name if is_from_hub(source) else last_part(source.name)


def _shared_source(source: Source) -> Source:
    """Return a source that is found again by its name and fingerprint."""
    name = public_name(source)
    if name != source.name:
        name = f"./{name}"  # a bare name would be looked for on the Hub
    if is_from_hub(source) or not source.on_disk:
        folder = Path(source.fingerprint)
    else:
        folder = Path() if source.is_graph else Path(name)
    tokenizer = source.tokenizer and _shared_source(source.tokenizer)
    return source.model_copy(update={"name": name, "folder": folder, "tokenizer": tokenizer})


def _paths_of(run: RunRecord) -> list[str | Path]:
    paths: list[str | Path] = [run.folder, run.job.data.name, run.job.calibration.name]
    for source in filter(None, (run.job.model, run.job.model.tokenizer)):
        paths += [source.name, source.folder]
    return paths


def _finding_without_paths(finding: Finding, known: list[str | Path]) -> Finding:
    texts = {name: getattr(finding, name) for name in ("message", "fix", "where", "script")}
    return finding.model_copy(update={name: text and without_paths(text, known) for name, text in texts.items()})


def _without_rows(run: R) -> R:
    job = run.job
    has_rows = is_private(job.data) or is_private(job.calibration)
    error_may_quote = not job.model.on_disk or (has_rows and not (run.stage or "").startswith(ROW_FREE_STAGES))

    def cut(finding: Finding) -> Finding:
        if finding.severity == "error":
            may_quote = error_may_quote and finding.code in ERRORS_ON_ROWS
        else:
            may_quote = has_rows and (finding.code in NOTES_ON_ROWS or finding in job.notes)
        return _without_quotation(finding) if may_quote else finding

    traceback = run.traceback
    if traceback and error_may_quote:
        traceback = "\n".join(TRACEBACK_OUTLINE.findall(traceback))
    changes = {
        "data": _with_plain_options(job.data),
        "calibration": _with_plain_options(job.calibration),
        "notes": tuple(map(cut, job.notes)),
    }
    return run.replace(
        job=job.model_copy(update=changes),
        findings=tuple(map(cut, run.findings)),
        traceback=traceback,
        changes=() if is_private(job.data) else run.changes,
        lacks_rows=has_rows,
    )


def _with_plain_options(rows: Rows) -> Rows:
    options = {name: value for name, value in rows.options.items() if name in PLAIN_OPTIONS}
    return rows.model_copy(update={"options": options})


def _without_quotation(finding: Finding) -> Finding:
    found = QUOTATION.search(finding.message)
    if not found:
        return finding
    return finding.model_copy(update={"message": f"{finding.message[: found.start()].rstrip()} {WITHHELD}"})
