"""Any PyTorch module, and any ONNX graph that no other task knows."""

import re
from pathlib import Path
from typing import Any

from workbench.checkpoints import Original
from workbench.core import Finding, Source, WorkbenchError
from workbench.inputs.tensors import GivenTensors, OwnExample
from workbench.scoring import Tensor
from workbench.scoring.closeness import ClassesOrMatch, OutputMatch
from workbench.tasks.head import Head
from workbench.tasks.task import Task


class EveryTensor(Head):
    def write_files(self, model: Source, original: Original, files: Path) -> list[Finding]:
        return []

    def result(self, model: Any, result: Any, inputs: dict[str, Any]) -> Tensor:
        return first_tensor(result)

    def further_outputs(self, result: Any) -> dict[str, Tensor]:
        """Return every tensor after the first, named for its key, or for its place if it has none."""
        import torch

        leaves = torch.utils._pytree.tree_leaves_with_path(result)
        paths = [(torch.utils._pytree.keystr(path), leaf) for path, leaf in leaves if isinstance(leaf, torch.Tensor)]
        named = {"_".join(re.findall(r"[A-Za-z0-9]+", path)): leaf for path, leaf in paths[1:]}
        return {f"output_{name}": leaf for name, leaf in named.items()}

    def output_axes(self, free: dict[int, str], rank: int) -> dict[int, str]:
        """Leave every axis open, since nothing is known of how the output follows the inputs."""
        return {axis: f"output_{axis}" for axis in range(rank) if free}


def first_tensor(result: Any) -> Tensor:
    import torch

    for leaf in torch.utils._pytree.tree_leaves(result):
        if isinstance(leaf, torch.Tensor):
            return leaf
    raise WorkbenchError(f"The module returns a {type(result).__name__} with no tensor in it. Return one.")


HEAD = EveryTensor(auto_class="", output="output")
ANY_MODEL = Task(name="module", reader=OwnExample(), head=HEAD, scorer=OutputMatch())
MODULE_WITH_DATA = Task(name="module-with-data", reader=GivenTensors(), head=HEAD, scorer=ClassesOrMatch())
