"""Looks at what goes into and comes out of sub-layers while a model runs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from workbench.inputs import MASK, Inputs
from workbench.models.discovery import discover
from workbench.models.loading import TaskModule, tensors
from workbench.models.structure import Sublayer


@dataclass
class Call:
    """One pass through a sub-layer. A shared layer has several for each batch."""

    units: torch.Tensor
    output: torch.Tensor
    stream: torch.Tensor | float


class _StopForward(Exception):
    """Raised by a hook to end a forward pass once all that was wanted has been computed."""


def sublayers_of(module: TaskModule, tokens: Inputs) -> tuple[list[Sublayer], dict[Any, str]]:
    """Discover the model's sub-layers on the longest calibration text."""

    def run() -> None:
        batches = (tensors(tokens.batch(group[:1])) for group in tokens.by_length(1))
        longest = max(batches, key=lambda batch: int(mask_of(batch)[0].sum()))
        module(**{name: values[:1] for name, values in longest.items()})

    return discover(module.model, run)


@contextmanager
def watching(sublayers: Sequence[Sublayer], stop: bool = False) -> Iterator[dict[str, list[Call]]]:
    """Record the calls of these sub-layers. With `stop`, the model runs only as far as the first output projection."""
    calls: dict[str, list[Call]] = defaultdict(list)
    streams: dict[str, torch.Tensor] = {}

    with ExitStack() as hooks, suppress(_StopForward):
        for sublayer in sublayers:

            def on_stream(_: Any, args: Any, named: Any, name: str = sublayer.name) -> None:
                streams[name] = args[0] if args else named["hidden_states"]

            def on_out_proj(_: Any, args: Any, output: torch.Tensor, name: str = sublayer.name) -> Any:
                calls[name].append(Call(args[0], output, streams.get(name, 0.0)))
                if stop:
                    raise _StopForward
                return output.clone()  # some blocks add to it in place

            if sublayer.part.stream:
                entry = sublayer.block.get_submodule(sublayer.part.stream)
                hooks.enter_context(entry.register_forward_pre_hook(on_stream, with_kwargs=True))
            hooks.enter_context(sublayer.out_proj.register_forward_hook(on_out_proj))
        yield calls


@contextmanager
def skipping(blocks: Sequence[Any], saved: Path) -> Iterator[None]:
    """Make these blocks return the saved output of the last of them, so that a pass starts after them."""
    output = torch.load(saved, weights_only=True) if blocks else None
    for block in blocks:
        block.forward = lambda *args, **named: output
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


def output_of(block: Any, module: torch.nn.Module, batch: dict[str, torch.Tensor]) -> Any:
    """Run the model as far as `block`, and return the block's output."""

    def stop(_: Any, __: Any, output: Any) -> None:
        raise _StopForward(output)

    try:
        with block.register_forward_hook(stop):
            module(**batch)
    except _StopForward as stopped:
        return stopped.args[0]


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """Treat the tiniest floats as zero. A sure answer has vanishing gradients, on which the processor crawls."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def fast_floats() -> AbstractContextManager[Any]:
    """Compute products in bfloat16 where the processor has instructions for it, which is up to three times as fast."""
    return torch.autocast("cpu", torch.bfloat16, enabled=bool(torch.cpu.get_capabilities().get("avx512_bf16")))


def mask_of(batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """Return the attention mask. A batch without one, such as of pictures, has no padding, and gets a 1 for
    each row."""
    return batch.get(MASK, torch.ones(len(next(iter(batch.values())))))


def unpadded(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Return one row for each token that is not padding. BigBird adds padding of its own at the end."""
    return values.flatten(0, -2) if mask.ndim == 1 else values[:, : mask.shape[1]][mask.bool()]
