"""How far the model's output moves when one layer alone is quantized.

Each layer gets a quantized twin and a switch between the two, so one session answers for all of them.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir

from workbench.core import Recipe, track
from workbench.graph import files
from workbench.graph.edit import Builder, bias_of, layer_of, replace, tidy
from workbench.graph.runtime import open_session, runner
from workbench.inputs import Batch
from workbench.quantize import convolutions
from workbench.quantize.calibrate import Ranges, heavy_convolutions
from workbench.quantize.embeddings import lookups
from workbench.quantize.recipes import apply, candidates

SWITCH = "quantized_layer"
VOCABULARY = 8192
"""An output wider than this is taken to be logits over a vocabulary."""


def sensitivity(
    model: ir.Model, recipe: Recipe, ranges: dict[str, Ranges], batches: list[Batch], threads: int, scratch: Path
) -> dict[str, float]:
    """Return, for each layer, the root mean square change of the output, in percent of the output's own."""
    products = candidates(model.graph)
    tables = lookups(model.graph)
    convs = heavy_convolutions(model.graph) if recipe.quantize in ("int8-static", "fp16") else []
    layers = list(dict.fromkeys(map(layer_of, tables + convs + products)))
    switch = ir.val(SWITCH, ir.DataType.INT64, [])
    model.graph.inputs.append(switch)
    twins = [
        [_twin(node, switch, layers.index(layer_of(node))) for node in nodes] for nodes in (products, tables, convs)
    ]
    apply(twins[0] + twins[2] * (recipe.quantize == "fp16"), twins[1], recipe, ranges)
    convolutions.quantize(twins[2] * (recipe.quantize != "fp16"), recipe, ranges, results=False)
    tidy(model)

    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        files.save_apart(model, Path(folder))
        run = runner(open_session(Path(folder) / files.MODEL, threads))

        def output(index: int) -> np.ndarray:
            return np.concatenate([_centred(run(batch | {SWITCH: np.array(index, np.int64)})) for batch in batches])

        exact = output(-1)
        size = max(float(np.linalg.norm(exact)), 1e-12)
        return {x: 100 * float(np.linalg.norm(output(i) - exact)) / size for i, x in enumerate(track(layers))}


def _centred(output: np.ndarray) -> np.ndarray:
    """Flatten an output, centring vocabulary logits: a shift changes no probability, and GPT-2's are far from zero."""
    is_vocabulary = output.ndim and output.shape[-1] > VOCABULARY
    return (output - output.mean(-1, keepdims=True) if is_vocabulary else output).ravel()


def _twin(node: ir.Node, switch: ir.Value, index: int) -> ir.Node:
    found = bias_of(node) if node.op_type == "MatMul" else None
    add = Builder(node)
    end = (found[0] if found else node).outputs[0]
    copy = add(node.op_type, *node.inputs, **node.attributes)
    twin = add("Add", copy, found[1]) if found else copy
    chosen = add("Where", add("Equal", switch, np.int64(index)), twin, twin)
    replace(end, chosen)
    chosen.producer().replace_input_with(2, end)
    return copy.producer()
