"""`Workbench`: the state in `bench.py`, with the two things that draw. It imports widgets only when it is shown."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench.bench import Bench, require_run
from workbench.core import WorkbenchError
from workbench.workspace import Run


class Workbench(Bench):
    """A model, its data and its runs. It shows as the panels when it is the last line of a cell."""

    _panels: Any = None

    def report(self, path: str | os.PathLike[str] = "report.html", runs: Sequence[Run] | None = None) -> Path:
        """Write these runs, or else all, as one HTML file that opens offline, and their table as CSV beside it."""
        from workbench.ui.report import write_report

        if not isinstance(path, str | os.PathLike):
            raise WorkbenchError('report() takes a path first, as in bench.report("report.html", runs).')
        chosen = self.runs if runs is None else runs if isinstance(runs, Sequence) else [runs]
        return write_report([require_run(run) for run in chosen], Path(path).expanduser())

    def _repr_mimebundle_(self, **options: Any) -> Any:
        from workbench.ui.app import App

        self._panels = self._panels or App(self)
        self._panels.refresh()
        self.warm_up()
        return self._panels._repr_mimebundle_(**options) | {"text/plain": repr(self)}
