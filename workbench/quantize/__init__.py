"""Quantization: a float is stored as a small integer, times a scale that many numbers share.

This file holds the arithmetic, as pure functions on arrays. The files beside it apply that to a model:
`recipes.py` walks an ONNX graph and hands its layers to one scheme (`int8.py`, `int4.py`, `fp16.py`, `embeddings.py`),
and `modules.py` does the same for a PyTorch model.
"""

import numpy as np

TINY = 1e-12


def symmetric(values: np.ndarray, limit: int, axis: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Integers from -limit to limit, and one scale for each slice along `axis`, or one for all."""
    scale = np.maximum(np.abs(values).max(axis=axis, keepdims=True), TINY) / np.float32(limit)
    return np.rint(values / scale).astype(np.int8), scale


def unpacked(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The very integers and scales of an inputs-by-outputs matrix that was 8-bit once, or None if it was not."""
    for axis in (None, 0):
        peak = np.maximum(np.abs(weight).max(axis=axis, keepdims=True), TINY)
        fits = [
            np.abs((x := weight[:64] * top / peak) - np.rint(x)).max(axis=axis, keepdims=True) for top in (127, 128)
        ]
        if (np.minimum(*fits) < 1e-3).all():
            scale = (peak / np.where(fits[0] <= fits[1], 127, 128)).astype(np.float32)
            integers = np.rint(weight / scale)
            if integers.max() <= 127 and np.abs(weight / scale - integers).max() < 1e-3:
                return integers.astype(np.int8), scale
    return None


def asymmetric_grid(low: float, high: float) -> tuple[np.float32, np.uint8]:
    """The scale and zero point that spread 0..255 over a range, with zero exactly on the grid."""
    low, high = min(low, 0.0), max(high, 0.0)
    scale = max(high - low, TINY) / 255
    return np.float32(scale), np.uint8(round(-low / scale))


def four_bits(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Integers from 0 to 15 that stand for -8 to 7, and one scale for each group along the last axis.

    The value furthest from zero takes -8, the end that has no twin, so no level is wasted; the scale may be
    negative. It is then refitted to the chosen integers by least squares.
    """
    low, high = groups.min(axis=-1, keepdims=True), groups.max(axis=-1, keepdims=True)
    extreme = np.where(-low > high, low, high)
    scale = np.where(extreme == 0, np.float32(1), extreme / -8)
    levels = np.rint(groups / scale).clip(-8, 7)
    norm = np.einsum("...i,...i", levels, levels)[..., None]
    scale = np.where(norm > 0, np.einsum("...i,...i", levels, groups)[..., None] / np.maximum(norm, 1), scale)
    return (levels + 8).astype(np.uint8), scale.astype(np.float32)


def pack(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Two 4-bit integers in each byte."""
    return low | (high << 4)
