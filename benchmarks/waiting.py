"""How long a user waits for each kind of run, beside Optimum. The model must already be downloaded."""

import argparse
import tempfile
import time
from pathlib import Path

from common import optimum_seconds

import workbench as wb

RUNS = {
    "first INT8 run": wb.Recipe(quantize="int8-dynamic"),
    "then INT4": wb.Recipe(quantize="int4-weights"),
    "then FP16": wb.Recipe(quantize="fp16"),
    "INT8 again": wb.Recipe(quantize="int8-dynamic"),
    "structured 50% + INT8": wb.Recipe(prune="structured", quantize="int8-dynamic"),
    "then 60%": wb.Recipe(prune="structured", sparsity=0.6, quantize="int8-dynamic"),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("optimum_cli", help="the optimum-cli of another environment")
with tempfile.TemporaryDirectory() as folder:
    optimum = optimum_seconds(parser.parse_args().optimum_cli, Path(folder))
    print(f"| optimum-cli, export and quantize | {optimum:.1f} s | 1.00 |")
    bench = wb.Workbench(workspace=Path(folder) / "workspace")
    for name, recipe in RUNS.items():
        start = time.perf_counter()
        assert bench.run(recipe).ok
        seconds = time.perf_counter() - start
        print(f"| {name} | {seconds:.1f} s | {seconds / optimum:.2f} |", flush=True)
