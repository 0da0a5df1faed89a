"""Quantize, prune, export and check Hugging Face models for CPU inference."""

from workbench.bench import Workbench
from workbench.errors import Cancelled, WorkbenchError
from workbench.recipe import Recipe
from workbench.run import Finding, Latency, Quality, Run

__all__ = ["Cancelled", "Finding", "Latency", "Quality", "Recipe", "Run", "Workbench", "WorkbenchError"]
