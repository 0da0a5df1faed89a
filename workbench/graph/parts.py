"""Cuts a model's parts out of its whole graph. They all read one file of weights, so a shared table is stored once."""

from pathlib import Path

import onnx_ir as ir

from workbench.core import Fault
from workbench.graph import files
from workbench.tasks.head import Cut, Head


def cuts_of(head: Head, folder: Path) -> list[Cut]:
    """Return the parts of the whole graph in a folder."""
    names = ir.convenience.create_value_mapping(ir.load(folder / files.MODEL).graph)
    cuts = head.cuts(list(names))
    if not all(name in names for cut in cuts for name in cut.gives):
        message = "This file is not the whole graph of a model that was exported here, so its parts cannot be found."
        raise Fault("input-mismatch", message, "Run the original here, and trace that run.")
    return cuts


def write(folder: Path, cuts: list[Cut]) -> list[str]:
    """Write each part beside the whole graph, whose weights are in a file of their own. Return the parts' files."""
    for cut in cuts:
        ir.save(_cut_out(ir.load(folder / files.MODEL), cut), folder / cut.file)
    return [cut.file for cut in cuts]


def _cut_out(model: ir.Model, cut: Cut) -> ir.Model:
    named = ir.convenience.create_value_mapping(model.graph)
    starts = [named[name] for name in cut.takes if name in named]
    graph = ir.convenience.extract(model.graph, starts, [named[name] for name in cut.gives])
    for value in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(value)
    for value in graph.inputs:
        value.name = cut.takes[value.name]
    for value in graph.outputs:
        value.name = cut.gives[value.name]
    graph.name = cut.file.removesuffix(".onnx")
    return ir.Model(graph, ir_version=model.ir_version)


def keep_outputs(folder: Path, names: tuple[str, ...]) -> None:
    """Take from the whole graph the outputs that only marked where to cut."""
    model = ir.load(folder / files.MODEL)
    for value in [value for value in model.graph.outputs if value.name not in names]:
        model.graph.outputs.remove(value)
    for name in (files.MODEL, files.OUTLINE):
        ir.save(model, folder / name)
