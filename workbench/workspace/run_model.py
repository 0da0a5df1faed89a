"""Runs the model in this folder, checks it against its saved answers, and times it on this machine.

README.md says what to install. load_model.py loads the model, and read_input.py reads what you give it.

python run_model.py "A text"
python run_model.py "A first text" --pair "A second text"
python run_model.py picture.jpg  (for this, pip install transformers pillow, and pillow-heif for HEIC)
python run_model.py "A prompt" --new-tokens 100  (for a language model with a key-value cache)
python run_model.py "A message" --chat  (for this, pip install transformers jinja2)
python run_model.py speech.wav  (for this, pip install transformers soundfile soxr)
python run_model.py picture.jpg --classes cat dog  (for CLIP or SigLIP)
"""

import argparse
import itertools
import json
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
READ = runpy.run_path(str(FOLDER / "read_input.py"))
WRITES_ANSWERS = ABOUT["task"] in ("text-to-text", "speech-to-text")
GENERATE = runpy.run_path(str(FOLDER / "generate.py")) if ABOUT["writes_text"] or WRITES_ANSWERS else {}
GRAPHS = FOLDER if (FOLDER / "model.onnx").exists() else FOLDER / "onnx"
TOLERANCE = 0.05
"""Of the largest output. Integer kernels round a little differently from one processor to the next."""
LONGEST_ANSWER = 30
Inputs = dict[str, np.ndarray]


def load() -> Any:
    """Return a function that gives the model's first output for inputs by name."""
    return runpy.run_path(str(FOLDER / "load_model.py"))["load_saved"](FOLDER)


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=["A small model that gives the same answers."])
    parser.add_argument("--pair", nargs="+")
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--chat", action="store_true", help="give the prompt as a message, by the chat template")
    parser.add_argument("--classes", nargs="+", default=["cat", "dog"], help="for CLIP or SigLIP to choose among")
    return parser.parse_args()


def read_texts(given: argparse.Namespace) -> list[str]:
    """Return one text or a pair. Words without quotes are one text, and two quoted texts are a pair."""
    if len(given.words) == 2 and not given.pair and any(" " in text for text in given.words):
        return given.words
    return [" ".join(words) for words in (given.words, given.pair) if words]


def as_batch(row: dict[str, list[int]], config: dict[str, Any]) -> Inputs:
    """Return one text as a batch, padded to the export's length and batch size if those are fixed."""
    pads = RECIPE["lengths"] and not ABOUT["pads_itself"]
    spare = max(RECIPE["lengths"]) - len(row["input_ids"]) if pads else 0
    sides = (spare, 0) if config.get("summary_type") == "last" else (0, spare)
    fills = {"input_ids": config.get("pad_token_id") or 0}
    padded = {name: np.pad(values, sides, constant_values=fills.get(name, 0)) for name, values in row.items()}
    return {name: np.array([values] * (RECIPE["fixed_batch"] or 1), np.int64) for name, values in padded.items()}


def labels_of(logits: np.ndarray, config: dict[str, Any]) -> str:
    """Return a classifier's answer. With several labels at once, it is each one whose probability is above a half."""
    if config.get("problem_type") == "multi_label_classification":
        return ", ".join(config["id2label"][str(index)] for index in np.flatnonzero(logits > 0)) or "(no label)"
    return str(config["id2label"][str(logits.argmax())])


def find_answer(run: Callable[[Inputs], Any], reader: Any, config: dict[str, Any], texts: list[str]) -> str:
    """Return the span of the context that answers the question best. A long context is read in windows."""
    best_score = -np.inf
    best_ids = []
    for row, context in reader.windows(*texts):
        logits = run(as_batch(row, config))[0]
        for start in context:
            for end in range(start, min(start + LONGEST_ANSWER, context.stop)):
                score = logits[start, 0] + logits[end, 1]
                if score > best_score:
                    best_score = score
                    best_ids = row["input_ids"][start : end + 1]
    return str(reader.tokenizer.decode(best_ids))


def process(path: Path, config: dict[str, Any]) -> Inputs:
    """Return a picture as the model takes it: upright, in RGB, on white, and through the model's own processor."""
    from PIL import Image
    from transformers import AutoImageProcessor

    if path.suffix.lower() in (".heic", ".heif"):
        import pillow_heif

        pillow_heif.register_heif_opener()
    try:
        picture = READ["as_seen"](Image.open(path))
    except READ["NoGreyScale"] as error:
        sys.exit(f"{path.name} {error}")
    processor = AutoImageProcessor.from_pretrained(FOLDER, backend="pil")
    pixels = READ["pixel_values"](picture, processor, config)
    return {"pixel_values": np.stack([pixels] * (RECIPE["fixed_batch"] or 1))}


