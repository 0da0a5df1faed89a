"""Compiles a model: one Relax function for each length, in one library."""

import json
import shutil
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from tvm import relax

from workbench.core import Recipe, report
from workbench.inputs import MASK, FixedShape, Inputs, shape_of
from workbench.models.loading import TaskModule, load
from workbench.quantize import modules
from workbench.quantize.embeddings import MIN_ROWS
from workbench.quantize.recipes import within
from workbench.targets.base import ExportRequest, Written
from workbench.targets.fx_graph import operator, write_outline
from workbench.targets.tvm import layouts, tvm_model
from workbench.targets.tvm.kernels.cpu import Cpu
from workbench.targets.tvm.lowering import SUPPORTED, Lowering
from workbench.targets.tvm.program import Program
from workbench.targets.tvm.schedule import compile_for
from workbench.targets.tvm.weights import Packer, Weights

OUTLINE = "graph.onnx"
LISTING = "relax.txt"
LOADER = "tvm_model.py"


def build(out: Path, request: ExportRequest, recipe: Recipe, calibration: Path | None) -> Written:
    """Compile the model for this machine, quantized as the recipe says."""
    module = load(request.weights, request.task)
    cpu = Cpu.named()
    smooth = recipe.quantize != "none" and recipe.smooth
    ranges = modules.ranges(module, request.task.inputs.load(calibration)) if smooth and calibration else {}

    def packer(name: str, weight: np.ndarray, bias: np.ndarray) -> layouts.Packed:
        return layouts.pack(cpu, name, weight, bias, recipe, ranges.get(name))

    return compile_programs(out, *trace(module, request.inputs(), request.lengths), recipe, cpu, packer)


def trace(module: TaskModule, inputs: Inputs, lengths: tuple[int, ...]) -> tuple[dict[int, Program], dict[str, Any]]:
    """Return the program at each length, and the layout that tells the loader how to fit other shapes to them."""
    axes = inputs.axes
    first = next(iter(inputs.axes.values()))
    any_batch = "batch" in first.values()
    examples = [inputs.pinned(FixedShape(1 if any_batch else None, n)).example() for n in lengths or [None]]
    programs = {}
    for example in examples:
        report(f"tracing at length {shape_of(example)[1]}")
        programs[shape_of(example)[1]] = Program(module, example, SUPPORTED)
    pads = "length" in first.values() and MASK in axes
    # The output's axes that follow the length are those that differ between two lengths.
    probes = [inputs.pinned(FixedShape(None, length)).example() for length in (2, 3) if pads]
    shapes = [module.run(probe).shape for probe in probes]
    described = {
        name: {
            "dtype": array.dtype.name,
            "batched": 0 in axes[name],
            "length_axes": [axis for axis, kind in axes[name].items() if kind == "length"],
            "padding": inputs.padding(name),
        }
        for name, array in examples[0].items()
    }
    layout = {"inputs": described, "rows": shape_of(examples[0])[0], "any_batch": any_batch, "pads": pads}
    return programs, layout | {"length_axes": [i for i, (a, b) in enumerate(zip(*shapes, strict=True)) if a != b]}


def compile_programs(
    out: Path, programs: dict[int, Program], layout: dict[str, Any], recipe: Recipe, cpu: Cpu, packer: Packer
) -> Written:
    def quantizes_table(layer: str, table: np.ndarray) -> bool:
        return recipe.embeddings == "int8" and len(table) >= MIN_ROWS and not within(layer, recipe.keep_float)

    builder = relax.BlockBuilder()
    lowerings = {}
    report("packing the weights")
    with zipfile.ZipFile(out / tvm_model.WEIGHTS, "w") as archive:
        weights = Weights(archive, packer, quantizes_table)
        for length, program in programs.items():
            lowerings[length] = Lowering(builder, program, weights, cpu)
            lowerings[length].function(f"length_{length}")
    report("generating code")
    module = builder.get()
    compile_for(cpu, module).export_library(str(out / tvm_model.LIBRARY))

    names = {length: list(lowering.parameters) for length, lowering in lowerings.items()}
    about = {"format": tvm_model.FORMAT, "cpu": cpu.name, "features": cpu.features, "weights": names}
    (out / tvm_model.LAYOUT).write_text(json.dumps(about | layout))
    shutil.copyfile(tvm_model.__file__, out / LOADER)
    length, shown = next(iter(lowerings.items()))
    (out / LISTING).write_text(module[f"length_{length}"].script(), encoding="utf-8")
    write_outline(shown.program.steps, shown.program.inputs, shown.program.output, shown.layouts, out / OUTLINE)
    files = (tvm_model.LIBRARY, tvm_model.WEIGHTS, tvm_model.LAYOUT, LOADER)
    operators = Counter(map(operator, shown.program.steps))
    return Written(files=files, layers=weights.bytes_by_layer, operators=operators, weights=tuple(weights.reports))
