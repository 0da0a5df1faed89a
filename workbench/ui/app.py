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
from workbench.ui.widgets import button, heading, hint, on_change, show, styled, stylesheet
from workbench.ui.zeros import Zeros
from workbench.workspace import Run


class GoalPanel(w.VBox):
    """The Search panel: a budget of quality and of time."""

    def __init__(self, search: Callable[[], None]) -> None:
        self.max_drop = w.BoundedFloatText(1.0, min=0, max=100, step=0.25, description="Max drop")
        self.start = button("Search", "Try recipes until the best within the budget is found", search)
        objectives = {"Least latency": "latency", "Least size": "size"}
        self.objective = w.Dropdown(options=objectives, description="Search for")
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
        self.results = Results(bench, activity, self.refresh, self._apply)
        self.graph, self.try_it = Graph(), TryIt(bench, activity)
        self.layers, self.goal = Layers(bench, activity, self.controls), GoalPanel(self._search)
        self.doctor, self.zeros = Doctor(activity, self._apply), Zeros(bench, activity, self.controls)
        self.data = DataPanel(bench, activity, self.refresh)
        model_choices = self.inputs.model, self.inputs.other
        on_change(lambda: setattr(self.controls, "keep_float", ()), *model_choices)
        on_change(self._forget_columns, *model_choices, self.inputs.data.path, self.inputs.task)
        self.inputs.data.on_upload = self._preview

        titles = ("Results", "Graph", "Layers", "Zeros", "Try it", "Data", "Doctor")
        pages = (self.results, self.graph, self.layers, self.zeros, self.try_it, self.data, self.doctor)
        self.tabs = styled(w.Tab([styled(page, "page") for page in pages], titles=titles), "main")
        self.tabs.observe(lambda _: self._open_tab(), "selected_index")
        buttons = [self.run, self.goal.start, self.results.delete, self.layers.analyse, self.try_it.ask]
        buttons += [self.zeros.find, self.zeros.curve, self.doctor.examine]
        buttons += [self.data.look, self.data.use, self.data.workspace.clear, self.data.workspace.add]
        for control in buttons:  # none can be pressed while work is in progress
            w.dlink((activity.cancel, "disabled"), (control, "disabled"), lambda idle: not idle)

        basic = w.VBox([self.inputs, self.controls, self.goal])
        options = w.VBox(self.controls.advanced + self.inputs.advanced + self.goal.advanced)
        advanced = w.Accordion([options], titles=("Advanced",))
        # There is room for only one of the two.
        advanced.observe(lambda _: show(basic, advanced.selected_index is None), "selected_index")
        export = [heading("Export"), self.controls.target, self.controls.about_target]
        side = [styled(w.VBox([basic, advanced]), "scroll"), *export, w.HBox([self.run, activity.cancel]), activity]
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
        def work() -> str:
            goal, progress = self.goal, self.activity.progress
            options = {"objective": goal.objective.value, "time_budget": 60 * goal.minutes.value}
            return self._show(self.bench.search(goal.max_drop.value, **options, progress=progress, on_run=self.refresh))

        self.tabs.selected_index = 0
        self.activity.start(work)

    def _show(self, run: Run) -> str:
        self.refresh(run)
        if not run.ok:
            self.tabs.selected_index = 0
        return f"Done: {run.recipe.label}." if run.ok else "That failed. Results says why."
