"""Recognises softmax(Q K^T * scale + mask) V in the many forms that exporters give it."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from workbench.graph.edit import is_constant, read, sole_user, source

HEADS_FIRST = (0, 2, 1, 3)
HEADS_FIRST_TRANSPOSED = (0, 2, 3, 1)
LAST_TWO_SWAPPED = (0, 1, 3, 2)
DROWNS_ANY_SCORE = -1e30
"""Adding a number below this to a score gives the same as putting it in the score's place."""


class Unfused(Exception):
    """Raised with the reason why attention blocks of some form cannot be fused."""


class Mask(NamedTuple):
    """A condition, with what it adds to a score where it holds, and where it does not."""

    condition: ir.Value
    if_true: float
    if_false: float


@dataclass
class Attention:
    """The parts of one attention block. The projections and the result are batch by tokens by width."""

    projections: list[ir.Value] = field(default_factory=list)
    result: ir.Value = None
    heads: int = 0
    scale: float = 1.0
    addends: list[ir.Value] = field(default_factory=list)
    """What is added to the scores."""
    masks: list[Mask] = field(default_factory=list)
    zeroes_blind_queries: bool = False
    """Whether a query from which every key is masked gives zeros, as in PyTorch's scaled_dot_product_attention."""


def value_product_of(softmax: ir.Node) -> ir.Node | None:
    """Return the product with the values, or None if this softmax is not part of an attention block."""
    if softmax.attributes.get_int("axis", -1) not in (-1, 3):
        return None
    probabilities = (_nan_guard(softmax) or softmax).outputs[0]
    step = sole_user(probabilities, "Cast", "Reshape", "MatMul")
    while step and step.op_type != "MatMul":
        step = sole_user(step.outputs[0], "Cast", "Reshape", "MatMul")
    return step


def match(softmax: ir.Node, value_product: ir.Node) -> Attention:
    """Return the block around a softmax, or raise Unfused with what stands in the way."""
    block = Attention(zeroes_blind_queries=_nan_guard(softmax) is not None)
    product, scalings = _match_scores(softmax.inputs[0], block)
    queries, query_scalings = _without_scalings(product.inputs[0])
    keys, key_scalings = _without_scalings(product.inputs[1])
    keys, key_axes = _without_swap(keys)
    splits = [
        _match_split(queries, HEADS_FIRST, "queries"),
        _match_split(keys, key_axes, "keys"),
        _match_split(value_product.inputs[1], HEADS_FIRST, "values"),
    ]
    if any(value.is_graph_output() for value in (keys, value_product.inputs[1])):
        raise Unfused("their keys and values go into a cache")
    block.projections = [split.inputs[0] for split in splits]
    sizes = [_heads_and_size(split) for split in splits]
    block.heads, head_size = sizes[0]
    if any(heads != block.heads for heads, _ in sizes):
        raise Unfused("their queries, keys and values differ in their numbers of heads")
    for scaling in (*scalings, *query_scalings, *key_scalings):
        factor = _number(scaling.inputs[1], queries, head_size)
        block.scale *= factor if scaling.op_type == "Mul" else 1 / factor
    _match_merge(value_product, block)
    return block


def _nan_guard(softmax: ir.Node) -> ir.Node | None:
    """Return the Where that turns the softmax's NaNs into zeros."""
    readers = {node.op_type: node for node in softmax.outputs[0].consumers()}
    if set(readers) != {"IsNaN", "Where"}:
        return None
    condition, filling, _ = readers["Where"].inputs
    return readers["Where"] if condition is readers["IsNaN"].outputs[0] and _scalar(filling) == 0 else None


def _match_scores(value: ir.Value, block: Attention) -> tuple[ir.Node, list[ir.Node]]:
    """Walk back from the softmax, noting the masks. Return the Q K^T product and the nodes that scale its result."""
    step = source(value, "Add", "Where")
    while step:
        if step.op_type == "Add":
            value = step.inputs[0]
            block.addends.append(step.inputs[1])
        else:
            value = _match_mask(step, block)
        step = source(value, "Add", "Where")
    value, scalings = _without_scalings(value)
    product = source(value, "MatMul")
    if product is None:
        raise Unfused(f"their scores come from {_origin(value)}, and not from a scaled product plus a mask")
    return product, scalings


