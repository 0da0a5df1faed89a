"""Any module, scored and calibrated on tensors that the user gave."""

import io
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core import Examples, Finding, Source
from workbench.tasks import arrays
from workbench.tasks.base import ModelFiles, OutputPairs, Scored
from workbench.tasks.classification import Classification
from workbench.tasks.inputs import MASK, Batch, Inputs
from workbench.tasks.outputs import AnyModel
from workbench.tasks.samples import Samples


class Tensors(Samples):
    @classmethod
    def load(cls, folder: Path) -> Any:
        """The model's own example, which it is exported and verified with, is kept as for any module."""
        return arrays.Arrays.load(folder) if (folder / arrays.FILE).exists() else super().load(folder)


class ModuleWithData(AnyModel):
    name = "module-with-data"
    inputs = Tensors
    folder = "tensors"
    reads_data = True
    most_rows = 2000
    trial_rows = 1000

    def encode(self, model: Source, examples: Examples) -> tuple[Inputs, list[Finding]]:
        """Rows with an attention mask are padded to the longest, since a loader pads each batch by itself."""

        def rows() -> Iterator[Batch]:
            return (dict(np.load(io.BytesIO(content))) for _, content in examples.files())

        def padded(row: Batch) -> Batch:
            length = row[MASK].shape[:1]
            fill = [(0, longest - length[0])]
            return {
                name: np.pad(x, fill + [(0, 0)] * (x.ndim - 1)) if x.shape[:1] == length else x
                for name, x in row.items()
            }

        masked = np.ndim(next(rows()).get(MASK, 0)) == 1
        longest = max(len(row[MASK]) for row in rows()) if masked else 0
        return Tensors.of(map(padded, rows()) if masked else rows(), len(examples.texts)), []

    def tolerated(self, quality: Any) -> float:
        return Classification.tolerance if quality.metric == "accuracy" else super().tolerated(quality)

    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        """Give the accuracy where each example has a class and a row of logits, and otherwise the output match."""
        rest = iter(outputs)
        first = next(rest)
        classes = len(first[1]) if first[1].ndim == 1 else 0
        outputs = chain([first], rest)
        if classes > 1 and examples.labels and all(type(x) is int and 0 <= x < classes for x in examples.labels):
            files.config = {"id2label": {index: str(index) for index in range(classes)}}
            return Classification().score(outputs, examples, files)
        note = Finding.info(
            "data", "The labels are not classes of the output, so only a metric of your own reads them."
        )
        return super().score(outputs, examples, files)._replace(findings=[note] * examples.labelled)
