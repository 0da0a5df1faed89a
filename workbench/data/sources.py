"""Gets the rows for a job. A file is read in a worker and through the cache, so that a kernel never holds pandas."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from workbench.core import Examples, Finding, Rows, WorkbenchError
from workbench.core.examples import SUFFIX
from workbench.core.job import DERIVED, EXAMPLE
from workbench.data import SAMPLES, Data, Preview, ReadOptions, fingerprint, is_path, name_of
from workbench.engine import Output, stage
from workbench.tasks import Task
from workbench.workspace import Session

FILE = f"rows{SUFFIX}"
MIN_DERIVED = 30


@dataclass
class Loader:
    """An iterable of batches, which is gone through only once."""

    batches: Data
    read: tuple[Examples, list[Finding]] | None = None


@stage("Reading the data")
def read_file(out: Path, path: str, content: str, options: ReadOptions) -> Output:
    """Write a file's examples. `content` is the file's hash, so that an edited file is read again."""
    from workbench.data.reading import read

    found, notes = read(path, options)
    (out / FILE).write_text(found.model_dump_json(), encoding="utf-8")
    return Output(findings=tuple(notes))


def _given_or_sample(data: Data, options: ReadOptions) -> tuple[Data, ReadOptions, list[Finding]]:
    if data is not None:
        return data, options, []
    usable = options.task.sample_labels <= {name.casefold() for name in options.names}
    note = Finding.info("data", "The sample has no labels for this model, so quality is agreement with the original.")
    update = {"labelled": options.labelled and usable, "columns": {}, "labels": {}, "sample": True}
    update |= {"sheet": None, "header_row": None, "encoding": None}
    file = SAMPLES / options.task.sample_file(options.role)
    return file, options.model_copy(update=update), [note] if options.labelled and not usable else []


def examples(session: Session, data: Data, options: ReadOptions) -> tuple[Examples, list[Finding]]:
    """Return the examples in the data, or in the task's bundled sample, and notes on how they were read."""
    if options.example:
        from workbench.data import tensors

        read_rows = partial(tensors.read, example=options.example, folder=session.store.folder / "examples")
        if isinstance(data, Loader):
            data.read = data.read or read_rows(data.batches, limit=options.max_rows)
        found, notes = (isinstance(data, Loader) and data.read) or read_rows(data, limit=options.max_rows)
        found = found if options.labelled else found.model_copy(update={"labels": None})
        return found.shuffled(options.max_rows) if options.role == "calibration" else found, notes
    data, options, notes = _given_or_sample(data, options)
    if not is_path(data):
        from workbench.data.reading import read

        return read(data, options)
    if (path := Path(data).expanduser()).name.endswith(SUFFIX):  # rows as a workspace keeps them, in their order
        try:
            return Examples.load(path), []
        except ValueError:
            raise WorkbenchError(f"{path} is damaged. Give your own file again.") from None
    result = read_file(session, str(path), fingerprint(path), options)
    return Examples.load(result.folder / FILE), [*notes, *result.findings]


def rows(session: Session, data: Data, options: ReadOptions) -> tuple[Rows, list[Finding]]:
    """Keep the examples in the workspace, and return the rows that stand for them, with the notes."""
    if not options.task.reads_data:
        return session.store.keep(EXAMPLE, Examples(texts=[])), []
    found, notes = examples(session, data, options)
    return session.store.keep(
        name_of(getattr(data, "batches", data)), found, None if data is None or is_path(data) else "given"
    ), notes


def calibration_from(session: Session, data: Rows, task: Task) -> Rows | None:
    """Return rows to fit on that are taken from the user's data, or None if there is too little of it."""
    if data.count < MIN_DERIVED and not data.queries and task.auto_class:  # a module has no bundled sample
        return None
    return session.store.keep(data.name, task.for_calibration(session.file_of(data).load()), DERIVED)


def preview(session: Session, data: Data, options: ReadOptions) -> Preview:
    data, options, _ = _given_or_sample(data, options)

    def read() -> Preview:
        from workbench.data import reading

        return reading.preview(data, options)

    return session.call(read_file.title, read) if is_path(data) else read()
