"""The number formats: which values each can hold, how its bits are laid out, and what it does to real weights."""

from statistics import NormalDist
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from workbench.lessons.experiments import SCALE_BITS, relative_error
from workbench.quantize import TINY
from workbench.ui.figures import BLUE, GREEN, GREY, ORANGE, figure, sparing_memory, to_svg

GROUP = 64
OUTERMOST = 0.9677083
"""The quantile that NF4's outermost values stand at (QLoRA, Dettmers et al. 2023)."""


def normal_float_levels() -> np.ndarray:
    """Return NF4's 16 values. About equally many of a bell curve's numbers lie nearest to each."""
    above = [NormalDist().inv_cdf(share) for share in np.linspace(OUTERMOST, 0.5, 9)[:-1]]
    below = [-NormalDist().inv_cdf(share) for share in np.linspace(OUTERMOST, 0.5, 8)[:-1]]
    return np.sort([*below, 0, *above]) / max(above)


class Format(NamedTuple):
    bits: int
    exponent_bits: int = 0
    """It is 0 for a format that is no float."""
    dtype: Any = None
    largest: float = 0
    """For a format that needs a scale, what the largest weight of each group becomes."""


FORMATS = {
    "float32": Format(32, 8, np.float32),
    "float16": Format(16, 5, np.float16),
    "bfloat16": Format(16, 8, ml_dtypes.bfloat16),
    "FP8": Format(8, 4, ml_dtypes.float8_e4m3fn, largest=448),
    "INT8": Format(8, largest=127),
    "INT4": Format(4, largest=7),
    "NF4": Format(4, largest=1),
}


def stored(weight: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return each weight's bits, as an unsigned integer, and the value that those stand for."""
    kind = FORMATS[name]
    groups = weight.astype(np.float32).reshape(-1, GROUP)
    scales = np.abs(groups).max(axis=1, keepdims=True).clip(min=TINY) / kind.largest if kind.largest else 1
    scaled = groups / scales
    if kind.dtype:
        values = scaled.astype(kind.dtype)
        codes = values.view(f"uint{kind.bits}")
    elif name == "NF4":
        levels = normal_float_levels()
        codes = np.searchsorted((levels[1:] + levels[:-1]) / 2, scaled)
        values = levels[codes]
    else:
        values = np.rint(scaled)
        codes = values.astype(int) % 2**kind.bits  # a negative integer is stored in two's complement
    return codes.reshape(weight.shape), (values.astype(np.float32) * scales).reshape(weight.shape)


def _bits_html(code: int, kind: Format) -> str:
    digits = f"{code:0{kind.bits}b}"
    fields = [(digits, GREY)]
    if kind.exponent_bits:
        end = 1 + kind.exponent_bits
        fields = [(digits[0], ORANGE), (digits[1:end], GREEN), (digits[end:], BLUE)]
    spans = (f'<span style="border-bottom:3px solid {colour}">{text}</span>' for text, colour in fields)
    return f'<span style="font-family:monospace;white-space:nowrap">{" ".join(spans)}</span>'


@sparing_memory
def _levels(weight: np.ndarray) -> str:
    groups = weight.reshape(-1, GROUP)
    relative = groups / np.abs(groups).max(axis=1, keepdims=True).clip(min=TINY)
    with figure(7, 1.9) as drawing:
        axes = drawing.subplots()
        heights, _, _ = axes.hist(relative.ravel(), 101, color=BLUE, histtype="stepfilled", label="the weights")
        below = -0.12 * np.max(heights)
        axes.plot(np.arange(-7, 8) / 7, [below] * 15, "|", color=GREY, markersize=9, label="INT4's values")
        axes.plot(normal_float_levels(), [2 * below] * 16, "|", color=ORANGE, markersize=9, label="NF4's values")
        axes.set(xlabel="a weight, as a share of the largest in its group", yticks=[], ylim=(3 * below, None))
        drawing.legend(loc="outside right center")
        return to_svg(drawing)


def formats(weight: np.ndarray, column: int) -> str:
    """Return a table of one weight of the first row in every format, with each format's error on the whole matrix."""
    rows = []
    for name, kind in FORMATS.items():
        codes, values = stored(weight, name)
        cost = kind.bits + (SCALE_BITS / GROUP if kind.largest else 0)
        bits = _bits_html(int(codes[0, column]), kind)
        cells = [name, bits, f"{values[0, column]:.7f}", f"{cost:g}", f"{relative_error(values, weight):.2f}%"]
        rows.append("".join(f'<td style="text-align:left">{cell}</td>' for cell in cells))
    titles = ("Format", "This weight's bits", "They stand for", "Bits a weight", "The matrix's error")
    header = "".join(f'<th style="text-align:left">{title}</th>' for title in titles)
    table = "".join(f"<tr>{row}</tr>" for row in (header, *rows))
    return f"<table>{table}</table>{_levels(weight)}"
