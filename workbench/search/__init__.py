"""The search for the fastest, or smallest, model within a budget of quality."""

from workbench.search.trials import DEFAULT_SECONDS, Goal, Search

__all__ = ["DEFAULT_SECONDS", "Goal", "Search"]
