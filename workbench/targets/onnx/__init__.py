"""ONNX, for ONNX Runtime. The graph is exported in float, tuned, verified, and then quantized."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from workbench.core import Finding, Recipe
from workbench.targets.base import ExportRequest, Profile, Target, Written
from workbench.tasks import Batch, Config, Inputs, Runner

CALIBRATION_LENGTH = {"int8-dynamic": 1000, "int8-static": 4000}
"""How much calibration data each mode needs. Outliers show in every example, but a fixed range needs more."""
DECODERS = ("gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma3_text")


def cache_obstacle(config: Config, task: str) -> str | None:
    """Return why a model with this config cannot be exported with a key-value cache, or None if it can."""
    if task != "text-generation":
        return "Only a language model that writes text has a key-value cache."
    if config.get("model_type") not in DECODERS:
        return f"The cache is built for {', '.join(DECODERS)}, and this is a {config.get('model_type')} model."
    if re.search("'(dynamic|longrope)'", str((config.get("rope_parameters"), config.get("rope_scaling")))):
        return "This model's rotary positions change with the length of the text, so cached keys would go stale."
    return None


class Onnx(Target):
    name = "onnx"
    title = "ONNX"
    file = "model.onnx"
    outline = "graph.onnx"
    about = "For ONNX Runtime, at any shape."
    attempt = "torch.onnx.export(module, inputs, io.BytesIO(), opset_version=20, dynamo=False)"
    accepts = ("int8-dynamic", "int8-static", "int4-weights", "fp16", "int8", "int4")
    needs_torch = False
    runs_in_parallel = True
    ships_export = False

    def calibration_length(self, recipe: Recipe) -> int:
        return CALIBRATION_LENGTH.get(recipe.quantize, 0) if recipe.smooth or recipe.quantize == "int8-static" else 0

    def export(self, out: Path, request: ExportRequest) -> Written:
        from workbench.graph.files import save_apart
        from workbench.targets.onnx.writing import adopt

        if request.weights.is_graph:
            save_apart(adopt(request.weights, request.task), out)
        elif request.kv_cache:
            from workbench.models.loading import shared
            from workbench.targets.onnx.decoder import Decoder

            save_apart(Decoder(shared(request.weights, request.task).model, request.fuse).model, out)
        else:
            from workbench.models.loading import shared
            from workbench.targets.onnx.export import to_graph

            inputs = request.inputs()
            save_apart(to_graph(shared(request.weights, request.task), inputs.example(), inputs.axes), out)
        return Written()

    def load_export(self, exported: Written, fuse: bool, threads: int) -> tuple[Runner, list[Finding]]:
        from workbench.graph.runtime import open_session, runner
        from workbench.targets.onnx.writing import float_graph

        model, findings = float_graph(exported, fuse)
        return runner(open_session(model, threads, exported.folder)), findings

    def calibrate(self, out: Path, exported: Written, fuse: bool, inputs: Inputs, threads: int) -> None:
        from workbench.quantize.calibrate import record
        from workbench.targets.onnx.writing import float_graph

        record(float_graph(exported, fuse)[0], exported.folder, inputs, threads, out)

    def quantize(
        self, out: Path, request: ExportRequest, exported: Written, recipe: Recipe, calibration: Path | None
    ) -> Written:
        from workbench.targets.onnx.writing import write

        return write(out, exported, recipe, calibration)

    def open(self, path: Path, threads: int) -> Runner:
        from workbench.graph.runtime import open_session, runner

        return runner(open_session(path, threads))

    def inputs(self, path: Path) -> dict[str, str | None]:
        from workbench.graph import foreign

        return {value.name: value.dtype.numpy().name for value in foreign.inputs_of(foreign.load(path).graph)}

    def intermediates(self, path: Path, batch: Batch) -> Iterable[np.ndarray]:
        from workbench.graph.runtime import intermediates

        return (array for _, array in intermediates(path, batch))

    def profile(self, folder: Path, batch: Batch, threads: int, scratch: Path) -> Profile:
        from workbench.graph.runtime import time_nodes

        return Profile(**time_nodes(folder, batch, threads, scratch))
