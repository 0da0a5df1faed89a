"""Turns a text, a picture or a recording into a saved model's inputs.

A copy goes into every saved folder, for run_model.py, so it imports nothing of the workbench. Every run checks the
tokens and pixels that it gives against the original's own tokenizer or processor.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

Row = dict[str, list[int]]
"""One text's token ids, attention mask and token types."""
WINDOW_OVERLAP = 128
"""Windows of a long context overlap by so many tokens, so that every answer lies whole in one of them."""
PREFIX = "source_prefix"
"""The key of a config that holds what is put before every text."""
CAPTION_START = "a photo of a "
"""What is put before the name of a class for CLIP, unless there is a prefix."""
PAUSE_SECONDS = 0.2
TIMM_CROP = "timm_crop"
"""The key of a config that says how timm resizes and crops a picture."""


def release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]


def read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))


def _first_step(config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with which sentence-transformers feeds the model, if it is one of that library's."""
    return dict((config.get("pooling_steps") or [{}])[0])


def needs_transformers(folder: Path) -> bool:
    """Return whether reading a text takes more than the small library tokenizers."""
    is_plain = (folder / "tokenizer.json").exists()
    return not is_plain or uses_chat_template(_first_step(read_json(folder / "config.json")))


class TextReader:
    """The tokenizer of a saved folder, with the prompt and the template that its checkpoint asks for."""

    def __init__(self, folder: Path, fixed_length: int | None = None) -> None:
        config = read_json(folder / "config.json")
        self.folder = folder
        self.step = _first_step(config)
        self.prefix = config.get(PREFIX, "")
        self.options = self.step.get("processing_kwargs", {}).get("text", {})
        self.settings = read_json(folder / "tokenizer_config.json")
        positions = max(config.get("max_position_embeddings") or 0, 0)  # XLNet has no limit, and says -1
        self.limit = fixed_length or min(self.settings.get("model_max_length", 512), positions or 2**20)
        self.needs_transformers = needs_transformers(folder)
        self.tokenizer = self._load_tokenizer()

    def _load_tokenizer(self) -> Any:
        if self.needs_transformers:
            from transformers import AutoTokenizer

            return AutoTokenizer.from_pretrained(self.folder)
        import tokenizers

        tokenizer: Any = tokenizers.Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        return tokenizer.compile() if release(tokenizers.__version__) >= [1, 0] else tokenizer

    def read(self, text: str, pair: str | None = None) -> Row:
        """Return one text or a pair as the model takes it, cut to the longest input."""
        prompt = self.step.get("prompt") or self.prefix
        if uses_chat_template(self.step):
            ids = chat_ids(self.tokenizer, self.step, prompt, [text] if pair is None else [text, pair], self.limit)
            return {"input_ids": ids, "attention_mask": [1] * len(ids), "token_type_ids": [0] * len(ids)}
        return self.encode(prompt + text, pair, self.limit)

    def encode(self, text: str, pair: str | None, limit: int | None) -> Row:
        import tokenizers

        special = self.options.get("add_special_tokens", True)
        if self.needs_transformers:
            cut = {"truncation": limit is not None, "max_length": limit}
            return dict(self.tokenizer(text, pair, add_special_tokens=special, return_token_type_ids=True, **cut))
        side = self.settings.get("truncation_side", "right")
        if release(tokenizers.__version__) >= [1, 0]:
            truncation = limit and getattr(tokenizers, "Truncation")(limit, direction=side)  # noqa: B009 - new in 1.0
            given = text if pair is None else (text, pair)
            found = self.tokenizer.encode(given, add_special_tokens=special, padding=None, truncation=truncation)
        else:
            self.tokenizer.no_padding()
            self.tokenizer.enable_truncation(limit or 2**30, direction=side)
            found = self.tokenizer.encode(text, pair, add_special_tokens=special)
        columns = {"input_ids": found.ids, "attention_mask": found.attention_mask, "token_type_ids": found.type_ids}
        return {name: list(values) for name, values in columns.items()}

    def windows(self, question: str, context: str) -> list[tuple[Row, range]]:
        """Return the question beside each window of the context, with the positions of that window's tokens."""
        whole = self.encode(question, context, None)
        without_context = self.encode(question, "", None)["input_ids"]
        count = len(whole["input_ids"]) - len(without_context)
        start = shared_start(whole["input_ids"], without_context)
        found = []
        for kept in window_positions(len(whole["input_ids"]), range(start, start + count), self.limit):
            inside = [place for place, position in enumerate(kept) if start <= position < start + count]
            row = {name: [values[position] for position in kept] for name, values in whole.items()}
            found.append((row, range(inside[0], inside[-1] + 1) if inside else range(0)))
        return found


def window_positions(length: int, context: range, limit: int) -> list[list[int]]:
    """Return the positions that each window keeps of a question and its context, which are `length` tokens together.

    Every window has all that stands before and after the context. A question that would fill half of it is cut.
    """
    if length <= limit:
        return [list(range(length))]
    before = list(range(context.start))
    after = list(range(context.stop, length))
    if len(before) > limit // 2:
        before = before[: limit // 2 - 1] + before[-1:]
    room = max(1, limit - len(before) - len(after))
    overlap = min(WINDOW_OVERLAP, room // 2)
    starts = range(0, max(1, len(context) - overlap), room - overlap)
    return [[*before, *context[start : start + room], *after] for start in starts]


def shared_start(first: Sequence[int], second: Sequence[int]) -> int:
    """Return how many tokens two rows begin with in common."""
    differences = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def uses_chat_template(step: dict[str, Any]) -> bool:
    """Return whether sentence-transformers gives this model its texts as the messages of a chat."""
    return "message" in step.get("modality_config", {})


def chat_ids(tokenizer: Any, step: dict[str, Any], prompt: str, texts: Sequence[str], limit: int) -> list[int]:
    """Return a text or a pair in the chat template. One that is cut keeps the template's closing tokens."""
    structured = step["modality_config"]["message"].get("format") == "structured"
    options = step.get("processing_kwargs", {}).get("chat_template", {})
    roles = ["user"] if len(texts) == 1 else ["query", "document"]

    def render(contents: Sequence[str]) -> list[int]:
        said = [("system", prompt)] if prompt else []
        said += zip(roles, contents, strict=True)
        messages = []
        for role, text in said:
            content = [{"type": "text", "text": text}] if structured else text
            messages.append({"role": role, "content": content})
        return list(tokenizer.apply_chat_template(messages, return_dict=False, **options))

    ids = render(texts)
    if len(ids) < limit:
        return ids
    one, another = (render([filler] * len(texts)) for filler in ("0", "1 2 3 4"))
    closing = min(shared_start(one[::-1], another[::-1]), limit)
    return ids[: limit - closing] + one[len(one) - closing :]


class NoGreyScale(ValueError):
    """A picture's numbers do not say which of them is black and which is white."""


def as_seen(picture: Any) -> Any:
    """Return a Pillow picture as people see it: upright, in 8-bit RGB, and on white where it is transparent."""
    from PIL import Image, ImageOps

    ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode == "F" or picture.mode.startswith("I"):  # a plain conversion would make these white or black
        values = np.asarray(picture)
        white = 1 if picture.mode == "F" else 65535
        wide_integers = picture.mode == "I" and picture.format == "TIFF"
        if wide_integers or not 0 <= values.min() <= values.max() <= white:
            kind = "signed or 32-bit integers" if wide_integers else "floats outside 0 to 1"
            raise NoGreyScale(f"holds {kind}, which have no fixed black and white. Save it with 8 or 16 bits.")
        picture = Image.fromarray(np.round(values / white * 255).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def pixel_values(picture: Any, processor: Any, config: dict[str, Any]) -> np.ndarray:
    """Return an RGB picture as the model takes it, with the shape (channels, height, width)."""
    if config.get("num_channels") == 1:
        return np.asarray(processor(picture.convert("L"), do_convert_rgb=False)["pixel_values"][0], np.float32)
    if TIMM_CROP in config:
        cropped = _crop_as_timm(picture, **config[TIMM_CROP])
        return np.asarray(processor(cropped, do_resize=False)["pixel_values"][0], np.float32)
    return np.asarray(processor(picture)["pixel_values"][0], np.float32)


def _crop_as_timm(picture: Any, shortest: int, side: int, resample: int) -> Any:
    """Resize and crop. timm rounds the margin to the nearest pixel, where transformers' processors round it down."""
    width, height = (int(shortest * size / min(picture.size)) for size in picture.size)
    left = round((width - side) / 2)
    top = round((height - side) / 2)
    return picture.resize((width, height), resample).crop((left, top, left + side, top + side))


def caption_tokens(tokenizer: Any, names: Sequence[str], config: dict[str, Any]) -> dict[str, np.ndarray]:
    """Return a caption for each class, padded to the longest that CLIP or SigLIP takes.

    SigLIP reads its answer at the last position, and was trained with that padding and with no mask.
    """
    captions = [f"{config.get(PREFIX, CAPTION_START)}{name}." for name in names]
    is_clip = config["model_type"] == "clip"
    length = config.get("text_config", {}).get("max_position_embeddings", 77 if is_clip else 64)
    encoded = tokenizer(captions, padding="max_length", truncation=True, max_length=length, return_attention_mask=True)
    taken = ("input_ids", "attention_mask") if is_clip else ("input_ids",)
    return {name: np.array(encoded[name], np.int64) for name in taken}


def read_sound(file: Any, rate: int) -> np.ndarray:
    """Return a recording as one channel with so many samples a second."""
    import soundfile
    import soxr

    channels, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    return np.asarray(soxr.resample(channels.mean(axis=1), own_rate, rate))


def sound_windows(samples: np.ndarray, rate: int, longest: int) -> list[np.ndarray]:
    """Divide a recording into windows of at most `longest` samples, each cut where its last third is quietest."""
    pause = max(1, min(int(PAUSE_SECONDS * rate), longest // 3))
    windows = []
    while len(samples) > longest:
        starts = range(longest - pause, 2 * longest // 3 - 1, -max(1, pause // 2))
        quietest = min(starts, key=lambda start: np.square(samples[start : start + pause]).sum())
        end = quietest + pause // 2
        windows.append(samples[:end])
        samples = samples[end:]
    return [*windows, samples]


def sound_features(file: Any, extractor: Any) -> list[np.ndarray]:
    """Return the spectrogram of each window of a recording, by the model's own feature extractor."""
    rate = extractor.sampling_rate
    windows = sound_windows(read_sound(file, rate), rate, extractor.n_samples)
    return [np.asarray(extractor(window, sampling_rate=rate)["input_features"][0], np.float32) for window in windows]
