"""ONNX Runtime sessions, set up for fair timing, and the runtime's own profile of them."""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from workbench.graph import SPAN_PARTS, files
from workbench.graph.edit import layer_of
from workbench.tasks import Batch, Runner
from workbench.workspace.generate import PAST, first_feed

PROFILED_CALLS = 15


def open_session(
    model: Path | ir.Model, threads: int, weights: Path | None = None, profile: Path | None = None
) -> ort.InferenceSession:
    """Return a CPU session. `weights` is the folder with the external data of a model that is given in memory."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    # An idle session's spinning threads would slow whatever is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if weights:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(weights))
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    content = model if isinstance(model, Path) else ir.to_proto(model).SerializeToString()
    return ort.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def runner(session: ort.InferenceSession) -> Runner:
    """Return a function that feeds a batch to the session by name, and gives the first output."""
    names, first = [value.name for value in session.get_inputs()], session.get_outputs()[0].name
    if first == SPAN_PARTS[0]:
        return lambda batch: np.stack(session.run(SPAN_PARTS, {name: batch[name] for name in names}), -1)
    if any(name.startswith(PAST) for name in names):
        return lambda batch: session.run([first], first_feed(session, batch))[0]
    return lambda batch: session.run([first], {name: batch[name] for name in names})[0]


def intermediates(path: Path, batch: Batch) -> Iterator[tuple[ir.Node, np.ndarray]]:
    """Return each node of a saved graph with what it computes on this batch, in order."""
    model = ir.load(path, format="protobuf")
    values = [value for node in model.graph for value in node.outputs if value.name]
    model.graph.outputs.extend([value for value in values if not value.is_graph_output()])
    session = open_session(model, 1, path.parent)
    results = session.run([value.name for value in values], first_feed(session, batch))
    return ((value.producer(), x) for value, x in zip(values, results, strict=True) if isinstance(x, np.ndarray))


def time_nodes(folder: Path, batch: Batch, threads: int, scratch: Path) -> dict[str, Any]:
    """Return the median milliseconds of one call, summed by node, by layer and by operator."""
    session = open_session(folder / files.MODEL, threads, profile=scratch / "profile")
    for _ in range(PROFILED_CALLS):
        runner(session)(batch)
    trace = Path(session.end_profiling())
    times = defaultdict(list)
    for event in json.loads(trace.read_bytes()):
        if event["cat"] == "Node":
            times[event["name"], event["args"]["op_name"]].append(event["dur"] / 1000)
    trace.unlink()

    # A node that the runtime fuses or rewrites keeps the name of one of its parts, with additions.
    names = {node.name: layer_of(node) for node in ir.load(folder / files.OUTLINE).graph if node.name}
    longest_first = sorted(names, key=len, reverse=True)
    sums: dict[str, Any] = {"nodes": Counter(), "layers": Counter(), "operators": Counter()}
    for (name, operator), samples in times.items():
        node = next((known for known in longest_first if known in name), "")
        for total, key in zip(sums.values(), (node, names.get(node, ""), operator), strict=True):
            total[key] += statistics.median(samples)
    return sums
