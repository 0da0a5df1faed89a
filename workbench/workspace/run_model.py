"""Runs the model in this folder, checks it against its saved answers, and times it on this machine.

pip install tokenizers, and onnxruntime for model.onnx, torch for model.pt and model.pt2, or apache-tvm for model.so
python run_model.py "A text"
"""

import json
import os
import runpy
import statistics
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

FOLDER = Path(__file__).parent
RECIPE = json.loads((FOLDER / "recipe.json").read_bytes())
TOLERANCE = 0.05
"""Of the largest output. Integer kernels round a little differently from one processor to the next."""
Inputs = dict[str, np.ndarray]


def load() -> Callable[[Inputs], Any]:
    """Every format takes its inputs by name."""
    if RECIPE["target"] == "onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(FOLDER / "model.onnx")

        def run(inputs: Inputs) -> Any:
            outputs = session.run(None, {x.name: inputs[x.name] for x in session.get_inputs()})
            return np.stack(outputs[:2], -1) if session.get_outputs()[0].name == "start_logits" else outputs[0]

        return run
    if RECIPE["target"] == "tvm":
        return runpy.run_path(str(FOLDER / "tvm_model.py"))["Model"](FOLDER, os.cpu_count())

    import torch

    torch.set_grad_enabled(False)
    if torch.backends.quantized.engine == "none":
        torch.backends.quantized.engine = "qnnpack"
    if RECIPE["target"] == "torchscript":
        model = torch.jit.load(FOLDER / "model.pt")
    else:
        model = torch.export.load(FOLDER / "model.pt2").module()
    return lambda inputs: model(**{name: torch.tensor(array) for name, array in inputs.items()}).numpy()


def tokenize(config: dict[str, Any], text: str, pair: str | None = None) -> Inputs:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(max(RECIPE["lengths"], default=config.get("max_position_embeddings", 514) - 2))
    if RECIPE["lengths"] and RECIPE["target"] != "tvm":  # which pads by itself
        tokenizer.enable_padding(length=max(RECIPE["lengths"]), pad_id=config.get("pad_token_id") or 0)
    encoded = tokenizer.encode(text, pair)
    rows = {"input_ids": encoded.ids, "attention_mask": encoded.attention_mask, "token_type_ids": encoded.type_ids}
    return {name: np.array([row] * (RECIPE["fixed_batch"] or 1), dtype=np.int64) for name, row in rows.items()}


def main() -> None:
    run, cases = load(), dict[str, Inputs]()
    with np.load(FOLDER / "cases.npz") as arrays:
        for key, array in arrays.items():
            cases.setdefault(key.partition("/")[0], {})[key.partition("/")[2]] = array
    for inputs in cases.values():
        expected = inputs.pop("expected").astype(float)
        error = np.abs(run(inputs) - expected).max()
        if not error <= TOLERANCE * max(1, np.abs(expected).max()):
            sys.exit(f"This machine is {error:.3g} away from the saved answers. Export again with reduce_range on.")
    print("The saved answers match.")

    inputs = cases["0"]
    if (FOLDER / "tokenizer.json").exists():
        config = json.loads((FOLDER / "config.json").read_bytes())
        tokens = tokenize(config, *(sys.argv[1:3] or ["A small model that gives the same answers."]))
        inputs = {name: tokens[name] for name in inputs}
        output = run(inputs)[0]
        print("output:", output)
        if output.ndim == 1 and len(output) == len(config.get("id2label", ())) > 1:
            print("answer:", config["id2label"][str(output.argmax())])

    seconds = timeit.repeat(lambda: run(inputs), number=1, repeat=60)[10:]
    shape = next(iter(inputs.values())).shape
    print(f"median of {len(seconds)} calls at shape {shape}: {1000 * statistics.median(seconds):.1f} ms")


if __name__ == "__main__":
    main()
