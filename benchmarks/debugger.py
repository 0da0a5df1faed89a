"""Traces and mends the default model after ONNX Runtime's quantize_static with its default settings.

python benchmarks/debugger.py OPTIMUM_CLI TRAIN.tsv TEST.tsv

Both tables have a text and a label of 0 or 1 in each row. The file is calibrated on the first, once
on single sentences and once on padded ones. It is mended on one half of the second, and then scored on both halves
with nothing but ONNX Runtime.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from common import optimum_seconds, peak_memory
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from tokenizers import Tokenizer

from workbench.pipeline.settings import DEFAULT_MODEL

CALIBRATION_ROWS = 64
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def rows_of(path):
    cells = (line.split("\t") for line in Path(path).read_text(encoding="utf-8").splitlines())
    return [(max(pair, key=len), int(min(pair, key=len))) for pair in cells if "label" not in pair]


def batches(tokenizer, rows):
    for encoded in (tokenizer.encode(text) for text, _ in rows):
        yield {"input_ids": np.array([encoded.ids]), "attention_mask": np.array([encoded.attention_mask])}


class Reader(CalibrationDataReader):
    def __init__(self, all_batches):
        self.batches = iter(list(all_batches))

    def get_next(self):
        return next(self.batches, None)


def accuracy(path, tokenizer, rows):
    session = onnxruntime.InferenceSession(path)
    answers = [session.run(["logits"], batch)[0].argmax() for batch in batches(tokenizer, rows)]
    return 100 * np.mean([answer == label for answer, (_, label) in zip(answers, rows, strict=True)])


def timed_trace(file, *options):
    """Return the seconds and the peak gigabytes of the command, in a new workspace."""
    with tempfile.TemporaryDirectory() as workspace:
        command = [Path(sys.executable).with_name("workbench"), "trace", file, "--original", DEFAULT_MODEL]
        start = time.perf_counter()
        process = subprocess.Popen([*command, "--workspace", workspace, *options], **QUIET)
        with peak_memory(process.pid) as peak:
            process.wait()
        return f"{time.perf_counter() - start:.0f} s, {peak[0]:.2f} GB"


def main(optimum_cli, train, test):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        print(f"Optimum: {optimum_seconds(optimum_cli, folder):.0f} s", flush=True)
        plain = folder / "fp32/model.onnx"
        tokenizer = Tokenizer.from_file(str(folder / "fp32/tokenizer.json"))
        padding = Tokenizer.from_str(tokenizer.to_str())
        padding.enable_padding(length=64)
        padding.enable_truncation(64)
        halves = rows_of(test)[0::2], rows_of(test)[1::2]
        (folder / "half.tsv").write_text("text\tlabel\n" + "".join(f"{x}\t{y}\n" for x, y in halves[0]))

        def report(name, path):
            scores = ", ".join(f"{accuracy(path, tokenizer, half):.1f}" for half in halves)
            print(f"{name}: {scores} on the two halves; {path.stat().st_size / 1e6:.1f} MB", flush=True)

        report("float", plain)
        for name, encoder in (("single", tokenizer), ("padded", padding)):
            file = folder / f"{name}.onnx"
            quantize_static(plain, file, Reader(batches(encoder, rows_of(train)[:CALIBRATION_ROWS])))
            report(name, file)
            if name == "single":
                print("  trace on the sample:", timed_trace(file), flush=True)
                print("  trace on the whole table:", timed_trace(file, "--data", test), flush=True)
            mended = folder / f"{name}-mended"
            print("  trace and mend:", timed_trace(file, "--data", folder / "half.tsv", "--out", mended), flush=True)
            report("  mended", mended / "model.onnx")


if __name__ == "__main__":
    main(*sys.argv[1:])
