"""`python -m workbench.lessons` downloads the lessons' models, and caches their exports and pruning statistics.

Nothing is timed, so the workspace in the current folder may be used on another machine.
"""

from workbench.bench import Bench
from workbench.core import Recipe
from workbench.lessons.material import SENTIMENT, SMALL
from workbench.pipeline.exporting import cases_for, export
from workbench.pipeline.loading import load
from workbench.pipeline.transforms.base import Fitting
from workbench.pipeline.transforms.pruning import rank_units

for name in (SENTIMENT, SMALL):
    print(f"Preparing {name}", flush=True)
    bench = Bench(name)
    with bench.working() as session:
        model = load(session, bench.settings.job(session), Recipe().resolved())
        export(session, model)
        cases_for(session, model)
        rank_units(session, Fitting.of(model))
