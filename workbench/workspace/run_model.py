"""Runs the model in this folder, checks it against its saved answers, and times it on this machine.

pip install tokenizers, and onnxruntime for model.onnx, torch for model.pt and model.pt2, or apache-tvm for model.so
python run_model.py "A text"
python run_model.py "A first text" --pair "A second text"
python run_model.py picture.jpg  (for this, pip install transformers pillow)
python run_model.py "A prompt" --new-tokens 100 [--chat]  (with a key-value cache; for --chat, pip install transformers)
"""

import argparse
import functools
import itertools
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
ABOUT = json.loads((FOLDER / "export.json").read_bytes())
GENERATE = runpy.run_path(str(FOLDER / "generate.py")) if RECIPE.get("kv_cache") else {}
TOLERANCE = 0.05
"""Of the largest output. Integer kernels round a little differently from one processor to the next."""
Inputs = dict[str, np.ndarray]


def release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]


@functools.cache
def open_session() -> Any:
    import onnxruntime

    oldest = ABOUT["oldest_onnxruntime"] or "1.19"
    if release(onnxruntime.__version__) < release(oldest):
        sys.exit(f'This file needs ONNX Runtime {oldest} or newer: pip install "onnxruntime>={oldest}"')
    return onnxruntime.InferenceSession(
        next(x for x in (FOLDER / "model.onnx", FOLDER / "onnx/model.onnx") if x.exists())
    )


def load() -> Callable[[Inputs], Any]:
    """Every format takes its inputs by name."""
    if RECIPE["target"] == "onnx":
        session = open_session()

        def run(inputs: Inputs) -> Any:
            inputs = GENERATE["first_feed"](session, inputs) if GENERATE else inputs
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


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=["A small model that gives the same answers."])
    parser.add_argument("--pair", nargs="+")
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--chat", action="store_true", help="give the prompt as a message, by the chat template")
    return parser.parse_args()


def read_texts(given: argparse.Namespace) -> list[str]:
    """Return one text or a pair. Words without quotes are one text, and two quoted texts are a pair."""
    if len(given.words) == 2 and not given.pair and any(" " in text for text in given.words):
        return given.words
    return [" ".join(words) for words in (given.words, given.pair) if words]


def encode(texts: list[str], limit: int) -> Any:
    import tokenizers

    tokenizer: Any = tokenizers.Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
    if release(tokenizers.__version__) >= [1, 0]:
        cut = getattr(tokenizers, "Truncation")(limit)  # noqa: B009 - earlier releases lack it
        return tokenizer.compile().encode(tuple(texts) if texts[1:] else texts[0], padding=None, truncation=cut)
    tokenizer.no_padding()
    tokenizer.enable_truncation(limit)
    return tokenizer.encode(*texts)


def tokenize(config: dict[str, Any], *texts: str) -> Inputs:
    options = json.loads((FOLDER / "tokenizer_config.json").read_bytes())
    positions = config.get("max_position_embeddings") or 0
    longest = min(options.get("model_max_length", 512), positions if positions > 0 else 2**20)
    limit = max(RECIPE["lengths"], default=longest)
    prompt = (config.get("pooling_steps") or [{}])[0].get("prompt") or ""
    encoded = encode([prompt + texts[0], *texts[1:]], limit)
    if len(encoded.ids) == limit:
        print(f"warning: only the first {limit} tokens of the text are read.")
    spare = limit - len(encoded.ids) if RECIPE["lengths"] and RECIPE["target"] != "tvm" else 0  # TVM pads by itself
    sides = (spare, 0) if config.get("summary_type") == "last" else (0, spare)
    rows = {"input_ids": encoded.ids, "attention_mask": encoded.attention_mask, "token_type_ids": encoded.type_ids}
    fills = {"input_ids": config.get("pad_token_id") or 0}
    padded = {name: np.pad(row, sides, constant_values=fills.get(name, 0)) for name, row in rows.items()}
    return {name: np.array([row] * (RECIPE["fixed_batch"] or 1), dtype=np.int64) for name, row in padded.items()}


def process(path: Path) -> Inputs:
    """Return a picture as the model takes it: upright, in RGB, on white, and through the model's own processor."""
    from PIL import Image, ImageOps
    from transformers import AutoImageProcessor

    picture = ImageOps.exif_transpose(Image.open(path))
    if picture.mode.startswith("I"):
        picture = picture.convert("I").point(lambda value: value / 257)
    picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")
    pixels = AutoImageProcessor.from_pretrained(FOLDER, backend="pil")(picture, return_tensors="np")["pixel_values"]
    return {"pixel_values": pixels.astype(np.float32).repeat(RECIPE["fixed_batch"] or 1, 0)}


def write(prompt: str, count: int, chat: bool) -> None:
    """Continue the prompt with the likeliest token each time, and say how fast that went."""
    import tokenizers

    configs = [
        json.loads(x.read_bytes()) for x in (FOLDER / "generation_config.json", FOLDER / "config.json") if x.exists()
    ]
    limit = configs[-1].get("max_position_embeddings") or configs[-1]["n_positions"]
    ids, ends = list(encode([prompt], limit - 1).ids), GENERATE["end_ids"](*configs)
    if chat:
        from transformers import AutoTokenizer

        message = [{"role": "user", "content": prompt}]
        ids = AutoTokenizer.from_pretrained(FOLDER).apply_chat_template(
            message, add_generation_prompt=True, return_dict=False
        )
    stream, start = GENERATE["greedy"](GENERATE["Writer"](open_session()), ids), timeit.default_timer()
    new = list(
        itertools.takewhile(lambda token: token not in ends, itertools.islice(stream, min(count, limit - len(ids))))
    )
    seconds = timeit.default_timer() - start
    tokenizer: Any = tokenizers.Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
    print("text:", (tokenizer.compile() if release(tokenizers.__version__) >= [1, 0] else tokenizer).decode(new))
    print(f"{len(new)} tokens in {seconds:.2f} s, with the prompt")


def main() -> None:
    given = read_arguments()
    texts, run, cases = read_texts(given), load(), dict[str, Inputs]()
    with np.load(FOLDER / "cases.npz") as arrays:
        for key, array in arrays.items():
            cases.setdefault(key.partition("/")[0], {})[key.partition("/")[2]] = array
    for inputs in cases.values():
        expected = inputs.pop("expected").astype(float)
        error = np.abs(run(inputs) - expected).max()
        if not error <= TOLERANCE * max(1, np.abs(expected).max()):
            overflows = RECIPE["quantize"].startswith("int8") and not RECIPE["reduce_range"]
            fix = (
                "Export again with reduce_range on."
                if overflows
                else "Use the runtime's newest release, or save it again."
            )
            sys.exit(f"This machine is {error:.3g} away from the saved answers. {fix}")
    print("The saved answers match.")
    extent = ABOUT.get("checked_shape") or f"a length of {ABOUT['checked_length']}"
    print(f"The export was checked against its original up to {extent}.")
    for warning in ABOUT["warnings"]:
        print("warning:", warning)

    if GENERATE:
        return write(" ".join(texts), given.new_tokens, given.chat)
    inputs = cases["0"]
    has_picture = (FOLDER / "preprocessor_config.json").exists() and bool(sys.argv[1:])
    if has_picture and not Path(texts[0]).is_file():
        sys.exit(f"There is no picture {texts[0]}. Give the path of one.")
    if has_picture or (FOLDER / "tokenizer.json").exists():
        config = json.loads((FOLDER / "config.json").read_bytes())
        tokens = process(Path(texts[0])) if has_picture else tokenize(config, *texts)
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