def write(session: Any, prompt: str, count: int, chat: bool) -> None:
    """Continue the prompt with the likeliest token each time, and say how fast that went."""
    files = (FOLDER / "generation_config.json", FOLDER / "config.json")
    configs = [json.loads(file.read_bytes()) for file in files if file.exists()]
    limit = configs[-1].get("max_position_embeddings") or configs[-1]["n_positions"]
    reader = READ["TextReader"](FOLDER, limit - 1)
    ids = reader.read(prompt)["input_ids"]
    if chat:
        from transformers import AutoTokenizer

        message = [{"role": "user", "content": prompt}]
        ids = AutoTokenizer.from_pretrained(FOLDER).apply_chat_template(
            message, add_generation_prompt=True, return_dict=False
        )
    ends = GENERATE["end_ids"](*configs)
    start = timeit.default_timer()
    stream = itertools.islice(GENERATE["greedy"](GENERATE["Writer"](session), ids), min(count, limit - len(ids)))
    new = list(itertools.takewhile(lambda token: token not in ends, stream))
    seconds = timeit.default_timer() - start
    print("text:", reader.tokenizer.decode(new))
    print(
        f"{len(new)} tokens in {seconds:.2f} s, with the prompt. Each was the likeliest, with no sampling or penalty."
    )


def write_answer(asked: str) -> None:
    """Answer a text or a recording with an encoder-decoder, and say how fast that went."""
    reader = READ["TextReader"](FOLDER)
    if ABOUT["task"] == "speech-to-text":
        from transformers import AutoFeatureExtractor

        windows = READ["sound_features"](asked, AutoFeatureExtractor.from_pretrained(FOLDER))
        batches = [{"input_features": window[None]} for window in windows]
    else:
        row = reader.read(asked)
        if len(row["input_ids"]) == reader.limit:
            print(f"warning: only the first {reader.limit} tokens of the text are read.")
        batches = [{name: np.array([values], np.int64) for name, values in row.items()}]
    answerer = GENERATE["Answerer"](GRAPHS)
    start = timeit.default_timer()
    answers = [answerer.write(batch)[0] for batch in batches]
    seconds = timeit.default_timer() - start
    written = [tokens[tokens >= 0].tolist() for tokens in answers]
    print("text:", " ".join(reader.tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in written))
    print(f"{sum(map(len, written))} tokens in {seconds:.2f} s. Each was the likeliest, with no beams or sampling.")


def choose_class(path: Path, classes: list[str]) -> None:
    """Embed a picture with one tower and a caption for each class with the other, and print their cosines."""
    import onnxruntime
    from transformers import AutoTokenizer

    config = json.loads((FOLDER / "config.json").read_bytes())
    captions = READ["caption_tokens"](AutoTokenizer.from_pretrained(FOLDER), classes, config)
    (picture,) = onnxruntime.InferenceSession(GRAPHS / "vision_model.onnx").run(None, process(path, config))
    (texts,) = onnxruntime.InferenceSession(GRAPHS / "text_model.onnx").run(None, captions)
    cosines = texts @ picture[0]
    print("cosines:", ", ".join(f"{name} {cosine:.3f}" for name, cosine in zip(classes, cosines, strict=True)))
    print("answer:", classes[cosines.argmax()])


def answer(run: Callable[[Inputs], Any], texts: list[str], example: Inputs) -> Inputs:
    """Print the model's answer to a text or a picture, and return the inputs to time it with."""
    has_picture = (FOLDER / "preprocessor_config.json").exists() and "pixel_values" in example and bool(sys.argv[1:])
    if has_picture and not Path(texts[0]).is_file():
        sys.exit(f"There is no picture {texts[0]}. Give the path of one.")
    reads_text = (FOLDER / "tokenizer_config.json").exists() and next(iter(example.values())).ndim == 2
    if not has_picture and not reads_text:
        return example
    config = json.loads((FOLDER / "config.json").read_bytes())
    if has_picture:
        given = process(Path(texts[0]), config)
    else:
        reader = READ["TextReader"](FOLDER, max(RECIPE["lengths"], default=None))
        if "ForQuestionAnswering" in str(config.get("architectures")) and len(texts) == 2:
            print("answer:", find_answer(lambda x: run({name: x[name] for name in example}), reader, config, texts))
            return example
        row = reader.read(*texts)
        if len(row["input_ids"]) == reader.limit:
            print(f"warning: only the first {reader.limit} tokens of the text are read.")
        given = as_batch(row, config)
    inputs = {name: given[name] for name in example}
    output = run(inputs)[0]
    print("output:", output)
    if "Classification" in str(config.get("architectures")):  # a config leaves out the two labels that are the default
        config.setdefault("id2label", {"0": "LABEL_0", "1": "LABEL_1"})
    if output.ndim == 1 and len(output) == len(config.get("id2label", ())) > 1:
        print("answer:", labels_of(output, config))
    return inputs


def main() -> None:
    given = read_arguments()
    texts = read_texts(given)
    run = load()
    cases: dict[str, Inputs] = {}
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

    reads_file = ABOUT["task"] in ("speech-to-text", "image-text")
    if reads_file and not Path(texts[0]).is_file():
        sys.exit(f"There is no file {texts[0]}. Give the path of one." if sys.argv[1:] else 0)
    if WRITES_ANSWERS:
        return write_answer(" ".join(texts))
    if reads_file:
        return choose_class(Path(texts[0]), given.classes)
    if GENERATE:
        return write(run.session, " ".join(texts), given.new_tokens, given.chat)
    inputs = answer(run, texts, cases["0"])
    seconds = timeit.repeat(lambda: run(inputs), number=1, repeat=60)[10:]
    shape = next(iter(inputs.values())).shape
    print(f"median of {len(seconds)} calls at shape {shape}: {1000 * statistics.median(seconds):.1f} ms")


if __name__ == "__main__":
    main()
