"""`python -m workbench.lessons` downloads the lessons' models, and caches their exports and what is fitted to them.

Nothing is timed, so the workspace in the current folder may be used on another machine.
"""

from workbench.bench import Bench
from workbench.core import Recipe
from workbench.lessons.material import PICTURES, REVIEWS, SENTIMENT, SMALL, WRITER
from workbench.pipeline.defaults import with_defaults
from workbench.pipeline.exporting import export, verify
from workbench.pipeline.loading import load
from workbench.pipeline.transforming import supply
from workbench.pipeline.transforms.base import Need
from workbench.pipeline.transforms.pruning import rank_units
from workbench.pipeline.transforms.rounding import rounded_weights
from workbench.tasks import TASKS

for name in (SENTIMENT, SMALL, PICTURES, WRITER):
    print(f"Preparing {name}", flush=True)
    bench = Bench(name, calibration=REVIEWS if name == SMALL else None, threads=1)  # Binder has one CPU
    with bench.working() as session:
        job = bench.settings.job(session)
        model = load(session, job, with_defaults(Recipe(), job.model, TASKS[job.task]).resolved())
        given = supply(session, model, Need.CALIBRATION)
        verify(session, model, export(session, model))
        if name == WRITER:
            rounded_weights(session, given)
        elif name != PICTURES:
            rank_units(session, given.fitting())
        session.cache.pin()
