"""Magnitude pruning: the smallest weights of each linear layer become zeros, and stay in the file."""

from pathlib import Path

from workbench.compress.prune import checkpoint
from workbench.compress.prune.surgery import block_linears
from workbench.progress import track
from workbench.run import Fault, Source
from workbench.tasks.model import load


def prune(out: Path, model: Source, task: str, sparsity: float) -> None:
    module = load(model.folder, task)
    layers = block_linears(module.model)
    if not layers:
        raise Fault("unsupported-op", "The model has no list of blocks with linear layers.", "Run without pruning.")
    for layer in track(layers):
        weights = layer.weight.data.view(-1)
        if count := round(sparsity * len(weights)):
            weights[weights.abs().numpy().argpartition(count - 1)[:count]] = 0
    checkpoint.save(module.model, out, {})
