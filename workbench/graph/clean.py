"""Brings a graph to one plain form, in which every linear layer is MatMul(x, weight), then Add(bias)."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from workbench.graph import LAYER, edit, subgraphs
from workbench.graph.edit import Builder, bias_of, is_constant, layer_of, read, replace, sole_user, weight_products


def clean(model: ir.Model) -> None:
    subgraphs.link(model)
    if any(map(subgraphs.is_nested, weight_products(model.graph))):  # each branch may have its own copy of a layer
        common.DeduplicateHashedInitializersPass()(model)
    common.IdentityEliminationPass()(model)
    expose_fused_weights(model.graph)
    split_gemms(model.graph)
    fold_transposes(model.graph)
    fold_batch_norms(model.graph)
    drop_empty_sublayers(model.graph)
    edit.tidy(model)
    name_products(model.graph)


def expose_fused_weights(graph: ir.Graph) -> None:
    """Take the weights out of operators that ONNX Runtime's optimizer fused, so that they can be quantized."""
    for node in [node for node in graph.all_nodes() if node.domain == edit.CONTRIB]:
        add = Builder(node)
        inputs = node.inputs
        options = {name: attribute.value for name, attribute in node.attributes.items()}
        if node.op_type == "FusedMatMul" and is_constant(inputs[1], 2):
            if not any(options.get(name) for name in ("transA", "transBatchA", "transBatchB")):
                y = add("MatMul", inputs[0], add("Transpose", inputs[1]) if options.get("transB") else inputs[1])
                alpha = np.array(options.get("alpha", 1), inputs[1].const_value.dtype.numpy())
                replace(node.outputs[0], y if alpha == 1 else add("Mul", y, alpha))
        elif node.op_type == "FusedGemm" and options.get("activation") in ("Relu", "Tanh", "Sigmoid"):
            plain = {name: value for name, value in options.items() if not name.startswith("activation")}
            replace(node.outputs[0], add(options["activation"], add("Gemm", *inputs, **plain)))
        elif node.op_type == "Attention" and len(node.outputs) == 1 and all(x is None for x in inputs[4:]):
            given = {name: value for name, value in options.items() if value}
            if set(given) <= {"num_heads", "scale", "mask_filter_value"} and len(inputs) > 2 and inputs[2] is not None:
                parts: dict[str, Any] = {"num_outputs": 3} if graph.opset_imports[""] >= 18 else {}
                together = add("Add", add("MatMul", *inputs[:2]), inputs[2])
                operands = (*add.many("Split", [together], 3, axis=2, **parts), None, *inputs[3:4])
                replace(node.outputs[0], add("MultiHeadAttention", *operands, domain=edit.CONTRIB, **given))
        elif node.op_type == "EmbedLayerNormalization" and is_constant(inputs[2], 2):
            # The words are looked up ahead of it, and it is given those rows as its table, to read in order.
            rows = add("Reshape", add("Gather", inputs[2], inputs[0]), [-1, inputs[2].const_value.shape[1]])
            order = add("Range", np.int64(0), add("Size", inputs[0]), np.int64(1))
            node.replace_input_with(
                0, add("Cast", add("Reshape", order, add("Shape", inputs[0])), to=ir.DataType.INT32)
            )
            node.replace_input_with(2, rows)


def split_gemms(graph: ir.Graph) -> None:
    for node in [node for node in graph.all_nodes() if node.op_type == "Gemm"]:
        option = node.attributes
        if option.get_int("transA", 0) or option.get_float("alpha", 1.0) != 1 or option.get_float("beta", 1.0) != 1:
            continue
        add = Builder(node)
        (x, weight, *bias) = node.inputs
        y = add("MatMul", x, add("Transpose", weight, perm=[1, 0]) if option.get_int("transB", 0) else weight)
        replace(node.outputs[0], add("Add", y, bias[0]) if bias and bias[0] is not None else y)


