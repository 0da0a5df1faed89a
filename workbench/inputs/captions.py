"""A picture and a caption, for a model that embeds both so that those which belong together lie close.

Each row holds one picture and the caption of its own class. So the rows hold every class's caption between them.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from workbench.checkpoints import Config, Original
from workbench.core import Examples, Source, WorkbenchError
from workbench.inputs.batches import MASK, Axes, Batch, Runner
from workbench.inputs.pictures import BUNDLED, PIXELS, Picture, Pictures, processed
from workbench.inputs.reader import Answer, Encoding, Question, Signature, config_with_prefix
from workbench.read_input import caption_tokens

EVERYDAY_THINGS = (
    "cat", "cup of coffee", "person", "rocket", "coin", "dog", "bird", "fish", "car", "building", "tree", "flower",
    "meal", "tool", "piece of furniture", "landscape", "boat", "musical instrument", "piece of clothing", "screen",
)  # fmt: skip
"""The classes to choose among where the pictures have no labels."""
MOST_ASKED = 100


def class_of_each_row(examples: Examples) -> list[str]:
    return examples.labels or list(islice(cycle(EVERYDAY_THINGS), len(examples.texts)))


class Captioned(Pictures):
    @property
    def axes(self) -> Axes:
        """A text tower that takes no mask would read padding as text, so its length stays fixed."""
        texts = {name: {0: "batch", 1: "length"} for name in ("input_ids", MASK)}
        return super().axes | (texts if MASK in self.kinds else {})

    def batch(self, indices: Sequence[int]) -> Batch:
        batch = super().batch(indices)
        if MASK not in batch:
            return batch
        longest = batch[MASK].sum(axis=1).max()
        return {name: values if name == PIXELS else values[:, :longest] for name, values in batch.items()}

    def completed(self, batch: Batch) -> Batch:
        return self.batch([0]) | batch


def _rows(model: Source, pictures: Iterable[Batch], classes: Sequence[str]) -> Iterator[Batch]:
    from workbench.inputs.tokenizing import load_tokenizer

    tokens = caption_tokens(load_tokenizer(model), classes, config_with_prefix(model))
    for row, picture in enumerate(pictures):
        yield picture | {name: values[row] for name, values in tokens.items()}


class CaptionedPicture(Picture):
    inputs = Captioned
    prompts = ("Picture", "Classes, with commas between them")
    example = (Picture.example[0], "cat, dog, rabbit")
    takes_prefix = True

    def takes(self, config: Config) -> bool:
        return config.get("model_type") in ("clip", "siglip")

    def misfits(self, model: Source, signature: Signature) -> list[str]:
        return ["a model with two towers is exported here from its PyTorch model"]

    def encode(self, model: Source, auto_class: str, examples: Examples) -> Encoding:
        rows = _rows(model, processed(model, examples.files()), class_of_each_row(examples))
        return Captioned.of(rows, len(examples.texts)), []

    def template(self, model: Source, auto_class: str, original: Original, files: Path) -> Encoding:
        from workbench.inputs.tokenizing import save_whole_tokenizer

        super().template(model, auto_class, original, files)
        save_whole_tokenizer(model, files)
        pictures = [(path.name, path.read_bytes()) for path in sorted(BUNDLED.glob("pictures-calibration/*.jpg"))]
        # The captions differ in length, and one is longer than any model takes.
        classes = [" and a ".join(EVERYDAY_THINGS[: 1 + row]) for row in range(len(pictures))]
        classes[-1] = " and a ".join(EVERYDAY_THINGS * 4)
        return Captioned.of(_rows(model, processed(model, pictures), classes), len(pictures)), []

    def question(self, text: str, pair: str | None) -> Examples:
        """Return the picture once for each class that is asked about."""
        (path,) = super().question(text, None).texts
        named = list(dict.fromkeys(filter(None, map(str.strip, (pair or "").split(",")))))
        if len(named) > MOST_ASKED:
            raise WorkbenchError(f"Give at most {MOST_ASKED} classes.")
        classes = named or list(EVERYDAY_THINGS)
        return Examples(texts=[path] * len(classes), labels=classes)

    def ask(self, run: Runner, model: Source, auto_class: str, question: Question) -> list[Answer]:
        path = Path(question.asked.texts[0])
        (picture,) = processed(model, [(path.name, path.read_bytes())])
        classes = class_of_each_row(question.asked)
        rows = _rows(model, [{PIXELS: picture[PIXELS].astype(np.float32)}] * len(classes), classes)
        return [Answer(run({name: values[None] for name, values in row.items()})[0]) for row in rows]
