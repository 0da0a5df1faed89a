"""How often a trace's first suspect is the place where a fault was planted, in files with all their names removed.

python benchmarks/planted_faults.py ORIGINAL FILE [FILE ...]

Each file is a healthy ONNX form of the original. It is traced as it is, and then once with each kind of fault.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import workbench as wb

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import planted

ROWS = 32


def main(original, *files):
    rng = np.random.default_rng(int(os.environ.get("SEED", 0)))
    found = []
    with tempfile.TemporaryDirectory() as folder:
        bench = wb.Workbench(original, workspace=Path(folder, "runs"), max_rows=ROWS)
        for file in files:
            for fault in (None, *planted.FAULTS):
                model = planted.anonymous(onnx.load(file))
                place = fault(model, rng) if fault else []
                if place is None:
                    continue
                onnx.save(model, Path(folder, "model.onnx"))
                del model
                suspects = bench.trace_file(Path(folder, "model.onnx")).suspects
                is_right = bool(suspects and set(place) & set(suspects[0].nodes)) if fault else not suspects
                found += [is_right] if fault else []
                first = f"{suspects[0].name}: {suspects[0].why}" if suspects else ""
                name = fault.__name__ if fault else "healthy"
                print(file, name, "right" if is_right else "WRONG", len(suspects), first, sep=" | ", flush=True)
    print(f"The first suspect is the planted place in {sum(found)} of {len(found)} cases.")


if __name__ == "__main__":
    main(*sys.argv[1:])
