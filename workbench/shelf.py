"""JupyterHub configurations call `workbench.shelf.provide` to give each student the notebooks, so the name stays."""

from workbench.workspace.notebooks import provide

__all__ = ["provide"]
