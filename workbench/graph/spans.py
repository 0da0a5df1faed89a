"""A question answerer's two sets of logits are one tensor in here, and two outputs in the file, as its users expect."""

import numpy as np
import onnx_ir as ir

SPANS, SPAN_PARTS = "span_logits", ("start_logits", "end_logits")


def part_spans(graph: ir.Graph) -> None:
    if (both := graph.outputs[0]).name != SPANS:
        return
    graph.outputs.pop()
    for index, name in enumerate(SPAN_PARTS):
        position = ir.node("Constant", [], {"value": ir.tensor(np.int64(index))})
        part = ir.node(
            "Gather", [both, position.outputs[0]], {"axis": 2}, outputs=[ir.val(name, both.dtype, both.shape[:2])]
        )
        graph.extend([position, part])
        graph.outputs.append(part.outputs[0])
