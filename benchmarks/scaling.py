"""Time and peak memory of one INT8 run on a file, and on ten times its rows."""

import argparse
import os
import tempfile
import time
from pathlib import Path

from common import peak_memory

import workbench as wb

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="a TSV with a header")
header, *rows = parser.parse_args().data.read_text(encoding="utf-8").splitlines()
print("| Rows | Time | Peak |\n|---|---|---|")
for times in (1, 10):
    with tempfile.TemporaryDirectory() as folder, peak_memory(os.getpid()) as peak:
        file = Path(folder) / "data.tsv"
        file.write_text("\n".join([header, *rows * times]), encoding="utf-8")
        start = time.perf_counter()
        run = wb.Workbench(data=file, workspace=folder).run(wb.Recipe(quantize="int8-dynamic"))
        print(f"| {run.quality.rows:,} | {time.perf_counter() - start:.0f} s | {peak[0]:.2f} GB |", flush=True)
