"""Applies a recipe's quantization to a float graph."""

import onnx_ir as ir

from workbench.core import Finding, Recipe
from workbench.core.recipe import AUTO_EMBEDDINGS
from workbench.graph.edit import layer_of, tidy, weight_products
from workbench.quantize import embeddings, fp16, int4, int8, tied
from workbench.quantize.calibrate import Ranges

SCHEMES = {
    "int8-dynamic": int8.quantize,
    "int8-static": int8.quantize,
    "int4-weights": int4.quantize,
    "fp16": fp16.quantize,
}
MIN_OUTPUTS = 16
"""A layer with fewer outputs is a classifier's last: it weighs nothing, and its error goes straight to the answer."""


def within(layer: str, paths: tuple[str, ...]) -> bool:
    return any(layer == path or layer.startswith(f"{path}.") for path in paths)


def candidates(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in weight_products(graph) if node.inputs[1].const_value.shape[1] >= MIN_OUTPUTS]


def quantize(model: ir.Model, recipe: Recipe, ranges: dict[str, Ranges]) -> list[Finding]:
    def chosen(nodes: list[ir.Node]) -> list[ir.Node]:
        return [node for node in nodes if not within(layer_of(node), recipe.keep_float)]

    products, tables = chosen(candidates(model.graph)), chosen(embeddings.lookups(model.graph))
    # A table that is to stay wider than its head keeps a copy of its own.
    wider = ("fp32",) if recipe.quantize == "fp16" else ("fp32", "fp16")
    shared = {
        table: head
        for table, head in tied.ties(model.graph).items()
        if recipe.quantize == "none" or head not in products or (table in tables and recipe.embeddings not in wider)
    }
    apply(products, [], recipe, ranges)
    served = tied.read_from_head(shared)
    apply([], [table for table in tables if table not in served], recipe, ranges)
    tidy(model)
    if not served or recipe.embeddings == AUTO_EMBEDDINGS[recipe.quantize]:
        return []
    message = f"The word table is tied to the head and stored once, at the head's width, so not as {recipe.embeddings}."
    return [Finding.info("unused-option", message, "Choose its width with quantize.")]


def apply(products: list[ir.Node], tables: list[ir.Node], recipe: Recipe, ranges: dict[str, Ranges]) -> None:
    if recipe.quantize != "none":
        SCHEMES[recipe.quantize](products, recipe, ranges)
    if recipe.embeddings != "fp32":
        embeddings.quantize(tables, recipe.embeddings)
