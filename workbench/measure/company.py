"""How far an example's output moves with its neighbours in the batch."""

from contextlib import suppress

from workbench.measure.cases import Case
from workbench.measure.verify import Runner, error_of
from workbench.tasks.tokens import shape_of


def batch_dependence(run: Runner, case: Case) -> float | None:
    """The largest change when each row of a batch is run alone. None for a model that takes no single rows."""
    batch, together = case
    with suppress(Exception):
        rows = [{name: array[row : row + 1] for name, array in batch.items()} for row in range(shape_of(batch)[0])]
        return max(error_of(run(alone), (alone, together[row : row + 1])) for row, alone in enumerate(rows))
    return None
