"""The formats that a model can be exported to."""

from workbench.targets.base import Target
from workbench.targets.onnx import Onnx
from workbench.targets.pytorch import TorchExport, TorchScript
from workbench.targets.tvm import Tvm

TARGETS: dict[str, Target] = {target.name: target for target in (Onnx(), TorchScript(), TorchExport(), Tvm())}
