"""Checks an ONNX file from any tool: does it load, and if so, is it what its maker hoped for?"""

import re
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from google.protobuf.message import DecodeError

from workbench.core import Fault, Finding
from workbench.doctor.folder import tokens_beyond
from workbench.doctor.formats import AGAIN, require_whole_protobuf
from workbench.doctor.onnx_run import try_out
from workbench.graph import foreign
from workbench.graph.adapt import adapt
from workbench.graph.clean import clean
from workbench.graph.edit import is_constant, read, source
from workbench.models.local import graph_source
from workbench.quantize.embeddings import lookups
from workbench.quantize.recipes import candidates
from workbench.quantize.recognition import INTEGER_PRODUCTS, already_quantized
from workbench.tasks import ANY_MODEL

FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def check(path: Path) -> list[Finding]:
    require_whole_protobuf(path)
    try:
        model = foreign.load(path)
    except (DecodeError, ir.serde.SerdeError) as error:
        message = f"It begins like an ONNX model, but its bytes do not parse as one: {error}"
        raise Fault("not-a-model", message, AGAIN, str(path)) from error
    if not model.opset_imports:
        raise Fault("truncated-file", "The file ends before the model's list of opsets.", AGAIN, str(path))
    _require_loading(model, path)
    folder = graph_source(path, weights=False).folder
    adapt(model, folder, ANY_MODEL)
    rows = next((foreign.table_rows(value) for value in model.graph.inputs if value.name == "input_ids"), 0)
    findings = (tokens_beyond(folder, rows) if rows else []) + (_non_finite(model) or try_out(model, path, folder))
    return [
        *findings,
        *already_quantized(model),
        *_hidden_weights(model),
        *_stored_twice(model),
        *_left_in_float(model),
    ]


def _require_loading(model: ir.Model, path: Path) -> None:
    """Raise a Fault if the runtime does not load the file. onnx.checker passes files that the runtime refuses."""
    try:
        foreign.session_of(model, path, threads=1)
    except Exception as error:
        text = str(error)
        runtime = f"ONNX Runtime {onnxruntime.__version__}"
        newer = "Export again for the older version, or upgrade onnxruntime."
        most = re.search(r"max supported IR version: (\d+)", text)
        if most:
            message = f"The file has IR version {model.ir_version}, and {runtime} reads up to {most[1]}."
            raise Fault("version-unsupported", message, newer, str(path)) from error
        most = re.search(r"support for domain (\S*) is till opset (\d+)", text)
        if most:
            used = model.opset_imports.get("" if most[1] == "ai.onnx" else most[1])
            message = f"The file has opset {used}, and {runtime} runs up to {most[2]}."
            raise Fault("version-unsupported", message, newer, str(path)) from error
        reason = re.sub(r".*(failed:|: \w+ : )", "", text, flags=re.DOTALL).strip()[:500]
        named = [x for x in model.graph if x.name and re.search(rf"""[('"]{re.escape(x.name)}[)'"]""", text)]
        message = f"{runtime} {_despite_checker(path)}: {reason}"
        fix = "Give the node's inputs one type with a Cast, or clear shapes stored before the graph was edited. "
        fix += "An operator with no kernel needs another opset, type or export."
        raise Fault("invalid-graph", message, fix, _place(named[0]) if named else str(path)) from error


def _place(node: ir.Node) -> str:
    return f"{node.op_type} node {node.name}" if node.name else f"the {node.op_type} that gives {node.outputs[0].name}"


def _despite_checker(path: Path) -> str:
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError:
        return "does not load the graph"
    return "does not load the graph, although onnx.checker passes it"


def _non_finite(model: ir.Model) -> list[Finding]:
    """Report the first constant that holds NaN, or infinity among a layer's weights. A mask may hold infinity."""
    for node in model.graph.all_nodes():
        for value in node.inputs:
            if is_constant(value) and value.const_value.dtype in FLOATS:
                values = read(value)
                if np.isnan(values).any() or (values.ndim == 2 and np.isinf(values).any() and node.op_type != "Add"):
                    message = f"The {values.dtype} tensor {value.name} holds NaN or infinity."
                    fix = "Float16 ends at 65504: keep this layer in float32, and check the checkpoint."
                    return [Finding.error("non-finite", message, fix, _place(node))]
    return []


def _hidden_weights(model: ir.Model) -> list[Finding]:
    def hidden(value: ir.Value) -> bool:
        transpose = source(value, "Transpose")
        return transpose is not None and (is_constant(transpose.inputs[0], 2) or hidden(transpose.inputs[0]))

    products = [node for node in model.graph.all_nodes() if node.op_type in ("MatMul", "Gemm")]
    behind = [node for node in products if hidden(node.inputs[1])]
    plain = sum(is_constant(node.inputs[1], 2) for node in products)
    if not behind:
        return []
    message = f"Transposes hide {len(behind)} of the weights, "
    message += f"so a quantizing or sparse pass finds {plain} of the {plain + len(behind)}."
    fix = "Give the file to the workbench as the model, which folds them, or run onnxscript.optimizer.optimize."
    return [Finding.warning("hidden-weights", message, fix, _place(behind[0]))]


def _stored_twice(model: ir.Model) -> list[Finding]:
    """Report copies of a shared or tied weight, transposed or not, if they take over a tenth of the file."""
    copies = defaultdict(list)
    for value in model.graph.initializers.values():
        if not is_constant(value, 2):
            continue
        array = read(value)
        if array.size and array.min() < array.max():
            copies[min(zlib.crc32(x.tobytes()) for x in (array, array.T)), array.nbytes].append(value)
    spare = [value for values in copies.values() for value in values[1:]]
    size, total = (sum(x.const_value.nbytes for x in values) for values in (spare, model.graph.initializers.values()))
    if size <= total / 10:
        return []
    message = f"{len(spare)} weights are copies of others, as of a shared layer or a tied head: "
    message += f"{size:,} of the {total:,} bytes of weights."
    fix = "Export with do_constant_folding=False, or export the checkpoint here, which stores each once."
    return [Finding.warning("not-smaller", message, fix, spare[0].name)]


def _left_in_float(model: ir.Model) -> list[Finding]:
    """Report the float weights that take over a fifth of a quantized file."""
    if not any(node.op_type in INTEGER_PRODUCTS for node in model.graph.all_nodes()):
        return []
    clean(model)
    total = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    groups = {"linear layers": candidates(model.graph), "embedding tables": lookups(model.graph)}
    findings = []
    for kind, nodes in groups.items():
        weights = {value for node in nodes for value in node.inputs if is_constant(value, 2)}
        size = sum(value.const_value.nbytes for value in weights)
        if size > total / 5:
            message = f"The model is quantized, but {len(weights)} {kind} are still float32: "
            message += f"{size:,} of its {total:,} bytes of weights."
            fix = "Have the quantizer take Gather, Gemm and MatMul alike, or quantize the checkpoint here."
            findings.append(Finding.warning("not-smaller", message, fix, _place(nodes[0])))
    return findings
