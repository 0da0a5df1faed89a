"""The lengths to check an export at: the longest, and both sides of each size at which a model changes course."""

import re
from collections.abc import Iterator
from typing import Any

from workbench.checkpoints.config import Config

TURNING_POINT = re.compile(r"window|block_size|chunk|local_attention|bucket|max_distance|max_relative|original_max_pos")
ALWAYS = 260

# The most that one probe may take: about two seconds, and a few hundred MB each for attention and for the output.
MAX_OPERATIONS = 1.5e11
MAX_SCORES = 68e6
MAX_OUTPUTS = 27e6


def turning_points(config: Any) -> Iterator[int]:
    """Yield every window, block and chunk size in a config, however deep it lies."""
    if not isinstance(config, dict):
        return
    for name, value in config.items():
        yield from turning_points(value)
        sizes = value if isinstance(value, list | tuple) else [value]
        for size in sizes:
            if TURNING_POINT.search(str(name)) and type(size) is int and size > 1:
                yield size


def probe_lengths(config: Config, limit: int, outputs_per_position: int = 1) -> tuple[int, ...]:
    """Return the lengths up to `limit` to check at, leaving out those that would cost too much."""

    def size(default: int, *names: str) -> int:
        return next((config[name] for name in names if isinstance(config.get(name), int)), default)

    width = size(768, "hidden_size", "dim", "n_embd", "d_model")
    heads = size(12, "num_attention_heads", "n_heads", "n_head")
    layers = size(12, "num_hidden_layers", "n_layers", "n_layer")

    def affordable(length: int, allowance: int = 1) -> bool:
        operations = layers * length * width * (24 * width + 4 * length)
        in_memory = heads * length**2 <= MAX_SCORES and length * outputs_per_position <= MAX_OUTPUTS
        return length <= ALWAYS or (in_memory and (length <= 512 or operations <= allowance * MAX_OPERATIONS))

    around = {size + step for size in turning_points(config) for step in (-1, 0, 1)}
    longest = next(length for length in range(limit, 0, -1) if affordable(length))
    block_size = max(size(1, "block_size"), 1)
    whole_blocks = (longest - longest % block_size) or longest  # BigBird pads up to a whole block
    near_turns = {length for length in around if 2 < length <= limit and affordable(length, allowance=3)}
    return tuple(sorted({longest, whole_blocks} | near_turns))
