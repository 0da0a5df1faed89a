"""Gets data read: a file in a worker and through the cache, so that a kernel never holds pandas for it."""

from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.run import Finding, Preview, Rows
from workbench.steps import Steps
from workbench.tasks import TASKS
from workbench.tasks.data import SAMPLES, Data, Wanted, fingerprint, is_path, name_of
from workbench.tasks.examples import SUFFIX, Examples

TITLE = "Reading the data"
SAMPLE_LABELS = {
    "text-classification": {"positive", "negative"},
    "token-classification": {"o", *(f"{x}-{kind}" for x in "bi" for kind in ("per", "loc", "org", "misc"))},
}


def _given_or_sample(data: Data, wanted: Wanted) -> tuple[Data, Wanted, list[Finding]]:
    if data is not None:
        return data, wanted, []
    usable = SAMPLE_LABELS.get(wanted.task, set()) <= {name.casefold() for name in wanted.names}
    message = "The sample's labels are not this model's, so quality is agreement with the original."
    notes = [Finding(code="data", severity="info", message=message)] * (wanted.labelled and not usable)
    update = {"labelled": wanted.labelled and usable, "columns": {}, "labels": {}, "sample": True}
    return SAMPLES / TASKS[wanted.task].sample.format(wanted.role), wanted.model_copy(update=update), notes


def examples(steps: Steps, data: Data, wanted: Wanted) -> tuple[Examples, list[Finding]]:
    data, wanted, notes = _given_or_sample(data, wanted)
    if not is_path(data):
        from workbench.tasks.data.reading import read

        return read(data, wanted)
    if (path := Path(data).expanduser()).name.endswith(SUFFIX):  # rows as a workspace keeps them, in their order
        try:
            return Examples.load(path), []
        except ValueError:
            raise WorkbenchError(f"{path} is damaged. Give your own file again.") from None
    entry = steps.stage(TITLE, "tasks.data.reading:keep", str(path), fingerprint(path), wanted)
    return Examples.load(entry.folder / f"rows{SUFFIX}"), notes + [Finding(**note) for note in entry.result["notes"]]


def rows(steps: Steps, data: Data, wanted: Wanted) -> tuple[Rows, list[Finding]]:
    found, notes = examples(steps, data, wanted)
    return steps.store.keep(name_of(data), found, None if data is None or is_path(data) else "given"), notes


def preview(steps: Steps, data: Data, wanted: Wanted) -> Preview:
    data, wanted, _ = _given_or_sample(data, wanted)
    if is_path(data):
        return steps.call(TITLE, "tasks.data.reading:preview", data, wanted)
    from workbench.tasks.data import reading

    return reading.preview(data, wanted)
