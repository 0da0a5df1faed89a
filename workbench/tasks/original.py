"""The stages that ask the original model: its outputs on the data, its size, and the files that describe it."""

import json
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from workbench.cache import Entry
from workbench.doctor.examples import check_example
from workbench.measure.cases import CASES, probes, save_cases
from workbench.measure.parts import part_of
from workbench.measure.verify import Runner, error_of
from workbench.progress import track
from workbench.run import Finding, Source
from workbench.tasks import TASKS, read_config
from workbench.tasks.arrays import Arrays
from workbench.tasks.encode import encode, load_tokenizer
from workbench.tasks.examples import Examples
from workbench.tasks.hub import has_tokenizer
from workbench.tasks.inputs import Inputs, load_inputs
from workbench.tasks.model import load
from workbench.tasks.repairs import quantized_layers
from workbench.tasks.tokens import shape_of

FILLER = (
    "The first hour is slow and a little dull, but the film finds its feet, and the last scene is a joy. "
    "We waited forty minutes for a cold meal. Nobody said sorry, yet the view from the table was very good."
)
USUAL_FIXED_LENGTH = 128
CHANGES = {"full-attention": ("shape-frozen", "Full attention"), "unpack-quantized": ("already-quantized", "Unpacking")}


def open_original(model: Source, task: str, attention: str | None = None) -> Runner:
    if model.kind != "onnx":
        return load(model, task, attention).run
    from workbench.graph.runtime import open_session, runner

    return runner(open_session(model.folder / model.file, torch.get_num_threads()))


def describe(out: Path, model: Source, task: str) -> dict[str, Any]:
    """Writes the files that go with every export, and inputs to build examples of any shape from."""
    (out / "files").mkdir()
    inputs: Inputs
    findings, quantized, scales = [], {}, list[str]()
    if task != "module":
        inputs = encode(model, task, Examples(texts=[FILLER]))[0]
        (out / "files" / "config.json").write_text(json.dumps(read_config(model.folder), indent=2))
        if has_tokenizer(model.tokenizer_folder):
            load_tokenizer(model.tokenizer_folder).save_pretrained(out / "files")
        else:
            message = "There is no tokenizer, so each word of the data stands for an arbitrary token."
            findings.append(Finding(code="data", severity="info", message=message))
        if task == "embeddings" and not TASKS[task].recognises(read_config(model.folder)):
            message = "The checkpoint states no pooling, so the embedding is the mean of its tokens."
            findings.append(Finding(code="data", severity="info", message=message))
        fixed = max(inputs.example_length, min(USUAL_FIXED_LENGTH, inputs.max_length))
    if model.kind == "onnx":
        from workbench.graph import files, foreign

        graph = foreign.load(model.folder / model.file).graph
        layers = files.bytes_by_layer(graph)
        if task == "module":
            inputs = Arrays.explored(foreign.example(graph, 8, 32), open_original(model, task))
            message = "The graph has no config and tokenizer of a known task beside it, so its inputs are random."
            findings.append(Finding(code="data", severity="info", message=message))
    else:
        module = load(model, task)
        layers = dict.fromkeys((name for name, _ in module.model.named_modules()), 0)
        quantized, scales = quantized_layers(module.model), getattr(module.model, "ignored_scales", [])
        layers |= {name: 4 * layer.weight().numel() for name, layer in quantized.items()}
        for name, weight in module.model.named_parameters():
            layers[name.rpartition(".")[0]] += weight.nbytes
        if task == "module":
            findings += check_example(module)
            inputs = Arrays.explored(module.example(), module.run)
    inputs.save(out)
    parts: Counter[str] = Counter()
    for layer, size in layers.items():
        parts[part_of(layer)] += size
    result: dict[str, Any] = {
        "parts": +parts,
        "modules": list(layers),
        "quantized": list(quantized),
        "findings": findings,
    }
    result["scales"] = scales
    if task != "module":
        return result | {"fixed_length": fixed}
    rows, length = shape_of(inputs.batch([0]))
    data = {"typical_length": length, "max_length": 4096, "tokens": rows * length}
    return result | data | {"fixed_length": length, "fixed_batch": rows}


def answer(out: Path, model: Source, task: str, data: Entry) -> None:
    """One array for each example, written as it comes, so that memory does not grow with the data."""
    run, inputs = open_original(model, task), load_inputs(data.folder)
    lengths = inputs.lengths
    with zipfile.ZipFile(out / "outputs.npz", "w") as archive:
        for group in track(inputs.by_length()):
            for index, output in zip(group, np.atleast_1d(run(inputs.batch(group))), strict=False):
                with archive.open(f"{index}.npy", "w") as file:
                    np.save(file, TASKS[task].trim(output, lengths[index], inputs.key(index)))


def probe(out: Path, model: Source, task: str, example: Entry) -> dict[str, Any]:
    """What this model gives at shapes far from the export example, for any export to be held against."""
    run, inputs, cases = open_original(model, task, "eager"), load_inputs(example.folder), []
    for batch in probes(inputs):
        try:
            cases.append((batch, run(batch)))
        except Exception:  # a module's limits are not known beforehand, as a checkpoint's are
            if not (cases and isinstance(inputs, Arrays)):
                raise
    cases = cases[:1] + [case for case in cases[1:] if np.isfinite(case[1]).all()]
    save_cases(out / CASES, cases)
    findings = []
    for repair in model.repairs:
        before = open_original(model.model_copy(update={"repairs": tuple(set(model.repairs) - {repair})}), task)
        if change := max(error_of(output, (batch, before(batch))) for batch, output in cases):
            code, name = CHANGES[repair]
            message = f"{name} moves the original's outputs by up to {change:.1%} of the largest."
            findings.append(Finding(code=code, severity="info", message=f"{message} The export is verified with it."))
    return {"findings": findings}
