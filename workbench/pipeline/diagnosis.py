"""`wb.diagnose`: what is wrong with a file, a folder, a live module, or the model behind an error message."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from workbench.core import Finding, Recipe, StageFailed, WorkbenchError
from workbench.doctor import formats
from workbench.doctor.messages import explain, recognise
from workbench.engine import machine
from workbench.models.live import is_module
from workbench.pipeline.exporting import after_repair, cases_for, export, verify
from workbench.pipeline.loading import examine_files, load
from workbench.pipeline.settings import Settings
from workbench.targets import TARGETS, Target
from workbench.tasks import TASKS
from workbench.workspace import Session, Store

HEALTHY = "Nothing wrong was found."
ARCHIVES = ("torchscript", "torch-export")


def diagnose(
    subject: Any,
    example_inputs: Any = None,
    *,
    original: Any = None,
    target: str | None = None,
    trust: bool = False,
    cancel: threading.Event | None = None,
) -> list[Finding]:
    """Return findings on a model file or folder, on a module with example inputs, or on the text of an error.

    A module is exported to `target`, or else to TorchScript and ONNX. A file is compared with `original`: a Hub name,
    a folder, or a module with example inputs. TorchScript and .pt2 can run code, so they are loaded only with `trust`.
    """
    if is_module(subject):
        with _scratch_session(cancel) as session:
            return _diagnose_module(session, subject, example_inputs, [target] if target else ["torchscript", "onnx"])
    if not isinstance(subject, str | os.PathLike):
        raise WorkbenchError(f"diagnose() takes a path, a module or an error's text, not a {type(subject).__name__}.")
    text = os.fspath(subject).strip().strip('"')
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - pathlib raises on long or odd text
    if not text or not os.path.exists(path):  # noqa: PTH110
        if isinstance(subject, str) and (" " in text or text.endswith("Error")) and (finding := recognise(text)):
            return [finding]
        message = f"{text[:200]!r} is neither a file or folder, nor an error that the doctor knows. Check the path."
        raise WorkbenchError(message)
    with _scratch_session(cancel) as session:
        try:
            return _diagnose_file(session, path, original, example_inputs, trust)
        except StageFailed as failure:
            return [explain(failure)]


@contextmanager
def _scratch_session(cancel: threading.Event | None) -> Iterator[Session]:
    """Yield a session in a temporary workspace. It has workers, as a damaged graph can crash the runtime."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        Store(Path(folder)).session(machine.cpu_count(), cancel or threading.Event(), lambda *_: None) as session,
    ):
        yield session


def _diagnose_module(session: Session, module: Any, example_inputs: Any, targets: list[str]) -> list[Finding]:
    """Return the findings of exporting a module. Repairs are tried to reach further faults, but each stays an error."""
    job, findings = Settings(module, example_inputs=example_inputs).job(session), list[Finding]()
    for target in targets:
        try:
            model = load(session, job, Recipe(target=target).resolved())
            findings += [x for x in model.findings if x.severity != "info"] + [x for x, _ in model.cured]
            while True:
                try:
                    verify(session, model, export(session, model))
                    break
                except StageFailed as failure:
                    model = after_repair(model, failure)
                    findings.append(explain(failure))
        except StageFailed as failure:
            findings.append(explain(failure))
    return list({(finding.code, finding.where): finding for finding in findings}.values())


def _diagnose_file(session: Session, path: Path, original: Any, example_inputs: Any, trust: bool) -> list[Finding]:
    findings = examine_files(session, f"Reading {path}", path)
    if any(finding.severity == "error" and finding.code != "shape-frozen" for finding in findings):
        return findings
    kind = formats.identify(path) if path.is_file() else "folder"
    if original is not None and kind not in ("onnx", *ARCHIVES):
        raise WorkbenchError("Only an ONNX, TorchScript or .pt2 file can be compared with an original.")
    if kind in ARCHIVES:
        if not trust and original is not None:
            raise WorkbenchError("Comparing loads the file, which can run code that it holds. Say that you trust it.")
        if not trust:
            return findings
        findings = [finding for finding in findings if finding.code != "not-loaded"]
        if failed := session.call(f"Loading {path}", partial(_loads, path, TARGETS[kind]), torch=True):
            return findings + failed
    if original is None:
        return findings
    model = os.fspath(original) if isinstance(original, os.PathLike) else original
    job = Settings(model, example_inputs=example_inputs).job(session)
    if job.model.is_graph:
        raise WorkbenchError("The original is a PyTorch model: a Hub name, a folder, or a module with example_inputs.")
    probes = cases_for(session, load(session, job, Recipe().resolved())).folder
    quantized = any(finding.code == "already-quantized" for finding in findings)
    target, task = TARGETS[kind], TASKS[job.task]

    def compare() -> list[Finding]:
        from workbench.doctor import foreign

        return foreign.compare(path, target, quantized, job.model, task, probes)

    compared = session.call("Comparing", compare, torch=True)
    codes = {finding.code for finding in compared}
    return compared + [finding for finding in findings if finding.code not in codes]


def _loads(path: Path, target: Target) -> list[Finding]:
    from workbench.doctor import foreign

    return foreign.loads(path, target)
