"""Writes ONNX files with little memory."""

import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from workbench.graph import SPAN_PARTS, SPANS
from workbench.graph.edit import layer_of

MODEL = "model.onnx"
WEIGHTS = "model.onnx.data"
OUTLINE = "graph.onnx"
SINGLE_FILE_LIMIT = 2 * 10**9
"""Protocol buffers hold less than 2 GiB."""
SMALL = 256


def save_apart(model: ir.Model, folder: Path) -> None:
    """Write the graph, and its weights to a separate file that can be memory-mapped."""
    ir.save(model, folder / MODEL, external_data=WEIGHTS, size_threshold_bytes=SMALL, max_workers=1)


def save(model: ir.Model, folder: Path) -> list[str]:
    """Write the model, as one file if it fits, and a weightless outline for Netron. Return the model's file names."""
    save_apart(model, folder)
    shutil.copyfile(folder / MODEL, folder / OUTLINE)
    if (folder / WEIGHTS).stat().st_size > SINGLE_FILE_LIMIT:
        return [MODEL, WEIGHTS]
    _join(folder)
    (folder / WEIGHTS).unlink()
    return [MODEL]


def _join(folder: Path) -> None:
    """Write graph and weights as one file. onnx.save would hold three copies of all weights, but serialised
    messages merge end to end, so the graph is written one tensor at a time and its length put in front afterwards."""
    proto = onnx.load(folder / OUTLINE, load_external_data=False)
    tensors = list(proto.graph.initializer)
    proto.graph.ClearField("initializer")
    with tempfile.TemporaryFile(dir=folder) as graph, (folder / MODEL).open("wb") as file:
        graph.write(proto.graph.SerializeToString())
        for tensor in tensors:
            part = onnx.GraphProto(initializer=[tensor])
            if onnx.external_data_helper.uses_external_data(tensor):
                onnx.external_data_helper.load_external_data_for_tensor(part.initializer[0], str(folder))
                part.initializer[0].ClearField("data_location")
                part.initializer[0].ClearField("external_data")
            graph.write(part.SerializeToString())
        proto.ClearField("graph")
        file.write(proto.SerializeToString() + _varint(onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | 2))
        file.write(_varint(graph.tell()))
        graph.seek(0)
        shutil.copyfileobj(graph, file)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def bytes_by_layer(graph: ir.Graph) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for value in graph.initializers.values():
        sizes[next(map(layer_of, value.consumers()), "")] += value.const_value.nbytes
    return dict(sizes)


def part_spans(graph: ir.Graph) -> None:
    """Give a question answerer its two outputs."""
    if (both := graph.outputs[0]).name != SPANS:
        return
    graph.outputs.pop()
    for index, name in enumerate(SPAN_PARTS):
        position = ir.node("Constant", [], {"value": ir.tensor(np.int64(index))})
        output = ir.val(name, both.dtype, both.shape[:2])
        graph.extend([position, ir.node("Gather", [both, position.outputs[0]], {"axis": 2}, outputs=[output])])
        graph.outputs.append(output)
