"""Size, speed and accuracy of the default model: PyTorch, the stock exports, Optimum's and ours, side by side."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from common import optimum_seconds, stock_export

import workbench as wb
from workbench.data import ReadOptions
from workbench.data.reading import read
from workbench.engine.machine import cpu_count
from workbench.graph.runtime import open_session, runner
from workbench.measure.timing import race, speedup
from workbench.models import hub, loading
from workbench.pipeline.settings import DEFAULT_MODEL
from workbench.tasks import TASKS

TASK = TASKS["text-classification"]
RECIPES = [
    wb.Recipe(quantize="int8-dynamic"),
    wb.Recipe(quantize="int8-static"),
    wb.Recipe(quantize="int4-weights"),
    wb.Recipe(quantize="int8-dynamic", prune="structured"),
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="labelled sentences, such as SST-2's dev set")
parser.add_argument("--optimum-cli", help="the optimum-cli of another environment")
parser.add_argument("--also", type=Path, nargs="*", default=[], help="more ONNX files, such as a search's result")
parser.add_argument("--workspace", help="reuse the runs in this workspace")
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as temporary:
    folder = Path(temporary)
    files = dict(zip(("ONNX FP32", "stock INT8"), stock_export(folder), strict=True))
    if arguments.optimum_cli:
        optimum_seconds(arguments.optimum_cli, folder)
        files["Optimum INT8"] = folder / "int8" / "model_quantized.onnx"
    bench = wb.Workbench(workspace=arguments.workspace or folder / "workspace")
    files |= {recipe.label: bench.run(recipe).folder / "model.onnx" for recipe in RECIPES}
    files |= {str(path): path for path in arguments.also}

    source = hub.download(DEFAULT_MODEL, check=str)
    original = loading.load(source, TASK, attention=None)
    runners = {"PyTorch FP32": original.run} | {name: runner(open_session(files[name], cpu_count())) for name in files}
    sizes = {"PyTorch FP32": sum(weight.nbytes for weight in original.parameters())}
    sizes |= {name: path.stat().st_size for name, path in files.items()}

examples, _ = read(arguments.data, ReadOptions(task=TASK, names=["negative", "positive"]))
tokens, _ = TASK.encode(source, examples)
accuracies = {
    name: 100 * np.mean([run(tokens.batch([row])).argmax() == label for row, label in enumerate(examples.labels)])
    for name, run in runners.items()
}
races = [
    dict(zip(runners, race([partial(run, tokens.shaped([length])) for run in runners.values()], 30, 0.05), strict=True))
    for length in (32, 128)
]
print("| Model | Size | Accuracy | 32 tokens | Against stock | 128 tokens | Against stock |\n" + "|---" * 7 + "|")
for name in runners:
    timing = " | ".join(f"{np.median(t[name]):.1f} ms | {speedup(t[name], t['stock INT8']):.2f}" for t in races)
    print(f"| {name} | {sizes[name] / 1e6:.1f} MB | {accuracies[name]:.2f} | {timing} |")
