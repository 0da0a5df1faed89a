"""Saves and loads a pruned PyTorch model, whose layers no longer have the sizes in its config."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from transformers.initialization import no_init_weights

from workbench.core import WorkbenchError
from workbench.models.structure import find_sublayers
from workbench.tasks.config import POOLING
from workbench.tasks.pooling import Pooling

LAYOUT = "pruning.json"
# Under another name than transformers looks for, so that from_pretrained() refuses the folder outright.
WEIGHTS = "pruned.safetensors"
FORMAT = 1
Kept = dict[str, list[int]]
"""For each cut sub-layer, the original numbers of the units that it has left."""


def is_pruned(folder: Path) -> bool:
    return (folder / LAYOUT).exists()


def save(model: Any, folder: Path, kept: Kept) -> None:
    """Write the config, weights and layout to `folder`. `kept` numbers the units as they were when it was loaded."""
    earlier: Kept = getattr(model, "kept_units", {})
    layout = earlier | {
        name: [earlier[name][unit] for unit in units if earlier[name]] if name in earlier else units
        for name, units in kept.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    safetensors.torch.save_model(model, str(folder / WEIGHTS))
    (folder / LAYOUT).write_text(json.dumps({"format": FORMAT, "kept": layout}))


def load(folder: Path, attention: str | None = None) -> Any:
    layout = json.loads((folder / LAYOUT).read_bytes())
    if layout.get("format") != FORMAT:
        raise WorkbenchError(f"{folder / LAYOUT} was written by a newer release. Upgrade Transformer Workbench.")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with no_init_weights():
        model_class = getattr(transformers, config.architectures[0])
        model = model_class._from_config(config, dtype=torch.float32, attn_implementation=attention)
    model.tie_weights()
    with safetensors.safe_open(folder / WEIGHTS, "pt") as file:
        stored = set(file.keys())
    if hasattr(model, "pooler") and not any(name.startswith("pooler.") for name in stored):
        model.pooler = None  # a bare encoder is loaded without it
    seen: set[int] = set()
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if name in stored and id(parameter) in seen:  # tied by the config and not in the checkpoint, as in ALBERT's
            owner, _, own_name = name.rpartition(".")
            setattr(model.get_submodule(owner), own_name, torch.nn.Parameter(torch.empty_like(parameter)))
        seen |= {id(parameter)} if name in stored else set()
    if hasattr(config, POOLING):
        model.pooling = Pooling(getattr(config, POOLING))
    for sublayer in find_sublayers(model):
        if sublayer.name in layout["kept"]:
            sublayer.cut(layout["kept"][sublayer.name])
    safetensors.torch.load_model(model, folder / WEIGHTS)
    model.kept_units = layout["kept"]
    return model.eval()