def fold_transposes(graph: ir.Graph) -> None:
    """Replace weights behind any chain of transposes with plain weights. A shared weight is stored once."""
    origins: dict[ir.Value, tuple[ir.Value, tuple[int, ...]]] = {}
    folded: dict[tuple[ir.Value, tuple[int, ...]], ir.Value] = {}
    for node in list(graph.all_nodes()):
        if node.op_type != "Transpose" or not is_constant(node.inputs[0]) or node.outputs[0].is_graph_output():
            continue
        value = node.inputs[0]
        straight = tuple(range(len(value.const_value.shape)))
        weight, axes = origins.get(value, (value, straight))
        axes = tuple(axes[axis] for axis in node.attributes.get_ints("perm", straight[::-1]))
        folded[weight, straight] = weight
        if (weight, axes) not in folded:
            tensor = ir.LazyTensor(
                lambda weight=weight, axes=axes: ir.tensor(_transposed(read(weight), axes)),
                weight.const_value.dtype,
                ir.Shape([weight.const_value.shape[axis] for axis in axes]),
            )
            folded[weight, axes] = Builder(node).constant(tensor, f"{weight.name}.T")
            origins[folded[weight, axes]] = weight, axes
        replace(node.outputs[0], folded[weight, axes])


def fold_batch_norms(graph: ir.Graph) -> None:
    """Fold each batch norm into the convolution before it. After training it is only a gain and a shift by channel."""
    for conv in edit.convolutions(graph):
        norm = sole_user(conv.outputs[0], "BatchNormalization")
        if norm and all(map(is_constant, norm.inputs[1:])) and not norm.attributes.get_int("training_mode", 0):
            (gain, shift, mean, variance) = map(read, norm.inputs[1:])
            (weight, *bias) = filter(None, conv.inputs[1:])
            gain = gain / np.sqrt(variance + np.float32(norm.attributes.get_float("epsilon", 1e-5)))
            folded = {"weight": (read(weight).T * gain).T, "bias": (sum(map(read, bias)) - mean) * gain + shift}
            conv.resize_inputs(3)
            for slot, (name, array) in enumerate(folded.items(), 1):
                conv.replace_input_with(
                    slot, Builder(conv).constant(np.ascontiguousarray(array), f"{layer_of(conv)}.{name}.folded")
                )
            replace(norm.outputs[0], conv.outputs[0])


def drop_empty_sublayers(graph: ir.Graph) -> None:
    """Remove each sub-layer whose output projection is all zeros, since it adds only its bias to the stream."""
    for product in weight_products(graph):
        weight = product.inputs[1]
        found = bias_of(product)
        # What pruning leaves of a dropped sub-layer is one unit, narrower than the stream.
        if found is None or weight.const_value.shape[0] > weight.const_value.shape[1] // 2 or read(weight).any():
            continue
        value = found[0].outputs[0]
        while reshape := sole_user(value, "Reshape"):  # GPT-2 flattens the tokens around each product
            value = reshape.outputs[0]
        residual = sole_user(value, "Add")
        if residual and not is_constant(edit.other_input(residual, value)):
            value.replace_all_uses_with(found[1])


def name_products(graph: ir.Graph) -> None:
    """Give each of a module's weight products a layer name of its own, because calibration goes by layer."""
    weights: dict[str, list[ir.Value]] = {}
    for product in (*weight_products(graph), *edit.convolutions(graph)):
        layer = layer_of(product)
        known = weights.setdefault(layer, [])
        if product.inputs[1] not in known:
            known.append(product.inputs[1])
        index = known.index(product.inputs[1])
        if index or not layer:
            product.metadata_props[LAYER] = f"{layer}.product{index}".lstrip(".")


def _transposed(array: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Return a transposed copy, made in strips that fit the processor's cache, which is several times quicker."""
    copy = np.empty([array.shape[axis] for axis in axes], array.dtype)
    for start in range(0, len(array), 32):
        copy.transpose(np.argsort(axes))[start : start + 32] = array[start : start + 32]
    return copy
