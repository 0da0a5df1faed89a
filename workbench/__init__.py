"""Quantize, prune, export and check Hugging Face models for CPU inference."""

from workbench.bench import Workbench
from workbench.diagnosis import diagnose
from workbench.differences import compare
from workbench.errors import Cancelled, WorkbenchError
from workbench.pruned import load_pruned, save_pruned
from workbench.recipe import Recipe
from workbench.run import Finding, Latency, Layer, Point, Preview, Quality, Repair, Run, Weight

__all__ = [
    "Cancelled",
    "Finding",
    "Latency",
    "Layer",
    "Point",
    "Preview",
    "Quality",
    "Recipe",
    "Repair",
    "Run",
    "Weight",
    "Workbench",
    "WorkbenchError",
    "compare",
    "diagnose",
    "load_pruned",
    "save_pruned",
]
