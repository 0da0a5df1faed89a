"""The whole screen: controls on the left, tabs on the right."""

from collections.abc import Callable
from html import escape

import ipywidgets as w

from workbench.bench import Bench
from workbench.core import Repair
from workbench.models.hub import config_at_hand
from workbench.pipeline.search.trials import DEFAULT_SECONDS
from workbench.tracing import Trace
from workbench.ui.activity import Activity
from workbench.ui.controls import Controls
from workbench.ui.data import DataPanel
from workbench.ui.doctor import Doctor
from workbench.ui.inputs import Inputs
from workbench.ui.layers import Layers
from workbench.ui.results import Results
from workbench.ui.traced_graph import TracedGraph
from workbench.ui.try_it import TryIt
from workbench.ui.widgets import button, heading, hint, on_change, show, styled, stylesheet
from workbench.ui.zeros import Zeros
from workbench.workspace import Run


class GoalPanel(w.VBox):
    """The Search panel: a budget of quality and of time."""

    def __init__(self, search: Callable[[], None]) -> None:
        self.max_drop = w.BoundedFloatText(1.0, min=0, max=100, step=0.25, description="May lose")
        self.start = button("Search", "Try recipes until the best within the budget is found", search)
        objectives = {"Least latency": "latency", "Least size": "size"}
        self.objective = w.Dropdown(options=objectives, description="Search for")
        self.minutes = w.BoundedFloatText(DEFAULT_SECONDS / 60, min=0.5, max=600, description="Minutes")
        self.advanced = [self.objective, self.minutes, hint("A search that is cut short resumes when started again.")]
        about = hint("Finds the fastest recipe within these points.")
        super().__init__([heading("Or search"), w.HBox([self.max_drop, self.start]), about])


