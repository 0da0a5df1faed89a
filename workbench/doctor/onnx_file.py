"""Checks an ONNX file from any tool: does it load, and if so, is it what its maker hoped for?"""

import re
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from workbench.core import Fault, Finding
from workbench.doctor.formats import AGAIN, require_whole_protobuf
from workbench.doctor.onnx_run import try_out
from workbench.graph.clean import clean
from workbench.graph.edit import is_constant, read, source
from workbench.graph.runtime import open_session
from workbench.quantize.embeddings import lookups
from workbench.quantize.recipes import candidates

INTEGER_PRODUCTS = {"MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QLinearMatMul", "MatMulNBits"}
FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def check(path: Path) -> list[Finding]:
    require_whole_protobuf(path)
    try:
        model = ir.load(path, format="protobuf")
    except (DecodeError, ir.serde.SerdeError) as error:
        message = f"It begins like an ONNX model, but its bytes do not parse as one: {error}"
        raise Fault("not-a-model", message, AGAIN, str(path)) from error
    if not model.opset_imports:
        raise Fault("truncated-file", "The file ends before the model's list of opsets.", AGAIN, str(path))
    _require_external_data(model, path)
    _require_loading(model, path)
    findings = _non_finite(model) or try_out(model, path)
    return [*findings, *_quantized(model), *_hidden_weights(model), *_stored_twice(model), *_left_in_float(model)]


def _require_external_data(model: ir.Model, path: Path) -> None:
    ends: dict[str, int] = defaultdict(int)
    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            ends[str(tensor.location)] = max(ends[str(tensor.location)], (tensor.offset or 0) + tensor.nbytes)
    for name, end in ends.items():
        file = path.parent / name
        if not file.is_file():
            problem = f"which is not there; it should hold {end:,} bytes"
        elif file.stat().st_size < end:
            problem = f"which has {file.stat().st_size:,} of its {end:,} bytes"
        else:
            continue
        fix = f"Put the whole of {name} beside {path.name}, under that very name."
        raise Fault("missing-external-data", f"The weights are in {name}, {problem}.", fix, str(file))


def _require_loading(model: ir.Model, path: Path) -> None:
    """The runtime itself is the judge: onnx.checker passes files that it refuses."""
    import onnxruntime

    try:
        open_session(path, threads=1)
    except Exception as error:
        text, runtime = str(error), f"ONNX Runtime {onnxruntime.__version__}"
        newer = "Export again for the older version, or upgrade onnxruntime."
        if most := re.search(r"max supported IR version: (\d+)", text):
            message = f"The file has IR version {model.ir_version}, and {runtime} reads up to {most[1]}."
            raise Fault("version-unsupported", message, newer, str(path)) from error
        if most := re.search(r"support for domain (\S*) is till opset (\d+)", text):
            used = model.opset_imports.get("" if most[1] == "ai.onnx" else most[1])
            message = f"The file has opset {used}, and {runtime} runs up to {most[2]}."
            raise Fault("version-unsupported", message, newer, str(path)) from error
        reason = re.sub(r".*(failed:|: \w+ : )", "", text, flags=re.DOTALL).strip()[:500]
        if re.search(r"(?i)external.data", text):
            fix = "Copy the weights file itself into the model's folder, in place of a link."
            raise Fault(
                "missing-external-data", f"{runtime} refuses the weights file: {reason}", fix, str(path)
            ) from error
        named = [
            node for node in model.graph if node.name and re.search(rf"""[('"]{re.escape(node.name)}[)'"]""", text)
        ]
        raise Fault(
            "invalid-graph",
            f"{runtime} {_despite_checker(path)}: {reason}",
            "Give the node's inputs one type with a Cast, or clear shapes stored before the graph was edited. "
            "An operator with no kernel needs another opset, type or export.",
            _place(named[0]) if named else str(path),
        ) from error


def _place(node: ir.Node) -> str:
    return f"{node.op_type} node {node.name}" if node.name else f"the {node.op_type} that gives {node.outputs[0].name}"


