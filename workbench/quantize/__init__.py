"""Quantization: a float is stored as a small integer, times a scale that many numbers share.

This file holds the arithmetic, as pure functions on arrays. The files beside it apply that to a model:
`recipes.py` walks an ONNX graph and hands its layers to one scheme (`int8.py`, `int4.py`, `fp16.py`, `embeddings.py`),
and `modules.py` does the same for a PyTorch model.
"""

import numpy as np

TINY = 1e-12


def symmetric(values: np.ndarray, limit: int, axis: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Round to integers from -limit to limit. Return them, with a scale for each slice along `axis` or one for all."""
    scale = np.maximum(np.abs(values).max(axis=axis, keepdims=True), TINY) / np.float32(limit)
    return np.rint(values / scale).astype(np.int8), scale


def recover_int8(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the exact integers and scales of an inputs-by-outputs matrix that was 8-bit once, or None otherwise."""
    for axis in (None, 0):
        peak = np.maximum(np.abs(weight).max(axis=axis, keepdims=True), TINY)
        samples = [weight[:64] * limit / peak for limit in (127, 128)]
        errors = [np.abs(x - np.rint(x)).max(axis=axis, keepdims=True) for x in samples]
        if (np.minimum(*errors) < 1e-3).all():
            scale = (peak / np.where(errors[0] <= errors[1], 127, 128)).astype(np.float32)
            integers = np.rint(weight / scale)
            if integers.max() <= 127 and np.abs(weight / scale - integers).max() < 1e-3:
                return integers.astype(np.int8), scale
    return None


def asymmetric_grid(low: float, high: float) -> tuple[np.float32, np.uint8]:
    """Return the scale and zero point that spread 0..255 over a range, with zero exactly on the grid."""
    low = min(low, 0.0)
    high = max(high, 0.0)
    scale = max(high - low, TINY) / 255
    return np.float32(scale), np.uint8(round(-low / scale))


def four_bits(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return integers from 0 to 15 that stand for -8 to 7, and one scale for each group along the last axis.

    The value furthest from zero takes -8, the end that has no twin, so no level is wasted; the scale may be
    negative. It is then refitted to the chosen integers by least squares.
    """
    low = groups.min(axis=-1, keepdims=True)
    high = groups.max(axis=-1, keepdims=True)
    extreme = np.where(-low > high, low, high)
    scale = np.where(extreme == 0, np.float32(1), extreme / -8)
    levels = np.rint(groups / scale).clip(-8, 7)
    norm = np.einsum("...i,...i", levels, levels)[..., None]
    scale = np.where(norm > 0, np.einsum("...i,...i", levels, groups)[..., None] / np.maximum(norm, 1), scale)
    return (levels + 8).astype(np.uint8), scale.astype(np.float32)


def pack(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Pack two 4-bit integers into each byte."""
    return low | (high << 4)