class App(w.HBox):
    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        activity = Activity(bench)
        self.activity = activity
        self.inputs = Inputs(bench, activity)
        self.controls = Controls()
        self.run = button("Run", "Export, verify and measure this recipe", self._run, button_style="primary")
        self.results = Results(bench, activity, self.refresh, self._apply)
        self.graph = TracedGraph(activity, self._show_trace, self._show_mended)
        self.try_it = TryIt(bench, activity)
        self.layers = Layers(bench, activity, self.controls)
        self.goal = GoalPanel(self._search)
        self.doctor = Doctor(activity, self._apply, self._show_trace)
        self.zeros = Zeros(bench, activity, self.controls)
        self.data = DataPanel(bench, activity, self.refresh)
        model_choices = self.inputs.model, self.inputs.other
        on_change(self.layers.follow_model, *model_choices)
        on_change(activity.forget_complaint, *self.inputs.controls, self.controls.lengths, self.controls.target)
        removing = self.controls.prune.on, self.controls.width.on
        on_change(lambda: bench.warm_up(torch=any(each.value for each in removing)), *removing)
        on_change(self._follow_model, *model_choices, self.inputs.task)
        on_change(self._forget_columns, *model_choices, self.inputs.data.path, self.inputs.task)
        self.inputs.data.on_upload = self._preview

        titles = ("Results", "Graph", "Layers", "Zeros", "Try it", "Data", "Doctor")
        pages = (self.results, self.graph, self.layers, self.zeros, self.try_it, self.data, self.doctor)
        self.tabs = styled(w.Tab([styled(page, "page") for page in pages], titles=titles), "main")
        self.tabs.observe(lambda _: self._open_tab(), "selected_index")
        buttons = [self.run, self.goal.start, self.layers.analyse, self.try_it.ask]
        buttons += [self.zeros.find, self.zeros.curve, self.doctor.examine, self.doctor.trace]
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
        self.title = styled(w.HTML(), "title")
        self.side = styled(w.VBox(side), "side")
        super().__init__([stylesheet(), self.side, styled(w.VBox([self.title, self.tabs]), "right")])
        self.graph.observe(lambda _: self._make_room(), "children")
        self.results.table.observe(lambda _: self._name_run(self.results.current), "current")
        self.graph.choices[0].observe(lambda change: self._choose(change.new), "value")
        activity.on_end += [self._after_work, self._follow_model]
        self._follow_model()
        self._unfinished = False
        activity.follow_earlier_panels()
        self.add_class("wb")

    def refresh(self, select: Run | None = None) -> None:
        self.results.load(self.bench.runs, select)
        self._name_run(self.results.current)
        self._unfinished = False
        self._open_tab()

    def _follow_model(self) -> None:
        settings = self.bench.settings
        self.controls.follow_model(config_at_hand(settings.model), settings.task)

    def _choose(self, run_id: str | None) -> None:
        if run_id and not self.graph.filling:
            self.results.table.current = run_id

    def _name_run(self, run: Run | None) -> None:
        self.title.value = f"<b>{escape(run.name)}</b> of {escape(run.job.model.name)}" if run else "No run is chosen."

    def _show_unfinished(self, run: Run) -> None:
        self._unfinished = True
        self._name_run(run)
        self.results.show_unfinished(run)

    def _after_work(self) -> None:
        """Bring the list up to date if a run was cancelled halfway, or was made by earlier panels."""
        runs = self.bench.runs
        if self._unfinished or {run.id for run in runs} != {run.id for run in self.results.runs}:
            self.refresh(runs[-1] if runs and not self._unfinished else None)

    def _open_tab(self) -> None:
        page = self.tabs.children[self.tabs.selected_index or 0]
        if page is not self.results:
            page.enter(self.results.runs, self.results.current)
        self._make_room()

    def _make_room(self) -> None:
        """Give a trace the whole width. It names its own models, which need not be those of the chosen run."""
        is_trace_in_view = self.graph.shows_trace and self.tabs.children[self.tabs.selected_index or 0] is self.graph
        show(self.side, not is_trace_in_view)
        show(self.title, not is_trace_in_view)

    def _show_trace(self, trace: Trace, run: Run | None = None) -> None:
        if run:
            self.results.table.current = run.id  # another may have been chosen while this one was traced
        self.graph.show_trace(trace, self.results.runs, self.results.current)
        self.tabs.selected_index = self.tabs.children.index(self.graph)

    def _show_mended(self, run: Run) -> None:
        self.tabs.selected_index = 0
        self.refresh(run)

    def _forget_columns(self) -> None:
        settings = self.bench.settings
        settings.columns = settings.labels = settings.sheet = settings.header_row = settings.encoding = None
        self.data.forget()

    def _preview(self) -> None:
        self.tabs.selected_index = self.tabs.children.index(self.data)
        self.data.preview()

    def _run(self) -> None:
        def work() -> str:
            recipe = self.controls.recipe()
            progress = self.activity.progress
            return self._show(self.bench.run(recipe, progress=progress, on_result=self._show_unfinished))

        self.activity.start(work)

    def _apply(self, run: Run, repair: Repair) -> None:
        self.activity.start(lambda: self._show(self.bench.apply(run, repair, progress=self.activity.progress)))

    def _search(self) -> None:
        def work() -> str:
            goal = self.goal
            progress = self.activity.progress
            options = {
                "objective": goal.objective.value,
                "time_budget": 60 * goal.minutes.value,
                **self.controls.for_search_too(),
            }
            return self._show(self.bench.search(goal.max_drop.value, **options, progress=progress, on_run=self.refresh))

        self.tabs.selected_index = 0
        self.activity.start(work)

    def _show(self, run: Run) -> str:
        stored = any(other.id == run.id and other.created == run.created for other in self.results.runs)
        self.refresh(run)
        if not run.ok:
            self.tabs.selected_index = 0
            return (
                "Nothing fits the budget. Results lists the trials."
                if run.fits_no_budget
                else "That failed. Results says why."
            )
        message = f"Done: {run.recipe.label}."
        if stored:
            message += f" It was already stored as #{run.number}, so nothing was run."
        return message
