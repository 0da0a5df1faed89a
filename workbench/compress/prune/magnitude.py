"""Magnitude pruning: the smallest weights of each linear layer become zeros, and stay in the file."""

from pathlib import Path

from workbench.compress.prune.surgery import prunable
from workbench.progress import track
from workbench.run import Source
from workbench.tasks.model import load, save


def prune(out: Path, model: Source, task: str, sparsity: float) -> None:
    module = load(model, task)
    for layer in track(list(prunable(module.model).values())):
        weights = layer.weight.data.view(-1)
        if count := round(sparsity * len(weights)):
            weights[weights.abs().numpy().argpartition(count - 1)[:count]] = 0
    save(module, out, {})
