"""Reads TorchScript and torch.export files as the zip archives that they are. Nothing is unpickled or run."""

import json
import re
import zipfile
from pathlib import Path

from workbench.core import Fault, Finding
from workbench.doctor.formats import AGAIN

MAX_TEXT = 50_000_000
BUILT_IN = {"aten", "prim", "prims", "quantized", "higher_order"}
NEWEST = {"torchscript": 10, "torch-export": 8}
"""The highest file format, and the highest schema, that the tested PyTorch reads."""


def check(path: Path, kind: str) -> list[Finding]:
    if kind not in NEWEST:
        return []
    try:
        with zipfile.ZipFile(path) as archive:
            damaged = archive.testzip()
            if damaged:
                raise zipfile.BadZipFile(f"{damaged} does not match its checksum")
            version, code = _contents(archive, kind)
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
        raise Fault("truncated-file", f"The archive is damaged: {error}.", AGAIN, str(path)) from error
    if version > NEWEST[kind]:
        message = f"The file has format {version}, and this PyTorch reads up to {NEWEST[kind]}."
        raise Fault("version-unsupported", message, "Upgrade torch, or export with an older one.", str(path))

    findings = []
    operators = set(re.findall(r"\bops\.(\w+)\.(\w+)", code))
    custom = sorted(f"{space}::{name}" for space, name in operators if space not in BUILT_IN)
    if custom:
        fix = "Import the library that defines them before loading the file."
        message = f"It calls operators that PyTorch lacks: {', '.join(custom[:5])}."
        findings.append(Finding.warning("unsupported-op", message, fix, str(path)))
    if any(space == "quantized" for space, _ in operators) or "_int_mm" in code:
        fix = "For another target, give the workbench the module itself."
        message = "It holds PyTorch's integer operators, which only PyTorch runs."
        findings.append(Finding.info("already-quantized", message, fix, str(path)))
    if re.search(r'"range_constraints": *\{\}', code):
        fix = "For other shapes, export with dynamic_shapes."
        message = "It takes its example's shapes only, and refuses any other."
        findings.append(Finding.info("shape-frozen", message, fix, str(path)))
    return findings


def _contents(archive: zipfile.ZipFile, kind: str) -> tuple[int, str]:
    """Return the format's version, and the text that describes the graph."""

    def texts(pattern: str) -> list[str]:
        entries = [entry for entry in archive.infolist() if re.fullmatch(rf"[^/]+/{pattern}", entry.filename)]
        if not entries or sum(entry.file_size for entry in entries) > MAX_TEXT:
            raise ValueError("its graph is missing, or too large to be one")
        return [archive.read(entry).decode() for entry in entries]

    if kind == "torchscript":
        return int(texts(r"(\.data/)?version")[0]), "".join(texts(r"code/.*\.py"))
    programs = texts(r"models/[^/]+\.json")
    return json.loads(programs[0])["schema_version"]["major"], "".join(programs)
