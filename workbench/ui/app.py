"""The whole screen: controls on the left, tabs on the right."""

from collections.abc import Callable

import ipywidgets as w

from workbench.bench import Bench
from workbench.core import Repair
from workbench.pipeline.search.trials import DEFAULT_SECONDS
from workbench.ui.activity import Activity
from workbench.ui.controls import Controls
from workbench.ui.data import DataPanel
from workbench.ui.doctor import Doctor
from workbench.ui.graph import Graph
from workbench.ui.inputs import Inputs
from workbench.ui.layers import Layers
from workbench.ui.results import Results
from workbench.ui.try_it import TryIt
from workbench.ui.widgets import button, heading, hint, show, styled, stylesheet
from workbench.ui.workspace import Workspace
from workbench.ui.zeros import Zeros
from workbench.workspace import Run


class GoalPanel(w.VBox):
    """The Search panel: a budget of quality and of time."""

    def __init__(self, search: Callable[[], None]) -> None:
        self.max_drop = w.BoundedFloatText(1.0, min=0, max=100, step=0.25, description="Max drop")
        self.start = button("Search", "Try recipes until the best within the budget is found", search)
        self.objective = w.Dropdown(
            options={"Least latency": "latency", "Least size": "size"}, description="Search for"
        )
        self.minutes = w.BoundedFloatText(DEFAULT_SECONDS / 60, min=0.5, max=600, description="Minutes")
        self.advanced = [self.objective, self.minutes, hint("A search that is cut short resumes when started again.")]
        about = hint("Finds the best recipe within these points.")
        super().__init__([heading("Or search"), w.HBox([self.max_drop, self.start]), about])


class App(w.HBox):
    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self.activity = activity = Activity(bench)
        self.inputs, self.controls = Inputs(bench, activity), Controls()
        self.run = button("Run", "Export, verify and measure this recipe", self._run, button_style="primary")
        self.results, self.graph, self.try_it = (
            Results(bench, activity, self.refresh, self._apply),
            Graph(),
            TryIt(bench, activity),
        )

        self.layers, self.goal = Layers(bench, activity, self.controls), GoalPanel(self._search)
        self.doctor, self.zeros = Doctor(activity, self._apply), Zeros(bench, activity, self.controls)
        for choice in (self.inputs.model, self.inputs.other):
            choice.observe(lambda _: setattr(self.controls, "keep_float", ()), "value")

        self.data = DataPanel(bench, activity, Workspace(bench, activity, self.refresh))
        for choice in (self.inputs.model, self.inputs.other, self.inputs.data.path, self.inputs.task):
            choice.observe(lambda _: self._forget_columns(), "value")
        self.inputs.data.on_upload = self._preview

        pages = {
            "Results": self.results,
            "Graph": self.graph,
            "Layers": self.layers,
            "Zeros": self.zeros,
            "Try it": self.try_it,
            "Data": self.data,
            "Doctor": self.doctor,
        }
        self.tabs = styled(w.Tab([styled(page, "page") for page in pages.values()], titles=tuple(pages)), "main")
        self.tabs.observe(lambda _: self._open_tab(), "selected_index")
        for start in (
            self.run,
            self.goal.start,
            self.layers.analyse,
            self.zeros.find,
            self.zeros.curve,
            self.data.look,
            self.data.use,
            self.data.workspace.clear,
            self.data.workspace.add,
            self.try_it.ask,
            self.results.delete,
            self.doctor.examine,
        ):
            w.dlink((activity.cancel, "disabled"), (start, "disabled"), lambda idle: not idle)

        advanced = w.Accordion(
            [w.VBox(self.controls.advanced + self.inputs.advanced + self.goal.advanced)], titles=("Advanced",)
        )
        basic = w.VBox([self.inputs, self.controls, self.goal])
        advanced.observe(
            lambda _: show(basic, advanced.selected_index is None), "selected_index"
        )  # there is room for one
        side = [
            styled(w.VBox([basic, advanced]), "scroll"),
            heading("Export"),
            self.controls.target,
            self.controls.about_target,
            w.HBox([self.run, activity.cancel]),
            activity,
        ]
        super().__init__([stylesheet(), styled(w.VBox(side), "side"), self.tabs])
        self.add_class("wb")

    def refresh(self, select: Run | None = None) -> None:
        self.results.load(dict(enumerate(self.bench.runs, 1)), select)
        self._open_tab()

    def _open_tab(self) -> None:
        page = self.tabs.children[self.tabs.selected_index or 0]
        if page is not self.results:
            page.enter(self.results.runs, self.results.current)

    def _forget_columns(self) -> None:
        self.bench.settings.columns = self.bench.settings.labels = None
        self.data.forget()

    def _preview(self) -> None:
        self.tabs.selected_index = self.tabs.children.index(self.data)
        self.data.preview()

    def _run(self) -> None:
        self.activity.start(lambda: self._show(self.bench.run(self.controls.recipe(), progress=self.activity.progress)))

    def _apply(self, run: Run, repair: Repair) -> None:
        self.activity.start(lambda: self._show(self.bench.apply(run, repair, progress=self.activity.progress)))

    def _search(self) -> None:
        goal, self.tabs.selected_index = self.goal, 0
        self.activity.start(
            lambda: self._show(
                self.bench.search(
                    goal.max_drop.value,
                    objective=goal.objective.value,
                    time_budget=60 * goal.minutes.value,
                    progress=self.activity.progress,
                    on_run=self.refresh,
                )
            )
        )

    def _show(self, run: Run) -> str:
        self.refresh(run)
        if not run.ok:
            self.tabs.selected_index = 0
        return f"Done: {run.recipe.label}." if run.ok else "That failed. Results says why."
