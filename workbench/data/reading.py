"""Turns what the user gives as data, or the bundled sample, into examples."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.run import Finding
from workbench.tasks.columns import to_examples
from workbench.tasks.examples import SUFFIX, Examples
from workbench.tasks.table import read_table

Data = str | PathLike[str] | None
SAMPLES = Path(__file__).parent.parent / "samples"
SAMPLE = "bundled sample"
EXAMPLE = "example inputs"
MAX_ROWS_USED = 20_000


def check(data: Data) -> None:
    if data is not None and not isinstance(data, str | PathLike):
        raise WorkbenchError(f"Data is given as the path of a CSV, TSV or text file, not as a {type(data).__name__}.")
    if data is not None and not Path(data).expanduser().is_file():
        raise WorkbenchError(f"There is no data file {data}. Check the path; the current folder is {Path.cwd()}.")


def name_of(data: Data) -> str:
    return SAMPLE if data is None else str(data)


def read(data: Data, role: str, label_names: Sequence[str] | None) -> tuple[Examples, list[Finding]]:
    """`role` is "evaluation" or "calibration", and picks the sample that stands in for missing data."""
    notes = []
    if data is None:
        path = SAMPLES / f"reviews-{role}.tsv"
        if label_names is not None and not {"positive", "negative"} <= {name.casefold() for name in label_names}:
            label_names = None
            notes.append("The sample's labels are not this model's, so quality is agreement with the original.")
    else:
        path = Path(data).expanduser()
    if path.name.endswith(SUFFIX):
        return _stored(path), []
    examples, skipped = to_examples(read_table(path), path.name, label_names)
    if skipped:
        notes.append(f"{skipped:,} rows of {path.name} hold no text and were skipped.")
    if len(examples.texts) > MAX_ROWS_USED:
        notes.append(f"A random {MAX_ROWS_USED:,} of the {len(examples.texts):,} rows of {path.name} are used.")
    if role == "calibration" or len(examples.texts) > MAX_ROWS_USED:
        examples = examples.shuffled(MAX_ROWS_USED)
    return examples, [Finding(code="data", severity="info", message=note) for note in notes]


def _stored(path: Path) -> Examples:
    """Rows as a workspace keeps them, in their order."""
    try:
        return Examples.load(path)
    except ValueError:
        raise WorkbenchError(f"{path} is damaged. Run the search again to split your own file afresh.") from None
