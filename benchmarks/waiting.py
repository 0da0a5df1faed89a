"""How long a user waits for each kind of run, beside Optimum. The model must already be downloaded."""

import argparse
import os
import tempfile
import time
from pathlib import Path

from common import optimum_seconds, peak_memory

import workbench as wb

RUNS = {
    "The first INT8 run": wb.Recipe(quantize="int8-dynamic"),
    "Then INT4": wb.Recipe(quantize="int4-weights"),
    "Then static INT8": wb.Recipe(quantize="int8-static"),
    "The first structured run, at 50%": wb.Recipe(prune="structured", sparsity=0.5, quantize="int8-dynamic"),
    "Then 60%": wb.Recipe(prune="structured", sparsity=0.6, quantize="int8-dynamic"),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("optimum_cli", help="the optimum-cli of another environment")
parser.add_argument("--choosing", type=float, default=0, help="seconds between showing the panels and the first run")
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as folder:
    optimum = optimum_seconds(arguments.optimum_cli, Path(folder))
    print(f"| optimum-cli, export and quantize | {optimum:.1f} s | 1.00 | | |")
    bench = wb.Workbench(workspace=Path(folder) / "workspace")
    if arguments.choosing:
        bench.warm_up()  # as the panels do when they are shown
        time.sleep(arguments.choosing)
    for name, recipe in RUNS.items():
        sized = []
        start = time.perf_counter()
        with peak_memory(os.getpid()) as peak:
            run = bench.run(recipe, on_result=lambda run, sized=sized: run.size and sized.append(time.perf_counter()))
            seconds = time.perf_counter() - start
        assert run.ok
        shares = f"{seconds / optimum:.2f} | {(sized[0] - start) / optimum:.2f}"
        print(f"| {name} | {seconds:.1f} s | {shares} | {peak[0]:.2f} GB |", flush=True)
