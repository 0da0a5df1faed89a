"""`wb.diagnose`: what is wrong with a file, a folder, a live module, or the model behind an error message."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workbench import machine, preparing
from workbench.doctor import failures, formats
from workbench.doctor.messages import recognise
from workbench.errors import WorkbenchError
from workbench.jobs import Settings
from workbench.recipe import Recipe
from workbench.repairing import Export
from workbench.run import Finding
from workbench.steps import Steps
from workbench.store import Store
from workbench.tasks.live import is_module
from workbench.worker import Failed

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
    """Findings on a model file or folder, on a module with example inputs, or on the text of an error.

    A module is exported to `target`, or else to TorchScript and ONNX. A file is compared with `original`: a Hub name,
    a folder, or a module with example inputs. TorchScript and .pt2 can run code, so they are loaded only with `trust`.
    """
    if is_module(subject):
        with _scratch(cancel) as steps:
            return _module(steps, subject, example_inputs, [target] if target else ["torchscript", "onnx"])
    if not isinstance(subject, str | os.PathLike):
        raise WorkbenchError(f"diagnose() takes a path, a module or an error's text, not a {type(subject).__name__}.")
    text = os.fspath(subject).strip().strip('"')
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - pathlib raises on long or odd text
    if not text or not os.path.exists(path):  # noqa: PTH110
        if isinstance(subject, str) and (" " in text or text.endswith("Error")) and (finding := recognise(text)):
            return [finding]
        raise WorkbenchError(
            f"{text[:200]!r} is neither a file or folder, nor an error that the doctor knows. Check the path."
        )
    with _scratch(cancel) as steps:
        try:
            return _file(steps, path, original, example_inputs, trust)
        except Failed as failure:
            return [failures.explain(failure, steps.title)]


@contextmanager
def _scratch(cancel: threading.Event | None) -> Iterator[Steps]:
    """Workers, because a damaged graph can crash the runtime that loads it, and a workspace that leaves nothing."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        steps = Steps(Store(Path(folder)), machine.cpu_count(), cancel or threading.Event(), lambda *_: None)
        with steps.session():
            yield steps


def _module(steps: Steps, module: Any, example_inputs: Any, targets: list[str]) -> list[Finding]:
    """Repairs are tried as in a run, to get at the faults behind them, but a fault keeps its severity."""
    job, findings = Settings(module, example_inputs=example_inputs).job(steps), []
    for target in targets:
        export = Export(steps, job, Recipe(target=target).resolved())
        try:
            export.verified()
        except Failed as failure:
            findings.append(failures.explain(failure, steps.title))
        findings += [finding for finding, _ in export.cured]
    notes = [finding for finding in steps.findings if finding.severity != "info"]
    return list({(finding.code, finding.where): finding for finding in notes + findings}.values())


def _file(steps: Steps, path: Path, original: Any, example_inputs: Any, trust: bool) -> list[Finding]:
    findings: list[Finding] = steps.call(f"Reading {path}", "doctor.files:examine", path)
    if any(finding.severity == "error" and finding.code != "shape-frozen" for finding in findings):
        return findings
    kind = formats.identify(path) if path.is_file() else "folder"
    if original is not None and kind not in ("onnx", *ARCHIVES):
        raise WorkbenchError("Only an ONNX, TorchScript or .pt2 file can be compared with an original.")
    if kind in ARCHIVES:
        if not trust:
            if original is not None:
                raise WorkbenchError(
                    "Comparing loads the file, which can run code that it holds. Say that you trust it."
                )
            return findings
        findings = [finding for finding in findings if finding.code != "not-loaded"]
        if failed := steps.call(f"Loading {path}", "doctor.foreign:loads", path, kind, torch=True):
            return findings + failed
    if original is None:
        return findings
    model = os.fspath(original) if isinstance(original, os.PathLike) else original
    job = Settings(model, example_inputs=example_inputs).job(steps)
    if job.model.kind == "onnx":
        raise WorkbenchError("The original is a PyTorch model: a Hub name, a folder, or a module with example_inputs.")
    probes = preparing.prepare(steps, job, Recipe().resolved()).probes
    quantized = any(finding.code == "already-quantized" for finding in findings)
    compared = steps.call(
        "Comparing", "doctor.foreign:compare", path, kind, quantized, job.model, job.task, probes, torch=True
    )
    codes = {finding.code for finding in compared}
    return compared + [finding for finding in findings if finding.code not in codes]
