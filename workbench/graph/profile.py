"""Where a saved graph spends its time, from the runtime's own profile."""

import json
import statistics
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import onnx_ir as ir

from workbench.graph import files
from workbench.graph.edit import layer_of
from workbench.graph.runtime import open_session, runner
from workbench.tasks.tokens import Batch

CALLS = 15


def time_nodes(folder: Path, batch: Batch, threads: int, scratch: Path) -> dict[str, Any]:
    """Median milliseconds for one call, summed by node, by layer and by operator."""
    session = open_session(folder / files.MODEL, threads, profile=scratch / "profile")
    for _ in range(CALLS):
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
