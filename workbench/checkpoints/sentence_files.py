"""Writes the files by which sentence-transformers knows how to feed a model and how to pool its output."""

import json
import shutil
from pathlib import Path

import safetensors.numpy

from workbench.checkpoints.config import ADDED_HERE, Config
from workbench.checkpoints.files import Original
from workbench.core import Source
from workbench.core.files import flat_name

WEIGHTS = "model.safetensors"


def write(model: Source, original: Original, steps: list[Config], folder: Path) -> None:
    """Write the steps. Their files get flat names, as a run keeps them."""
    modules = []
    files: dict[str, object] = {}
    for index, step in enumerate(steps):
        kind = step["kind"]
        settings = {name: value for name, value in step.items() if name not in ADDED_HERE}
        path = "" if kind == "Transformer" else f"{index}_{kind}"
        modules.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"})
        files[flat_name(path, "config.json") if path else "sentence_bert_config.json"] = settings
        if step.get("stated"):
            files["config_sentence_transformers.json"] = step["stated"]
        if kind == "Dense" and not model.is_graph:
            safetensors.numpy.save_file(original.weights(f"pooling.dense{index}"), folder / flat_name(path, WEIGHTS))
        elif kind == "Dense":
            weights = model.folder / step["path"] / WEIGHTS
            if weights.exists():
                shutil.copyfile(weights, folder / flat_name(path, WEIGHTS))
    for name, content in (files | {"modules.json": modules}).items():
        (folder / name).write_text(json.dumps(content, indent=2))
