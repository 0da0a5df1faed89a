"""Finds where a folder keeps its pictures or recordings: below which wrapping folders, in which split and class."""

from dataclasses import dataclass

from workbench.core import WorkbenchError
from workbench.core.folders import Folder
from workbench.data import ReadOptions, splits


@dataclass
class Layout:
    place: str
    """The subfolder that is read, with a closing slash, or "" for the whole folder."""
    names: list[str]
    """The files in it."""
    splits: list[str]
    """The folder's splits, with the one that is read first."""
    notes: list[str]

    def subfolders(self) -> dict[str, str]:
        """Return the subfolder of each file that lies in one."""
        paths = {name: name.removeprefix(self.place).split("/") for name in self.names}
        return {name: path[0] for name, path in paths.items() if len(path) > 1}


def find(folder: Folder, options: ReadOptions) -> Layout:
    names = [name for name in folder.files if options.media.suffixes.search(name)]
    if not names:
        raise WorkbenchError(
            f"{folder.name} holds no {options.media.noun}s. Give a folder of {options.media.formats} files."
        )
    place = _unwrapped(names, "")
    found = splits.among(_folders_in(names, place))
    notes = []
    expected = [f"{place}{split}/" for split in found] or [place]
    outside = [name for name in names if not name.startswith(tuple(expected))]
    if found:
        asked = [split for split in found if split.casefold() == (options.sheet or "").casefold()]
        chosen = asked[0] if asked else splits.usual(found, options.role)
        if not asked:
            notes.append(f"{folder.name} holds {', '.join(found)}, of which {chosen} was read. sheet= chooses another.")
        found.sort(key=lambda split: split != chosen)
        place = f"{place}{chosen}/"
        inner = _unwrapped(names, place)
        if _folders_in(names, inner):  # otherwise the split's only subfolder is its only class
            outside += [name for name in _below(names, place) if not name.startswith(inner)]
            place = inner
    if outside:
        count = f"{len(outside):,} {options.media.noun}s"
        notes.append(f"{count} lie apart from the others and were skipped, such as {outside[0]!r}.")
    return Layout(place, _below(names, place), found, notes)


def _below(names: list[str], place: str) -> list[str]:
    return [name for name in names if name.startswith(place)]


def _folders_in(names: list[str], place: str) -> list[str]:
    paths = (name.removeprefix(place).split("/") for name in _below(names, place))
    return sorted({path[0] for path in paths if len(path) > 1})


def _unwrapped(names: list[str], place: str) -> str:
    """Go down through folders that only wrap the data. A README's picture may lie beside one that holds classes."""
    folders = _folders_in(names, place)
    if len(folders) != 1:
        return place
    inner = f"{place}{folders[0]}/"
    inside = len(_below(names, inner))
    beside = len(_below(names, place)) - inside
    deepest = _unwrapped(names, inner)
    wraps = beside == 0 or (beside < inside and len(_folders_in(names, deepest)) > 1)
    return deepest if wraps else place
