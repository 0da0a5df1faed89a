"""What the benchmarks share: the rivals, and a watch on memory."""

import subprocess
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from workbench.pipeline.settings import DEFAULT_MODEL
from workbench.tasks import TASKS


def optimum_seconds(optimum_cli, folder):
    """Export and quantize with Optimum, from its own environment. Leaves folder/int8/model_quantized.onnx."""
    start = time.perf_counter()
    for arguments in (
        ["export", "onnx", "--model", DEFAULT_MODEL, "--task", "text-classification", folder / "fp32"],
        ["onnxruntime", "quantize", "--onnx_model", folder / "fp32", "--avx512", "--output", folder / "int8"],
    ):
        subprocess.run([optimum_cli, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def stock_export(folder: Path):
    """torch.onnx.export, and then ONNX Runtime's quantize_dynamic with its defaults."""
    import torch
    from onnxruntime.quantization import QuantType, quantize_dynamic

    from workbench.models.hub import download
    from workbench.models.loading import load

    module = load(download(DEFAULT_MODEL, check=str), TASKS["text-classification"])
    module.names = ["input_ids", "attention_mask"]
    example = (torch.full((2, 6), 2000), torch.tensor([[1] * 6, [1] * 4 + [0] * 2]))
    axes = {name: {0: "batch", 1: "length"} for name in module.names}
    options = {"input_names": module.names, "dynamic_axes": axes, "opset_version": 18, "dynamo": False}
    torch.onnx.export(module, example, folder / "fp32.onnx", **options)
    quantize_dynamic(folder / "fp32.onnx", folder / "int8.onnx", weight_type=QuantType.QInt8)
    return folder / "fp32.onnx", folder / "int8.onnx"


@contextmanager
def peak_memory(pid):
    """Gives a list that holds the peak summed PSS, in GB, of a process and all below it. Linux only."""
    peak, done = [0.0], threading.Event()

    def watch():
        root = psutil.Process(pid)
        while not done.wait(0.5):
            try:
                total = sum(process.memory_full_info().pss for process in [root, *root.children(recursive=True)])
            except psutil.Error:
                continue
            peak[0] = max(peak[0], total / 1e9)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()
