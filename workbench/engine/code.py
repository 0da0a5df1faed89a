"""Hashes of the code that results depend on, so that no output of earlier code is taken from the cache."""

import hashlib
import inspect
import sys
from functools import cache
from pathlib import Path

import cloudpickle

PACKAGE = Path(__file__).parents[1]
ONLY_DISPLAY = ("ui/", "lessons/", "notebooks/", "cli.py", "core/card.py")
READ_BY_STAGES = (".py", ".toml", ".jpg")


@cache
def package_code() -> str:
    """Return a hash of all the files of this package that a stage may run or read."""
    found = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*")):
        if _is_in_package_code(path):
            found.update(path.read_bytes())
    return found.hexdigest()[:12]


def added_code(*things: object) -> str:
    """Return a hash of the code of these functions and objects that `package_code` lacks, or "" if there is none.

    Such code counts by the whole file that defines it. In a notebook, which has no file, it counts by its pickle.
    """
    sources = []
    for thing in things:
        for definition in [thing] if inspect.isfunction(thing) else type(thing).__mro__:
            if definition.__module__ in sys.stdlib_module_names:
                continue
            file = getattr(sys.modules.get(definition.__module__), "__file__", None)
            if file is None:
                sources.append(cloudpickle.dumps(definition))
            elif not _is_in_package_code(Path(file)):
                sources.append(Path(file).read_bytes())
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12] if sources else ""


def _is_in_package_code(path: Path) -> bool:
    if not path.is_relative_to(PACKAGE) or path.suffix not in READ_BY_STAGES:
        return False
    return not path.relative_to(PACKAGE).as_posix().startswith(ONLY_DISPLAY)
