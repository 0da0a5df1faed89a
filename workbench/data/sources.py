"""Gets the rows for a job. A file is read in a worker and through the cache, so that a kernel never holds pandas."""

import hashlib
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from workbench.core import Examples, Finding, Rows, WorkbenchError
from workbench.core.examples import SUFFIX
from workbench.core.job import DERIVED, GIVEN
from workbench.data import SAMPLES, Data, Preview, Reading, ReadOptions, fingerprint, is_path, name_of
from workbench.engine import Output, stage
from workbench.tasks import Task
from workbench.workspace import Session
from workbench.workspace.store import write_atomically

FILE = f"rows{SUFFIX}"


@dataclass
class Loader:
    """An iterable of batches, which is gone through only once."""

    batches: Data
    read: tuple[Examples, list[Finding]] | None = None


class Read(Output):
    training_split: str | None


@stage("Reading the data")
def read_file(out: Path, path: str, content: str, options: ReadOptions) -> Read:
    """Write a file's examples. `content` is the file's hash, so that an edited file is read again."""
    from workbench.data.reading import read_with_splits

    found = read_with_splits(path, options)
    (out / FILE).write_text(found.examples.model_dump_json(), encoding="utf-8")
    return Read(findings=tuple(found.notes), training_split=found.training_split)


def _given_or_sample(data: Data, options: ReadOptions) -> tuple[Data, ReadOptions, list[Finding]]:
    if data is not None:
        return data, options, []
    usable = options.task.sample.labels <= {name.casefold() for name in options.names}
    note = Finding.info("data", "The sample has no labels for this model, so quality is agreement with the original.")
    update = {"labelled": options.labelled and usable, "columns": {}, "labels": {}, "sample": True}
    update |= {"sheet": None, "header_row": None, "encoding": None}
    file = SAMPLES / getattr(options.task.sample, options.role)
    return file, options.model_copy(update=update), [note] if options.labelled and not usable else []


def examples(session: Session, data: Data, options: ReadOptions) -> Reading:
    """Return the examples in the data, or in the task's bundled sample, and notes on how they were read."""
    if options.example:
        return _tensors(session, data, options)
    data, options, notes = _given_or_sample(data, options)
    if not is_path(data):
        from workbench.data.reading import read_with_splits

        return read_with_splits(data, options)
    path = Path(data).expanduser()
    if path.name.endswith(SUFFIX):  # rows as a workspace keeps them, in their order
        try:
            return Reading(Examples.load(path), [])
        except ValueError:
            raise WorkbenchError(f"{path} is damaged. Give your own file again.") from None
    result = read_file(session, str(path.absolute()), fingerprint(path), options)
    found = Examples.load(result.folder / FILE)
    if found.folder:  # the cache may be older than the folder's present place
        found = found.model_copy(update={"folder": path.resolve()})
    return Reading(found, [*notes, *result.findings], result.training_split)


def _tensors(session: Session, data: Data, options: ReadOptions) -> Reading:
    from workbench.data import tensors

    read = partial(
        tensors.read, example=options.example, limit=options.max_rows, folder=session.store.folder / "examples"
    )
    if isinstance(data, Loader):
        data.read = data.read or read(data.batches)
        found, notes = data.read
    else:
        found, notes = read(data)
    if not options.labelled:
        found = found.model_copy(update={"labels": None})
    return Reading(found.shuffled(options.max_rows) if options.role == "calibration" else found, notes)


def keep(session: Session, name: str, found: Examples, part: str | None = None) -> Rows:
    """Keep the examples in the workspace, and return the rows that stand for them.

    Their digest leaves out where pictures lie, so a run is still the same run after its folder has moved.
    """
    digest = hashlib.sha256(found.model_dump_json(exclude={"folder"}).encode()).hexdigest()[:20]
    rows = Rows(
        name=name, digest=digest, count=len(found.texts), queries=len(found.queries), labelled=found.labelled, part=part
    )
    path = session.store.path_of(rows)
    if found.folder and found.folder.is_relative_to(session.store.folder.parent):  # it moves with the workspace
        found = found.model_copy(update={"folder": Path(os.path.relpath(found.folder, path.parent))})
    content = found.model_dump_json().encode()
    if not path.exists() or path.read_bytes() != content:
        write_atomically(path, content)
    return rows


def keep_given(session: Session, data: Data, found: Examples) -> Rows:
    """Keep the examples that were read from `data`, under its name."""
    name = name_of(data.batches if isinstance(data, Loader) else data)
    return keep(session, name, found, None if data is None or is_path(data) else GIVEN)


def calibration_from(session: Session, data: Rows, task: Task) -> Rows:
    """Return the data's own rows without their labels. They stand in until a recipe says what is to be fitted."""
    return keep(session, data.name, task.reader.for_calibration(session.file_of(data).load()), DERIVED)


def is_at_hand(session: Session, rows: Rows, task: Task) -> bool:
    """Return whether the workspace has these rows, and any files that they name are still in their place."""
    path = session.store.path_of(rows)
    if not path.exists():
        return False
    folder = Examples.load(path).folder if task.reader.media or task.reader.folder == "tensors" else None
    return folder is None or folder.exists()


def preview(session: Session, data: Data, options: ReadOptions) -> Preview:
    data, options, _ = _given_or_sample(data, options)

    def read() -> Preview:
        from workbench.data import reading

        return reading.preview(data, options)

    return session.call(read_file.title, read) if is_path(data) else read()
