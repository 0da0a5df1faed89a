"""The stages that ask the original model: its outputs on the data, its size, and the files that describe it."""

import shutil
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from workbench.cache import Entry
from workbench.measure.cases import CASES, probes, save_cases
from workbench.measure.parts import part_of
from workbench.progress import track
from workbench.run import Source
from workbench.tasks import TASKS
from workbench.tasks.encode import encode, load_tokenizer
from workbench.tasks.examples import Examples
from workbench.tasks.model import load
from workbench.tasks.tokens import FILE, Tokens

FILLER = (
    "The first hour is slow and a little dull, but the film finds its feet, and the last scene is a joy. "
    "We waited forty minutes for a cold meal. Nobody said sorry, yet the view from the table was very good."
)


def describe(out: Path, model: Source, task: str) -> dict[str, Any]:
    """Writes the files that go with every export, and some tokens to build examples of any shape from."""
    tokens, _ = encode(model.folder, task, Examples(texts=[FILLER]))
    (out / FILE).write_text(tokens.model_dump_json())
    load_tokenizer(model.folder).save_pretrained(out / "files")
    shutil.copyfile(model.folder / "config.json", out / "files" / "config.json")
    parts: Counter[str] = Counter()
    loaded = load(model.folder, task).model
    for name, weight in loaded.named_parameters():
        parts[part_of(name)] += weight.nbytes
    return {"parts": parts, "modules": [name for name, _ in loaded.named_modules()]}


def answer(out: Path, model: Source, task: str, data: Entry) -> None:
    """One array for each example, written as it comes, so that memory does not grow with the data."""
    module, tokens = load(model.folder, task, attention=None), Tokens.load(data.folder)
    lengths = tokens.lengths
    with zipfile.ZipFile(out / "outputs.npz", "w") as archive:
        for group in track(tokens.by_length()):
            for index, output in zip(group, module.run(tokens.batch(group)), strict=True):
                with archive.open(f"{index}.npy", "w") as file:
                    np.save(file, TASKS[task].trim(output, lengths[index]))


def probe(out: Path, model: Source, task: str, original: Entry) -> None:
    """What this PyTorch model gives at shapes far from the export example, for any export to be held against."""
    module = load(model.folder, task)
    batches = probes(Tokens.load(original.folder), getattr(module.model.config, "type_vocab_size", 0) > 1)
    save_cases(out / CASES, [(batch, module.run(batch)) for batch in batches])
