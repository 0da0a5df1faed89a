"""95% confidence intervals, in points, that stay honest when nothing or almost nothing changed."""

from math import sqrt

Z = 1.96


def paired_interval(lost: int, gained: int, rows: int) -> tuple[float, float]:
    """For the drop in accuracy between two models on the same rows (Agresti and Min: half a count in each cell)."""
    total = rows + 2
    difference = (lost - gained) / total
    half = Z * sqrt(((lost + gained + 1) / total - difference**2) / total)
    return max(-100, 100 * (difference - half)), min(100, 100 * (difference + half))


def share_interval(count: int, rows: int) -> tuple[float, float]:
    """For a share of the rows (Wilson)."""
    centre = (count + Z**2 / 2) / (rows + Z**2)
    half = Z * sqrt(count * (rows - count) / rows + Z**2 / 4) / (rows + Z**2)
    return max(0, 100 * (centre - half)), min(100, 100 * (centre + half))
