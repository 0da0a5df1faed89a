"""What results depend on that is not in a job: library versions, this package's source and the CPU."""

import hashlib
import platform
from functools import cache
from importlib.metadata import version
from pathlib import Path

import loky

LIBRARIES = ("torch", "transformers", "tokenizers", "onnx", "onnx-ir", "onnxruntime", "onnxscript", "numpy")


def cpu_count() -> int:
    """Physical cores, within a container's quota."""
    return int(loky.cpu_count(only_physical_cores=True))


@cache
def software() -> dict[str, str]:
    source = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        source.update(path.read_bytes())
    return {name: version(name) for name in LIBRARIES} | {"workbench": source.hexdigest()[:12]}


@cache
def hardware() -> dict[str, str]:
    name, info = platform.processor(), Path("/proc/cpuinfo")
    if info.exists():  # Linux leaves the processor's name out of `platform`
        lines = info.read_text().splitlines()
        name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), name)
    return {"cpu": name or platform.machine(), "system": platform.system()}
