"""A workspace's runs in one zip, to be opened in another."""

import json
import re
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path

from workbench.core import Listener, WorkbenchError
from workbench.workspace.run import Run
from workbench.workspace.saved_folder import own_files
from workbench.workspace.store import MEASURED, Store, write_atomically

MARK, FORMAT = "workbench.json", 1
MAX_BYTES = 20 * 10**9
MEMBER = re.compile(r"runs/[0-9a-f]{12}/\.?\w[\w.-]*|examples/[0-9a-f]{20}\.examples\.json")


def save(store: Store, path: Path, progress: Listener) -> Path:
    """Write every run to a zip and return its path. Only an earlier archive is replaced, once the new one is whole."""
    if path.exists() and not (zipfile.is_zipfile(path) and zipfile.Path(path, MARK).exists()):
        raise WorkbenchError(f"{path} is there already, and is no archive of results. Choose another name.")
    runs = store.runs()
    files = {run.folder / name for run in runs for name in ("run.json", MEASURED, *run.files)}
    files |= {store.path_of(rows) for run in runs for rows in (run.job.data, run.job.calibration)}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        with zipfile.ZipFile(partial := Path(folder, path.name), "w", strict_timestamps=False) as archive:
            archive.writestr(MARK, json.dumps({"format": FORMAT}))
            for index, file in enumerate(sorted(files)):
                progress("Packing the results", index / len(files))
                if file.is_file() and MEMBER.fullmatch(name := file.relative_to(store.folder).as_posix()):
                    archive.write(file, name)
        partial.replace(path)
    return path


def open_into(store: Store, path: Path, trust: bool) -> list[Run]:
    """Add an archive's runs to the workspace and return them. A run that is already there stays as it is."""
    try:
        with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory(dir=store.folder, prefix=".") as folder:
            members = [entry for entry in archive.infolist() if MEMBER.fullmatch(entry.filename)]
            size = sum(entry.file_size for entry in archive.infolist())
            if size > min(MAX_BYTES, shutil.disk_usage(store.folder).free):
                raise WorkbenchError(f"{path} unpacks to {size / 1e9:.1f} GB: over 20 GB, or more than the disk holds.")
            if json.loads(archive.read(MARK))["format"] != FORMAT:
                raise WorkbenchError(f"{path} was written by a newer release. Upgrade Transformer Workbench.")
            archive.extractall(folder, members)
            given = Store(Path(folder))
            if len(runs := given.runs()) < len(list(given.folder.glob("runs/*"))):
                raise WorkbenchError(f"A run in {path} is damaged, or is from a newer release. Nothing was opened.")
            for file in given.folder.glob("examples/*"):
                if not (copy := store.folder / "examples" / file.name).exists():
                    write_atomically(copy, file.read_bytes())
            return [_add(store, run, trust) for run in runs]
    except (FileNotFoundError, IsADirectoryError):
        raise WorkbenchError(f"There is no file {path}. Check the path.") from None
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, TypeError, EOFError):
        raise WorkbenchError(f"{path} is not a whole archive of results. Save or download it again.") from None


def _add(store: Store, run: Run, trust: bool) -> Run:
    if (held := store.get(run.id)) and (not run.ok or (held.ok and not (trust and held.untrusted))):
        return held
    files = [path for path in (*own_files(run), run.folder / MEASURED) if path.is_file() and path.name != "run.json"]
    return store.add(run.replace(untrusted=not trust), files)
