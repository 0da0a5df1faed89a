"""The doctor's look at a file or a folder. It reads structure only, and runs no code from either."""

from pathlib import Path

from workbench.core import Fault, Finding
from workbench.doctor import archives, folder, formats, onnx_file
from workbench.models.local import QUANTIZATION_STATE


def examine(path: Path) -> list[Finding]:
    try:
        return _folder(path) if path.is_dir() else _file(path)
    except Fault as fault:
        return [fault.finding]


def _file(path: Path) -> list[Finding]:
    kind = formats.identify(path)
    if kind == "onnx":
        return onnx_file.check(path)
    if kind == "safetensors":
        scales = [name for name in formats.safetensors_shapes(path) if QUANTIZATION_STATE.search(name)]
        message = f"{len(scales)} tensors hold quantization state that float code ignores: {', '.join(scales[:4])}."
        fix = "Load it with the code that quantized it, or run it here, which offers its float weights."
        return [Finding.warning("already-quantized", message, fix, str(path))] if scales else []
    message = f"This is {formats.KINDS[kind]}. It was not loaded, because loading one can run code that it holds."
    fix = "If you trust it, say so: trust=True, or --trust." if kind != "checkpoint" else ""
    return [*archives.check(path, kind), Finding.info("not-loaded", message, fix, str(path))]


def _folder(path: Path) -> list[Finding]:
    files = sorted(file for pattern in folder.MODEL_FILES for file in path.glob(pattern))
    if not files:
        fix = "Give the folder that holds model.safetensors, pytorch_model.bin or an .onnx file."
        raise Fault("not-a-model", "The folder holds no weights.", fix, str(path))
    findings = [finding for file in files for finding in examine(file)] + folder.missing_shards(path)
    tensors = [file for file in files if file.suffix == ".safetensors"]
    if tensors and all(finding.severity != "error" for finding in findings):
        shapes = {name: shape for file in tensors for name, shape in formats.safetensors_shapes(file).items()}
        findings += folder.mismatches(path, shapes)
    return list({str(finding): finding for finding in findings}.values())
