"""`python -m workbench.lessons` downloads the lessons' models, and caches their exports and pruning statistics.

Nothing is timed, so the workspace in the current folder may be used on another machine.
"""

from workbench import Recipe, Workbench, preparing
from workbench.lessons.material import SENTIMENT, SMALL
from workbench.targets import TARGETS

for name in (SENTIMENT, SMALL):
    print(f"Preparing {name}", flush=True)
    bench = Workbench(name)
    with bench.working() as steps:
        order = preparing.prepare(steps, job := bench.settings.job(steps), Recipe().resolved())
        TARGETS["onnx"].export(steps, order)
        preparing.rank_units(steps, job, job.model, order.recipe, order.calibration)
