"""Magnitude pruning: the smallest weights of each linear layer become zeros, and stay in the file."""

from pathlib import Path

from workbench.compress.prune.surgery import LINEAR, block_linears
from workbench.progress import track
from workbench.run import Fault, Source
from workbench.tasks.model import load, save


def prune(out: Path, model: Source, task: str, sparsity: float) -> None:
    module = load(model, task)
    layers = block_linears(module.model) or [x for x in module.modules() if isinstance(x, LINEAR)]
    if not layers:
        raise Fault("unsupported-op", "The model has no linear layers.", "Run without pruning.")
    for layer in track(layers):
        weights = layer.weight.data.view(-1)
        if count := round(sparsity * len(weights)):
            weights[weights.abs().numpy().argpartition(count - 1)[:count]] = 0
    save(module, out, {})
