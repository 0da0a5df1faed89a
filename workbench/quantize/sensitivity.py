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
from workbench.quantize import TINY, convolutions
from workbench.quantize.calibrate import Ranges, heavy_convolutions
from workbench.quantize.embeddings import lookups
from workbench.quantize.recipes import apply, candidates

SWITCH = "quantized_layer"
NO_LAYER = -1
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

    def twins_of(nodes: list[ir.Node]) -> list[ir.Node]:
        return [_twin(node, switch, layers.index(layer_of(node))) for node in nodes]

    product_twins = twins_of(products)
    table_twins = twins_of(tables)
    conv_twins = twins_of(convs)
    if recipe.quantize == "fp16":
        apply(product_twins + conv_twins, table_twins, recipe, ranges)
    else:
        apply(product_twins, table_twins, recipe, ranges)
        convolutions.quantize(conv_twins, recipe, ranges, results=False)
    tidy(model)

    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        files.save_apart(model, Path(folder))
        run = runner(open_session(Path(folder) / files.MODEL, threads))

        def output(index: int) -> np.ndarray:
            """Return the outputs of all the batches, with only the layer of this index quantized."""
            setting = {SWITCH: np.array(index, np.int64)}
            return np.concatenate([_centred(run(batch | setting)) for batch in batches])

        exact = output(NO_LAYER)
        size = max(float(np.linalg.norm(exact)), TINY)
        errors = {}
        for index, layer in enumerate(track(layers)):
            change = float(np.linalg.norm(output(index) - exact))
            errors[layer] = 100 * change / size
        return errors


def _centred(output: np.ndarray) -> np.ndarray:
    """Flatten an output, centring vocabulary logits: a shift changes no probability, and GPT-2's are far from zero."""
    if output.ndim > 0 and output.shape[-1] > VOCABULARY:
        output = output - output.mean(axis=-1, keepdims=True)
    return output.ravel()


def _twin(node: ir.Node, switch: ir.Value, index: int) -> ir.Node:
    """Add a copy of a layer, whose result takes the layer's place when `switch` is `index`. Return the copy."""
    add = Builder(node)
    copy = add(node.op_type, *node.inputs, **node.attributes)
    original_result = node.outputs[0]
    twin_result = copy
    bias = bias_of(node) if node.op_type == "MatMul" else None
    if bias is not None:
        original_result = bias.node.outputs[0]
        twin_result = add("Add", copy, bias.vector)

    # The Where gets the original only after `replace`, which would otherwise make it read its own result.
    is_chosen = add("Equal", switch, np.int64(index))
    chosen = add("Where", is_chosen, twin_result, twin_result)
    replace(original_result, chosen)
    chosen.producer().replace_input_with(2, original_result)
    return copy.producer()
