"""ONNX, for ONNX Runtime. The graph is exported in float, tuned, verified, and then quantized."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core import Finding, Recipe, Repair
from workbench.generation import answering, loop
from workbench.generation.original_answers import exactly
from workbench.inputs import Batch, Inputs, Runner
from workbench.targets.base import ExportRequest, Fitted, Profile, Target, Written
from workbench.tasks import Task

CALIBRATION_LENGTH = {"int8-dynamic": 1000, "int8-static": 4000}
"""How much calibration data each mode needs. Outliers show in every example, but a fixed range needs more."""


class Onnx(Target):
    name = "onnx"
    title = "ONNX"
    file = "model.onnx"
    outline = "graph.onnx"
    about = "For ONNX Runtime, at any shape."
    attempt = "torch.onnx.export(module, inputs, io.BytesIO(), opset_version=20, dynamo=False)"
    accepts = ("int8-dynamic", "int8-static", "int4-weights", "fp16", "int8", "int4", "int2")
    needs_torch = False
    runs_in_parallel = True
    ships_export = False
    may_run_code = False
    about_graph = "Click a node for its layer, and for its time and error once Layers has analysed the run."
    install = "onnxruntime"

    def calibration_length(self, recipe: Recipe) -> int:
        return CALIBRATION_LENGTH.get(recipe.quantize, 0) if recipe.smooth or recipe.quantize == "int8-static" else 0

    def export_options(self, recipe: Recipe) -> dict[str, bool]:
        """A graph without a cache is fused after its export, so that one export serves both choices."""
        cached = bool(recipe.kv_cache)
        # The fused attention needs a recent runtime. Only 4-bit files have it, since their 8-bit layers need one too.
        return {"kv_cache": cached, "fuse_attention": cached and recipe.fuse and recipe.quantize == "int4-weights"}

    def blame_options(self, request: ExportRequest, code: str, evidence: str) -> Finding | None:
        if not request.options["kv_cache"]:
            return None
        message = f"The graph with a key-value cache does not follow this checkpoint. {evidence} "
        message += "A file without the cache reads the whole text again for each token that it writes."
        repair = Repair(label="Export it without the cache", changes={"kv_cache": False}, automatic=True)
        return Finding.error(code, message, "Set kv_cache=False.", repairs=(repair,))

    def export(self, out: Path, request: ExportRequest) -> Written:
        from workbench.graph.files import save_apart
        from workbench.targets.onnx.writing import adopt, write_parts

        if request.weights.is_graph:
            save_apart(adopt(request.weights, request.task), out)
        elif request.options.get("kv_cache"):
            from workbench.models.loading import shared
            from workbench.targets.onnx.decoder import Decoder

            source = shared(request.weights, request.task).model
            save_apart(Decoder(source, request.options["fuse_attention"]).model, out)
            return Written(writes_text=True)
        elif request.task.head.writes_answers:
            from workbench.models.loading import shared
            from workbench.targets.onnx.encoder_decoder import to_joined_graph

            save_apart(to_joined_graph(shared(request.weights, request.task), request.inputs()), out)
            write_parts(out, request.task.head, request.example)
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

    def quantize(self, out: Path, request: ExportRequest, exported: Written, recipe: Recipe, fitted: Fitted) -> Written:
        from workbench.targets.onnx.writing import write

        return write(out, exported, recipe, fitted, request if request.task.head.has_parts else None)

    @staticmethod
    def load_saved(folder: Path, threads: int | None = None) -> Runner:
        import json
        import runpy
        import sys

        import numpy as np
        import onnxruntime

        def release(version: str) -> list[int]:
            return [int(part) for part in version.split(".")[:2]]

        about = json.loads((folder / "export.json").read_bytes())
        oldest = about["oldest_onnxruntime"] or "1.19"
        if release(onnxruntime.__version__) < release(oldest):
            sys.exit(f'This file needs ONNX Runtime {oldest} or newer: pip install "onnxruntime>={oldest}"')
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or 0
        path = next(x for x in (folder / "model.onnx", folder / "onnx/model.onnx") if x.exists())
        session = onnxruntime.InferenceSession(path, options)
        writing = runpy.run_path(str(folder / "generate.py")) if about["writes_text"] else {}

        def run(inputs: dict[str, Any]) -> Any:
            inputs = writing["first_feed"](session, inputs) if writing else inputs
            outputs = session.run(None, {x.name: inputs[x.name] for x in session.get_inputs()})
            return np.stack(outputs[:2], -1) if session.get_outputs()[0].name == "start_logits" else outputs[0]

        vars(run)["session"] = session  # for writing token by token
        return run

    def saved_code(self, recipe: Recipe, task: Task) -> dict[str, bytes]:
        code = super().saved_code(recipe, task)
        if recipe.kv_cache:
            code["generate.py"] = Path(loop.__file__).read_bytes()
        elif task.head.writes_answers:
            code["generate.py"] = Path(answering.__file__).read_bytes()
        return code

    def load_answerer(self, task: Task, folder: Path, threads: int, timed: bool = False) -> Runner:
        if not task.head.writes_answers:
            return self.load(folder, threads)
        answerer = answering.Answerer(folder, threads)
        return lambda batch: answerer.write(batch, **(exactly(batch) if timed else {}))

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