def _match_mask(where: ir.Node, block: Attention) -> ir.Value:
    """Note a Where that hides some scores, and return the scores."""
    condition, if_true, if_false = where.inputs
    hides_if_true = _scalar(if_true) is not None
    filling = _scalar(if_true if hides_if_true else if_false)
    if filling is None or filling > DROWNS_ANY_SCORE:
        raise Unfused("a Where node replaces some of their scores by something other than the lowest number")
    scores = if_false if hides_if_true else if_true
    cast = source(condition, "Cast")
    expand = source(cast.inputs[0] if cast else condition, "Expand")
    shape = expand and source(expand.inputs[1], "Shape")
    if expand and shape and shape.inputs[0] is scores:  # reading the shape would keep the old scores in the graph
        condition = expand.inputs[0]
    if hides_if_true:
        block.masks.append(Mask(condition, if_true=filling, if_false=0.0))
    else:
        block.masks.append(Mask(condition, if_true=0.0, if_false=filling))
    return scores


def _without_scalings(value: ir.Value) -> tuple[ir.Value, list[ir.Node]]:
    scalings = []
    while source(value, "Mul", "Div"):
        scalings.append(value.producer())
        value = value.producer().inputs[0]
    return value, scalings


def _without_swap(keys: ir.Value) -> tuple[ir.Value, tuple[int, ...]]:
    """Return the keys ahead of any separate swap of their last two axes, with the order that their axes have there."""
    swap = source(keys, "Transpose")
    if swap and _perm(swap) == LAST_TWO_SWAPPED:
        return swap.inputs[0], HEADS_FIRST
    # PyTorch's newer exporter joins the batch and the heads into one axis for the swap.
    unflatten = source(keys, "Reshape")
    swap = unflatten and source(unflatten.inputs[0], "Transpose")
    flatten = swap and source(swap.inputs[0], "Reshape")
    if flatten and _perm(swap) == (0, 2, 1):
        return flatten.inputs[0], HEADS_FIRST
    return keys, HEADS_FIRST_TRANSPOSED


def _match_split(value: ir.Value, axes: tuple[int, ...], name: str) -> ir.Node:
    """Return the Reshape that splits a projection into heads."""
    transpose = source(value, "Transpose")
    if transpose and _perm(transpose) == axes:
        value = transpose.inputs[0]
        if source(value, "Reshape"):
            return value.producer()
    if value.is_graph_output():
        raise Unfused("their keys and values go into a cache")
    if _is_rotated(value):
        raise Unfused(f"their {name} are rotated by position")
    raise Unfused(f"their {name} come from {_origin(value)}, and not straight from a projection split into heads")


def _is_rotated(value: ir.Value) -> bool:
    """Return whether the value is x * cos + (x with its halves swapped and one negated) * sin."""
    total = source(value, "Add")
    terms = [source(term, "Mul") for term in total.inputs] if total else []
    swapped = [source(term.inputs[0], "Concat") for term in terms if term]
    return any(source(halves.inputs[0], "Neg") for halves in swapped if halves)


def _heads_and_size(split: ir.Node) -> tuple[int, int]:
    """Return the number of heads, and the size of one, which is 0 where the graph does not show it."""
    shape = _sizes(split.inputs[1])
    if len(shape) != 4:
        raise Unfused("the shape that splits their heads is not written out in the graph")
    heads, size = shape[2:]
    width = _width(split.inputs[0])
    if heads < 0 and size > 0:
        heads = width // size
    if heads <= 0:
        raise Unfused("their number of heads is not fixed in the graph")
    return heads, size if size > 0 else width // heads


