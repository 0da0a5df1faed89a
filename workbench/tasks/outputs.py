"""Models with no answer to mark: they are scored by how far their output is from the original's."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core import Examples, Finding, Quality, Source, WorkbenchError
from workbench.tasks.arrays import Arrays
from workbench.tasks.base import ModelFiles, Original, OutputPairs, Scored, Task, Tensor
from workbench.tasks.config import Config
from workbench.tasks.inputs import Batch, FixedShape, Inputs, Runner
from workbench.tasks.scoring import ratio_interval
from workbench.tasks.text import TextTask


class OutputMatch(Task):
    tolerance = 5.0

    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        """Score the outputs as 100 minus the squared error, taken as a percentage of the original's sum of squares."""
        pairs = ((ours.astype(float), theirs.astype(float)) for ours, theirs in outputs)
        squares = [(np.square(ours - theirs).sum(), np.square(theirs).sum()) for ours, theirs in pairs]
        errors, sizes = np.array(squares).T
        drop, low, high = np.clip(ratio_interval(errors, sizes), 0, 100)
        figures: dict[str, Any] = {"agreement": 100 - drop, "drop": drop, "interval": (low, high), "divergence": drop}
        return Scored(Quality(metric="output match", value=None, baseline=None, rows=len(errors), **figures))

    def describe(self, rows: list[np.ndarray], original: list[np.ndarray], asked: Examples, files: ModelFiles) -> Any:
        return {"output match": self.score(zip(rows, original, strict=True), asked, files).quality.agreement / 100}


class Encoder(OutputMatch, TextTask):
    """A bare encoder. Its last hidden states are exported, and no head is put on."""

    name = "feature-extraction"
    auto_class = "AutoModel"
    output = "last_hidden_state"
    also_gives = ("pooler_output",)
    reads_meaning = False

    def recognises(self, config: Config) -> bool:
        names = config.get("architectures") or ["Model"]
        return any(name.endswith(("Model", "ForPreTraining")) for name in names)

    def trim(self, output: np.ndarray, length: int, key: Any) -> np.ndarray:
        return output[:length]

    def unread(self, theirs: np.ndarray, files: ModelFiles) -> np.ndarray:
        return np.zeros_like(theirs)


class AnyModel(OutputMatch):
    """Any module with example inputs, or an ONNX graph with no tokenizer beside it. Its example is all its data."""

    name = "module"
    auto_class = ""
    output = "output"
    inputs: type[Inputs] = Arrays
    reads_data = False
    prompts = ("", "")
    example = ("", "")

    def takes(self, config: Config) -> bool:
        return False

    def encode(self, model: Source, examples: Examples) -> tuple[Inputs, list[Finding]]:
        raise WorkbenchError(f"{model.name} has no tokenizer and known task to read data with. Leave data out.")

    def template(self, model: Source, original: Original, files: Path) -> tuple[Inputs, list[Finding]]:
        message = "The graph is scored on random inputs."
        return Arrays.explored(original.example(), original.run, original.config()), [
            Finding.info("data", message)
        ] * model.is_graph

    def result(self, model: Any, result: Any, inputs: dict[str, Any]) -> Tensor:
        return first_tensor(result)

    def further_outputs(self, result: Any) -> dict[str, Tensor]:
        """Return every tensor after the first, named for its key, or for its place if it has none."""
        import torch

        leaves = torch.utils._pytree.tree_leaves_with_path(result)
        paths = [(torch.utils._pytree.keystr(path), leaf) for path, leaf in leaves if isinstance(leaf, torch.Tensor)]
        named = {"_".join(re.findall(r"[A-Za-z0-9]+", path)): leaf for path, leaf in paths[1:]}
        return {f"output_{name}": leaf for name, leaf in named.items()}

    def output_axes(self, free: dict[int, str], rank: int) -> dict[int, str]:
        """Leave every axis open, since nothing is known of how the output follows the inputs."""
        return {axis: f"output_{axis}" for axis in range(rank) if free}

    def question(self, text: str, pair: str | None) -> Examples:
        if text:
            raise WorkbenchError(
                "This model has no tokenizer. Leave the text out to try made-up inputs like its example."
            )
        return Examples(texts=[])

    def ask(self, run: Runner, model: Source, asked: Examples, shape: FixedShape, example: Batch) -> list[np.ndarray]:
        return [run(example)]


def first_tensor(result: Any) -> Tensor:
    import torch

    for leaf in torch.utils._pytree.tree_leaves(result):
        if isinstance(leaf, torch.Tensor):
            return leaf
    raise WorkbenchError(f"The module returns a {type(result).__name__} with no tensor in it. Return one.")
