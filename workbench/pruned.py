"""Pruned PyTorch models, for fine-tuning. These two calls import torch."""

from os import PathLike
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError


def load_pruned(folder: str | PathLike[str]) -> Any:
    """The transformers model in a folder that `Workbench.save_pytorch` or `save_pruned` wrote."""
    from workbench.compress.prune import checkpoint

    if not checkpoint.is_pruned(Path(folder).expanduser()):
        raise WorkbenchError(f"{folder} holds no {checkpoint.LAYOUT}. Give a folder written by bench.save_pytorch().")
    return checkpoint.load(Path(folder).expanduser())


def save_pruned(model: Any, folder: str | PathLike[str]) -> None:
    """Save a model from `load_pruned`. Its own save_pretrained() would not record the layers' sizes."""
    from workbench.compress.prune import checkpoint

    checkpoint.save(model, Path(folder).expanduser(), {})
