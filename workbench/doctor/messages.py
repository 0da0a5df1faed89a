"""Recognises pasted error text. With no model to look at, the cause is only a likely one."""

import re

from workbench.run import Finding

MAX_TEXT = 100_000
LOOK = "Give the doctor the file or folder itself, to be sure."
# What the error says, its code, the usual cause, and the fix.
SIGNS = (
    (
        r"Could not export Python function call|Couldn't export Python operator",
        "python-op",
        "a custom autograd.Function, which a saved trace cannot hold",
        "Call the body of its forward() directly while exporting.",
    ),
    (
        r"We don't have an op for aten::(constant_pad_nd|full)",
        "unsupported-op",
        "padding with a bool value, which the tracer has no operator for",
        "Pad with 0 or 1, or cast the mask to an integer first.",
    ),
    (
        r"quantized::\w+|PackedParams|_packed_params",
        "already-quantized",
        "a module that PyTorch has already quantized, given to code that expects float weights",
        "Export the float model, and quantize the export.",
    ),
    (
        r"INTERNAL ASSERT FAILED|UnsupportedOperatorError|OpNotImplemented|Unsupported function types"
        r"|Exporting the operator .{1,200} is not supported",
        "unsupported-op",
        "an operator, or a type of argument, that the tracer or exporter does not handle",
        "Export one submodule at a time to find it; then cast its input or rewrite it.",
    ),
    (
        r"invalid load key, 'v'|Unsupported operand 118|header too large|HeaderTooLarge|git-lfs\.github\.com/spec",
        "lfs-pointer",
        "a Git LFS pointer, or other text, in place of the weights",
        f"In the clone, run: git lfs install && git lfs pull. {LOOK}",
    ),
    (r"invalid load key, '<'", "not-a-model", "a web page saved in place of the download", LOOK),
    (
        r"DecodeError|Error parsing message|Protobuf parsing failed|INVALID_PROTOBUF|failed finding central directory"
        r"|incomplete metadata|MetadataIncompleteBuffer|Ran out of input",
        "truncated-file",
        "a file that was cut short, or a Git LFS pointer or a web page under the model's name",
        LOOK,
    ),
    (
        r"external.data|should be stored in .{1,500}, but",
        "missing-external-data",
        "an ONNX file that was moved without its weights file, or whose weights file is a link",
        LOOK,
    ),
    (
        r"size mismatch for|ignore_mismatched_sizes|newly initialized",
        "config-mismatch",
        "a config that belongs to other weights, or a head that the checkpoint lacks",
        LOOK,
    ),
    (
        r"Unsupported model IR version|is till opset",
        "version-unsupported",
        "a file written for a newer ONNX than this runtime reads",
        "Export for an older opset and IR version, or upgrade onnxruntime.",
    ),
    (
        r"Unexpected input data type|Invalid (Feed )?input name|Required inputs .{1,500} are missing"
        r"|indices element out of data bounds",
        "input-mismatch",
        "inputs of the wrong name, type or range",
        "Pass the tokenizer's int64 arrays by name, only those that the graph lists, cut to the model's longest input.",
    ),
    (
        r"cannot be reshaped to the requested shape|Got invalid dimensions for input|Attempting to broadcast an axis"
        r"|is invalid for input of size|Guard failed: ",
        "shape-frozen",
        "an export that kept the example's batch size or length as a constant",
        "Export with dynamic axes, and heed each TracerWarning: it names a line that froze a size.",
    ),
    (
        r"bound to different types|INVALID_GRAPH|ShapeInferenceError|Could not find an implementation for",
        "invalid-graph",
        "a graph with mixed types, stale shapes, or an operator that has no kernel",
        LOOK,
    ),
    (
        r"Tensor-likes are not close|Not equal to tolerance|does not match the corresponding output",
        "output-mismatch",
        "a branch on a tensor's values that was traced one way, or a model left in training mode",
        "Call model.eval(), and give the doctor the export with the original to find the first layer that departs.",
    ),
    (
        r"overflow encountered in cast|Input contains NaN|contains either `inf`, `nan`",
        "non-finite",
        "a value past 65504 in float16",
        LOOK,
    ),
    (
        r"can't allocate memory|bad_alloc|Failed to allocate memory|MemoryError",
        "out-of-memory",
        "a model or a batch too large for the machine",
        "Use a smaller batch or model, and close other notebooks.",
    ),
)


def recognise(text: str) -> Finding | None:
    for pattern, code, cause, fix in SIGNS:
        if found := re.search(pattern, text[-MAX_TEXT:], re.IGNORECASE):
            message = f"Likely cause only, going by the words {found[0][:80]!r}: {cause}."
            return Finding(code=code, severity="warning", message=message, fix=fix)
    return None