def _sizes(shape: ir.Value) -> list[int]:
    """Return the sizes that a Reshape asks for, with -1 for each that is computed."""
    if is_constant(shape, 1):
        return read(shape).tolist()
    joined = source(shape, "Concat")
    if joined is None:
        return []
    sizes: list[int] = []
    for part in joined.inputs:
        sizes += read(part).tolist() if is_constant(part, 1) else [-1]
    return sizes


def _width(value: ir.Value) -> int:
    scaling = source(value, "Mul")
    if scaling and _scalar(scaling.inputs[1]) is not None:  # Whisper scales its queries before it splits them
        value = scaling.inputs[0]
    split = source(value, "Split")
    if split and is_constant(split.inputs[-1], 1):
        return int(read(split.inputs[-1])[value.index()])
    bias = source(value, "Add")
    for operand in bias.inputs if bias else [value]:
        product = source(operand, "MatMul")
        if product and is_constant(product.inputs[1], 2):
            return product.inputs[1].const_value.shape[1]
    return 0


def _match_merge(value_product: ir.Node, block: Attention) -> None:
    """Walk on from the product with the values, to where the heads are joined again."""
    mixed = value_product.outputs[0]
    regroup = sole_user(mixed, "Reshape")
    if regroup and len(_sizes(regroup.inputs[1])) == 4:  # for heads that share their keys, which these do not
        mixed = regroup.outputs[0]
    blanking = sole_user(mixed, "Where")
    if blanking and _scalar(blanking.inputs[1]) == 0 and _counts_keys(blanking.inputs[0]):
        block.masks.append(Mask(blanking.inputs[0], if_true=-math.inf, if_false=0.0))
        block.zeroes_blind_queries = True
        mixed = blanking.outputs[0]
    back = sole_user(mixed, "Transpose")
    merge = back and sole_user(back.outputs[0], "Reshape")
    if not merge or _perm(back) != HEADS_FIRST:
        readers = " and ".join(sorted({node.op_type for node in mixed.consumers()}))
        raise Unfused(f"their result goes to {readers} nodes that do more than join the heads")
    block.result = merge.outputs[0]


def _counts_keys(condition: ir.Value) -> bool:
    """Return whether a condition is on the number of keys that a query sees, so that it holds for whole rows."""
    comparison = source(condition, "Less", "Equal")
    count = comparison and source(comparison.inputs[0], "ReduceSum")
    return bool(count and _scalar(count.inputs[-1]) in (-1, 3) and count.attributes.get_int("keepdims", 1))


def _number(value: ir.Value, queries: ir.Value, head_size: int) -> float:
    """Work out a scale. Exporters often leave it as arithmetic on the size of the queries' last axis."""
    number = _scalar(value)
    if number is not None:
        if value.const_value.dtype == ir.DataType.FLOAT16:
            raise Unfused("they are computed in float16")
        return number
    node = source(value, "Cast", "Sqrt", "Mul", "Div", "Slice", "Gather")
    if node and node.op_type in ("Slice", "Gather"):
        shape = source(node.inputs[0], "Shape")
        if shape and shape.inputs[0] is queries and _scalar(node.inputs[1]) in (-1, 3) and head_size:
            return head_size
    elif node and node.attributes.get_int("to", ir.DataType.FLOAT) == ir.DataType.FLOAT:
        first, *others = (_number(operand, queries, head_size) for operand in node.inputs)
        if node.op_type == "Sqrt":
            return math.sqrt(first)
        return first / others[0] if node.op_type == "Div" else math.prod([first, *others])
    raise Unfused(f"they are scaled by what {_origin(value)} gives, and not by one fixed number")


def _scalar(value: ir.Value) -> float | None:
    return float(read(value).item()) if is_constant(value) and value.const_value.size == 1 else None


def _perm(node: ir.Node) -> tuple[int, ...]:
    return tuple(node.attributes.get_ints("perm", ()))


def _origin(value: ir.Value) -> str:
    return f"the operator {value.producer().op_type}" if value.producer() else f"the tensor {value.name}"
