"""Peak memory of the server, the kernel and the workers through ten different runs in a real browser."""

import argparse
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

from common import peak_memory

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import lab

QUANTIZE = {
    "INT8 dynamic": "int8-dynamic",
    "INT8 static": "int8-static",
    "INT4 weights": "int4-weights",
    "FP16": "fp16",
}
RUNS = [
    *((quantize, None) for quantize in (*QUANTIZE, None)),
    (None, "Magnitude"),
    ("INT8 dynamic", "Magnitude"),
    (None, "Structured"),
    ("INT4 weights", "Structured"),
    ("INT8 dynamic", "Structured"),
]


def choose(page, name, kind):
    page.get_by_label(name, exact=True).set_checked(bool(kind))
    if kind:
        page.locator(".widget-hbox", has=page.locator(f".wb-toggle:has-text('{name}')")).last.locator(
            "select"
        ).select_option(label=kind)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", help="keep the notebook and its runs here")
kept = parser.parse_args().folder
with (
    nullcontext(kept) if kept else tempfile.TemporaryDirectory() as folder,
    lab.server(Path(folder)) as (url, token, server),
    lab.panels(url, token) as page,
):
    for quantize, prune in RUNS:
        choose(page, "Quantize", quantize)
        choose(page, "Prune", prune)
        label = " + ".join(filter(None, [prune and f"{prune.lower()} 50%", QUANTIZE.get(quantize)])) or "fp32"
        with peak_memory(server.pid) as peak:
            lab.run(page, label)
        print(f"| {label} | {peak[0]:.2f} GB |", flush=True)
