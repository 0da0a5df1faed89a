"""Times matrix products in each precision, from one token to many, to show what limits their speed on this CPU."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from workbench.bench import Bench
from workbench.core import Recipe
from workbench.core.card import html_table
from workbench.engine import machine
from workbench.lessons.views import View

Times = dict[str, dict[int, float]]
"""The milliseconds of one call, by precision and by the number of tokens."""
PRECISIONS = {"float32": "none", "INT8": "int8-dynamic", "INT4": "int4-weights"}
TOKENS = (1, 4, 16, 64)
WIDTH = 2048
LAYERS = 8
"""Together the weights must be larger than a processor's caches, as a real model's are."""


def product_times(bench: Bench) -> Times:
    """Return the times of a stack of linear layers with random weights, quantized as any model is here."""
    with bench.working() as session:
        return session.call("Timing", partial(_time_all, bench.settings.threads or machine.cpu_count()), timed=True)


def _time_all(threads: int) -> Times:
    from workbench.graph import files
    from workbench.graph.runtime import open_session
    from workbench.measure.timing import race

    sessions = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for name, quantize in PRECISIONS.items():
            folder = Path(scratch, name)
            folder.mkdir()
            _write_stack(folder, quantize)
            sessions.append(open_session(folder / files.MODEL, threads))
        times: Times = {name: {} for name in PRECISIONS}
        for tokens in TOKENS:
            x = np.random.default_rng(0).standard_normal((tokens, WIDTH), np.float32)
            rounds = race([partial(session.run, None, {"x": x}) for session in sessions], 0.5, pause=0)
            for name, taken in zip(PRECISIONS, rounds, strict=True):
                times[name][tokens] = float(np.median(taken))
    return times


def _write_stack(folder: Path, quantize: str) -> None:
    import onnx_ir as ir

    from workbench.graph import LAYER, files
    from workbench.graph.edit import Builder
    from workbench.quantize import recipes

    x = ir.val("x", ir.DataType.FLOAT, ["tokens", WIDTH])
    end = ir.node("Identity", [x], outputs=[ir.val("y", ir.DataType.FLOAT)])
    model = ir.Model(ir.Graph([x], end.outputs, nodes=[end], opset_imports={"": 20}, name="stack"), ir_version=9)
    for layer in range(LAYERS):
        end.metadata_props[LAYER] = f"layer.{layer}"
        weight = np.random.default_rng(layer).standard_normal((WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)
        x = Builder(end)("MatMul", x, weight)
    end.replace_input_with(0, x)
    recipes.quantize(model, Recipe(quantize=quantize, smooth=False).resolved(), ranges={})
    files.save_apart(model, folder)


def speeds(times: Times) -> View:
    """Return a table of the times, with each precision's speed-up over float32."""
    rows = []
    for tokens, in_float in times["float32"].items():
        faster = [f"{each[tokens]:.1f} ms, {in_float / each[tokens]:.1f} times as fast" for each in times.values()]
        rows.append([str(tokens), f"{in_float:.1f} ms", *faster[1:]])
    caption = f"The time that {LAYERS} linear layers of {WIDTH:,} by {WIDTH:,} weights take on this CPU."
    return View(caption, html_table(["Tokens", *times], rows))