def _despite_checker(path: Path) -> str:
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError:
        return "does not load the graph"
    return "does not load the graph, although onnx.checker passes it"


def _non_finite(model: ir.Model) -> list[Finding]:
    """Infinity is a fair value for a mask, but not among a layer's weights."""
    for node in model.graph:
        for value in node.inputs:
            if is_constant(value) and value.const_value.dtype in FLOATS:
                values = read(value)
                if np.isnan(values).any() or (values.ndim == 2 and np.isinf(values).any() and node.op_type != "Add"):
                    return [
                        Finding.error(
                            "non-finite",
                            f"The {values.dtype} tensor {value.name} holds NaN or infinity.",
                            "Float16 ends at 65504: keep this layer in float32, and check the checkpoint.",
                            _place(node),
                        )
                    ]
    return []


def _hidden_weights(model: ir.Model) -> list[Finding]:
    def hidden(value: ir.Value) -> bool:
        transpose = source(value, "Transpose")
        return transpose is not None and (is_constant(transpose.inputs[0], 2) or hidden(transpose.inputs[0]))

    products = [node for node in model.graph if node.op_type in ("MatMul", "Gemm")]
    behind = [node for node in products if hidden(node.inputs[1])]
    plain = sum(is_constant(node.inputs[1], 2) for node in products)
    if not behind:
        return []
    return [
        Finding.warning(
            "hidden-weights",
            f"Transposes hide {len(behind)} of the weights, so a quantizing or sparse pass finds {plain} "
            f"of the {plain + len(behind)}.",
            "Give the file to the workbench as the model, which folds them, or run onnxscript.optimizer.optimize.",
            _place(behind[0]),
        )
    ]


def _quantized(model: ir.Model) -> list[Finding]:
    count = sum(node.op_type in INTEGER_PRODUCTS or node.op_type == "DequantizeLinear" for node in model.graph)
    message = f"{count} of its nodes work on integers, so it is not expected to match its original exactly."
    return [Finding.info("already-quantized", message)] * bool(count)


def _stored_twice(model: ir.Model) -> list[Finding]:
    """Copies of a shared or tied weight, where they take over a tenth of the file. A copy may be transposed."""
    copies = defaultdict(list)
    for value in model.graph.initializers.values():
        if is_constant(value, 2) and (array := read(value)).size and array.min() < array.max():
            copies[min(zlib.crc32(x.tobytes()) for x in (array, array.T)), array.nbytes].append(value)
    spare = [value for values in copies.values() for value in values[1:]]
    size, total = (sum(x.const_value.nbytes for x in values) for values in (spare, model.graph.initializers.values()))
    if size <= total / 10:
        return []
    return [
        Finding.warning(
            "not-smaller",
            f"{len(spare)} weights are copies of others, as of a shared layer or a tied head: "
            f"{size:,} of the {total:,} bytes of weights.",
            "Export with do_constant_folding=False, or export the checkpoint here, which stores each once.",
            spare[0].name,
        )
    ]


def _left_in_float(model: ir.Model) -> list[Finding]:
    """In a file that was quantized, the float weights that take over a fifth of it."""
    if not any(node.op_type in INTEGER_PRODUCTS for node in model.graph):
        return []
    clean(model)
    total = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    groups = {"linear layers": candidates(model.graph), "embedding tables": lookups(model.graph)}
    findings = []
    for kind, nodes in groups.items():
        weights = {value for node in nodes for value in node.inputs if is_constant(value, 2)}
        if (size := sum(value.const_value.nbytes for value in weights)) > total / 5:
            findings.append(
                Finding.warning(
                    "not-smaller",
                    f"The model is quantized, but {len(weights)} {kind} are still float32: "
                    f"{size:,} of its {total:,} bytes of weights.",
                    "Have the quantizer take Gather, Gemm and MatMul alike, or quantize the checkpoint here.",
                    _place(nodes[0]),
                )
            )
    return findings
