"""The inputs of any module: its own example, or tensors that the user gave."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from workbench.checkpoints import Config, Original
from workbench.core import Examples, Finding, Source, WorkbenchError
from workbench.inputs import arrays
from workbench.inputs.batches import MASK, Batch, Inputs, Runner
from workbench.inputs.reader import Answer, Encoding, Question, Reader
from workbench.inputs.samples import Samples


class Tensors(Samples):
    @classmethod
    def load(cls, folder: Path) -> Any:
        """The model's own example, which it is exported and verified with, is kept as for any module."""
        return arrays.Arrays.load(folder) if (folder / arrays.FILE).exists() else super().load(folder)


class OwnExample(Reader):
    """A module's example inputs, or random ones for an ONNX graph with no tokenizer. They are all its data."""

    inputs: type[Inputs] = arrays.Arrays
    prompts = ("", "")
    example = ("", "")
    reads_data = False

    def takes(self, config: Config) -> bool:
        return False

    def encode(self, model: Source, auto_class: str, examples: Examples) -> Encoding:
        raise WorkbenchError(f"{model.name} has no tokenizer and known task to read data with. Leave data out.")

    def template(self, model: Source, auto_class: str, original: Original, files: Path) -> Encoding:
        explored = arrays.Arrays.explored(original.example(), original.run, original.config())
        findings = [Finding.info("data", "The graph is scored on random inputs.")] if model.is_graph else []
        return explored, findings

    def question(self, text: str, pair: str | None) -> Examples:
        if text:
            message = "This model has no tokenizer. Leave the text out to try made-up inputs like its example."
            raise WorkbenchError(message)
        return Examples(texts=[])

    def ask(self, run: Runner, model: Source, auto_class: str, question: Question) -> list[Answer]:
        return [Answer(run(question.example))]


class GivenTensors(OwnExample):
    """Tensors that the user gave as a module's data."""

    inputs = Tensors
    folder = "tensors"
    reads_data = True
    most_rows = 2000
    trial_rows = 1000

    def encode(self, model: Source, auto_class: str, examples: Examples) -> Encoding:
        """Rows with an attention mask are padded to the longest, since a loader pads each batch by itself."""

        def rows() -> Iterator[Batch]:
            return (dict(np.load(io.BytesIO(content))) for _, content in examples.files())

        def padded(row: Batch, longest: int) -> Batch:
            length = len(row[MASK])
            result = dict(row)
            for name, array in row.items():
                if array.shape[:1] == (length,):
                    other_axes = [(0, 0)] * (array.ndim - 1)
                    result[name] = np.pad(array, [(0, longest - length), *other_axes])
            return result

        count = len(examples.texts)
        has_mask = np.ndim(next(rows()).get(MASK, 0)) == 1
        if not has_mask:
            return Tensors.of(rows(), count), []
        longest = max(len(row[MASK]) for row in rows())
        return Tensors.of((padded(row, longest) for row in rows()), count), []
