"""Scores a picture-and-text model as a classifier: each picture gets the class whose caption lies closest to it."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.checkpoints import Config, ModelFiles
from workbench.core import Examples, Finding, Quality
from workbench.inputs.captions import class_of_each_row
from workbench.inputs.labels import NUMBER, BadLabel
from workbench.scoring.classes import Classes
from workbench.scoring.pictures import with_thumbnails
from workbench.scoring.scorer import OutputPairs, Scored, Scorer
from workbench.scoring.summary import softmax

PICTURE = 0
CAPTION = 1
"""An output holds two embeddings of length 1."""
OLD_PICTURES = "with the original's picture vectors"
OLD_CAPTIONS = "with the original's text vectors"


def logits(pictures: np.ndarray, captions: np.ndarray, config: Config) -> np.ndarray:
    """Return a logit for each picture and each caption, from their cosine."""
    return np.asarray(pictures @ captions.T * np.exp(config["logit_scale"]) + config["logit_bias"])


class ZeroShot(Scorer):
    label_column = Classes.label_column
    scores_part_way = False  # the first rows lack most of the classes

    def read_labels(self, cells: list[str], texts: list[str], names: list[str], mapping: Mapping[str, str]) -> Any:
        classes = [str(mapping.get(cell) or cell).replace("_", " ").strip() for cell in cells]
        for row, cell in enumerate(cells):
            if cell not in mapping and NUMBER.fullmatch(cell.removeprefix("n")):
                message = f"the label {cell!r}, and this model needs a class's name. "
                raise BadLabel(row, message + f"Give the names, as in labels={{{cell!r}: 'tabby cat'}}.")
        first_spelling: dict[str, str] = {}
        return [first_spelling.setdefault(name.casefold(), name) for name in classes]

    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        ours, theirs = map(np.array, zip(*outputs, strict=True))  # each (rows, 2, width)
        classes, first_rows, numbers = np.unique(class_of_each_row(examples), return_index=True, return_inverse=True)
        numbered = examples.model_copy(update={"labels": numbers.tolist() if examples.labels else None})
        as_classifier = copy.copy(files)
        as_classifier.config = {"id2label": dict(enumerate(classes.tolist()))}

        def classify(pictures: np.ndarray, captions: np.ndarray) -> np.ndarray:
            return logits(pictures[:, PICTURE], captions[first_rows, CAPTION], files.config)

        def score_with(pictures: np.ndarray, captions: np.ndarray) -> Scored:
            both = zip(classify(pictures, captions), classify(theirs, theirs), strict=True)
            return Classes().score(both, numbered, as_classifier)

        scored = score_with(ours, ours)
        mixed = {OLD_PICTURES: score_with(theirs, ours).quality, OLD_CAPTIONS: score_with(ours, theirs).quality}
        others = {f"{x.metric} {name}": (x.figure, x.after(0)) for name, x in mixed.items()}
        quality = scored.quality.model_copy(update={"others": scored.quality.others | others})
        answers = list(classify(ours, ours)), list(classify(theirs, theirs)), numbered.labels or []
        advice = self._index_advice(quality, mixed[OLD_PICTURES])
        return with_thumbnails(Scored(quality, scored.changes, [advice], answers), examples)

    def _index_advice(self, new: Quality, mixed: Quality) -> Finding:
        """Say whether pictures that the original has embedded can be searched with this model's text tower."""
        if mixed.drop <= self.tolerance:
            verdict = "The picture vectors that the original stored still serve."
        elif mixed.drop - new.drop > self.tolerance:
            verdict = "The pictures must be embedded again with this model."
        else:
            verdict = "Answers get worse, whether you keep the original's picture vectors or embed the pictures again."
        figures = f"With new texts, {new.metric} is {mixed.figure:.1f} on those, and {new.figure:.1f} on new vectors."
        return Finding.info("index", f"{verdict} {figures} The original has {new.after(0):.1f}.")

    def describe(self, rows: list[np.ndarray], original: list[np.ndarray], asked: Examples, files: ModelFiles) -> Any:
        """Return each class's share, as if the picture must be one of them."""
        scores = logits(rows[0][PICTURE], np.array(rows)[:, CAPTION], files.config)
        return dict(zip(class_of_each_row(asked), softmax(scores).tolist(), strict=True))
