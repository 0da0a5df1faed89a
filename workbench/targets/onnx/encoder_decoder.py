"""Traces an encoder-decoder from its own code, as one graph that shows where its parts and its cache begin and end.

The decoder is traced with a few tokens in its cache, so that the graph holds for any number. That cache is then made
empty. So the whole graph takes a source and an answer, as any stage expects, and a part can start from the cache.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from transformers import DynamicCache, EncoderDecoderCache

from workbench.graph.edit import Builder, tidy
from workbench.inputs import DECODER_IDS, Axes, Batch, Inputs
from workbench.models.loading import TaskModule
from workbench.targets.onnx.export import to_graph
from workbench.tasks.writing import ENCODED, KINDS, CacheNames

TRACED_PAST = 3


def to_joined_graph(module: TaskModule, inputs: Inputs) -> ir.Model:
    example = inputs.example()
    past = _example_past(module, example)
    names = [CacheNames.of(layer, kind) for layer in range(len(past) // len(KINDS)) for kind in KINDS]
    axes: Axes = inputs.axes | {module.output: inputs.axes[DECODER_IDS], ENCODED: {0: "batch", 1: "source_length"}}
    for each in names:
        for name, length in zip(each, ("past_length", "total_length", "source_length"), strict=True):
            axes[name] = {0: "batch", 2: length}

    example |= {each.before: values for each, values in zip(names, past, strict=True)}
    with _with_cache(module, names):
        model = to_graph(module, example, axes)
    # Every layer works out the same shapes again, and with one token at a time each node's overhead counts.
    common.DeduplicateInitializersPass(size_limit=4)(model)
    common.CommonSubexpressionEliminationPass()(model)
    _empty_the_past(model.graph, [each.before for each in names])
    tidy(model)
    return model


def _tensors(cache: Any) -> list[torch.Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def _example_past(module: TaskModule, example: Batch) -> list[np.ndarray]:
    given = {name: torch.tensor(values) for name, values in example.items()}
    given[DECODER_IDS] = given[DECODER_IDS][:, :TRACED_PAST]
    cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
    with torch.no_grad():
        module.model(**given, cache=cache, use_cache=True)
    return [tensor.numpy() for tensor in _tensors(cache.self_attention_cache)]


@contextmanager
def _with_cache(module: TaskModule, names: list[CacheNames]) -> Iterator[None]:
    """Make the model take its cache as tensors by name, and give it back as further outputs."""

    def pack(_: Any, args: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        past = [given.pop(each.before) for each in names]
        own = DynamicCache(zip(past[0::2], past[1::2], strict=True))
        return args, given | {"cache": EncoderDecoderCache(own, DynamicCache()), "use_cache": True}

    def unpack(_: Any, __: Any, result: Any) -> dict[str, torch.Tensor]:
        outputs = {name: result[name] for name in (module.output, ENCODED)}
        outputs |= zip((each.after for each in names), _tensors(result.cache.self_attention_cache), strict=True)
        outputs |= zip((each.encoder for each in names), _tensors(result.cache.cross_attention_cache), strict=True)
        return outputs

    with module.model.register_forward_pre_hook(pack, with_kwargs=True), module.model.register_forward_hook(unpack):
        yield


def _empty_the_past(graph: ir.Graph, names: list[str]) -> None:
    inputs = {value.name: value for value in graph.inputs}
    add = Builder(graph[0])
    rows = add("Shape", inputs[DECODER_IDS], end=1)
    for name in names:
        past = inputs[name]
        _, heads, _, size = past.shape
        empty = add("ConstantOfShape", add("Concat", rows, [heads, 0, size], axis=0))
        past.replace_all_uses_with(empty)
        graph.inputs.remove(past)
        empty.name = name
        empty.dtype = past.dtype
        empty.shape = past.shape
