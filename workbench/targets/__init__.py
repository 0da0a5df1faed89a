"""The formats that a model can be exported to."""

from workbench.targets.base import Target
from workbench.targets.onnx import Onnx

TARGETS: dict[str, Target] = {target.name: target for target in (Onnx(),)}
