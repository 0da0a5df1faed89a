"""The stages that get the lessons their material: activations, a model with outliers, and raw timings."""

import shutil
import timeit
from pathlib import Path

import numpy as np
import safetensors.numpy

from workbench.cache import Entry
from workbench.measure.cases import CASES, load_cases
from workbench.run import Source
from workbench.targets import TARGETS
from workbench.tasks.inputs import load_inputs

PLANTED, CHANNELS = "distilbert.transformer.layer.3.attention", [7, 300, 601]


def watch(out: Path, model: Source, task: str, calibration: Entry, name: str, tokens: int) -> None:
    from workbench.tasks.model import load

    module, inputs, seen = load(model, task), load_inputs(calibration.folder).head(tokens), []
    layer = module.model.get_submodule(name)
    layer.register_forward_pre_hook(lambda _, args: seen.append(args[0][0].numpy()))
    for group in inputs.in_order(1):
        module.run(inputs.batch(group))
    np.savez(out / "layer.npz", x=np.concatenate(seen), weight=layer.weight.numpy())


def plant(out: Path, model: Source, size: float) -> None:
    """Attention only averages its values, so making some larger and dividing them out afterwards changes nothing."""
    weights = safetensors.numpy.load_file(model.folder / "model.safetensors")
    for part in ("weight", "bias"):
        weights[f"{PLANTED}.v_lin.{part}"][CHANNELS] *= size
    weights[f"{PLANTED}.out_lin.weight"][:, CHANNELS] /= size
    out.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(weights, out / "model.safetensors", {"format": "pt"})
    for path in (*model.folder.glob("*.json"), *model.folder.glob("*.txt")):
        shutil.copyfile(path, out / path.name)


def time_calls(target: str, folder: Path, threads: int, count: int) -> np.ndarray:
    run, batch = TARGETS[target].load(folder, threads), load_cases(folder / CASES)[0][0]
    return 1000 * np.array(timeit.repeat(lambda: run(batch), number=1, repeat=count))
