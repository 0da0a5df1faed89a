"""Checks that give findings."""

from workbench.doctor.failures import explain
from workbench.doctor.outcomes import review

__all__ = ["explain", "review"]
