"""What results depend on that is not in a job: library versions, this package's source and the CPU."""

import platform
import subprocess
import sys
from functools import cache
from importlib.metadata import distributions, version
from pathlib import Path

import loky

from workbench.engine.code import package_code

LIBRARIES = (
    "torch",
    "transformers",
    "tokenizers",
    "onnx",
    "onnx-ir",
    "onnxruntime",
    "onnxscript",
    "numpy",
    "scipy",
    "pandas",
    "pillow",
)
CPU_INFO = Path("/proc/cpuinfo")
ASK_PYTORCH = "import torch; print(torch.cpu.get_capabilities().get('avx_vnni'))"


def cpu_count() -> int:
    """Return the number of physical cores, within a container's quota."""
    return int(loky.cpu_count(only_physical_cores=True))


@cache
def software() -> dict[str, str]:
    """Return the libraries' versions, and a hash of the part of this package that results depend on."""
    optional = {found.name: found.version for found in distributions(name="apache-tvm")}
    return {name: version(name) for name in LIBRARIES} | optional | {"workbench": package_code()}


@cache
def hardware() -> dict[str, str]:
    name = platform.processor()
    if CPU_INFO.exists():  # Linux leaves the processor's name out of `platform`
        lines = CPU_INFO.read_text().splitlines()
        name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), name)
    # Virtual machines give one name to processors with different instructions.
    return {"cpu": name or platform.machine(), "instructions": " ".join(_instructions()), "system": platform.system()}


def _instructions() -> list[str]:
    from numpy._core._multiarray_umath import __cpu_features__ as features

    found = [name for name in ("AVX2", "AVX512BW", "AVX512VNNI", "ASIMDDP") if features.get(name)]
    if "AVX2" in found and "AVX512VNNI" not in found and _has_avx_vnni():
        found.append("AVXVNNI")
    return found


def _has_avx_vnni() -> bool:
    """Return whether the CPU has the 256-bit VNNI of recent laptops, which NumPy does not report.

    Linux lists it. Elsewhere PyTorch is asked, in a process of its own, because the notebook's never imports PyTorch.
    """
    if CPU_INFO.exists():
        return "avx_vnni" in CPU_INFO.read_text().split()
    answer = subprocess.run([sys.executable, "-P", "-c", ASK_PYTORCH], capture_output=True, text=True)
    return answer.stdout.split()[-1:] == ["True"]


def has_int8_instructions() -> bool:
    """Return whether the CPU has INT8 dot-product instructions: VNNI on x86, or ASIMDDP on Arm."""
    return any(name in hardware()["instructions"] for name in ("VNNI", "ASIMDDP"))
