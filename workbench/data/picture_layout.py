"""Finds where a folder keeps its pictures: below which wrapping folders, in which split and in which class."""

from dataclasses import dataclass

from workbench.core import WorkbenchError
from workbench.core.folders import Folder
from workbench.data import ReadOptions, splits
from workbench.inputs.picture_files import PICTURE


@dataclass
class Layout:
    place: str
    """The subfolder that is read, with a closing slash, or "" for the whole folder."""
    names: list[str]
    """The pictures in it."""
    splits: list[str]
    """The folder's splits, with the one that is read first."""
    notes: list[str]

    def subfolders(self) -> dict[str, str]:
        """Return the subfolder of each picture that lies in one."""
        paths = {name: name.removeprefix(self.place).split("/") for name in self.names}
        return {name: path[0] for name, path in paths.items() if len(path) > 1}


def find(folder: Folder, options: ReadOptions) -> Layout:
    pictures = [name for name in folder.files if PICTURE.search(name)]
    if not pictures:
        raise WorkbenchError(f"{folder.name} holds no pictures. Give a folder of JPEG or PNG files.")
    place = _unwrapped(pictures, "")
    found = splits.among(_folders_in(pictures, place))
    notes = []
    expected = [f"{place}{split}/" for split in found] or [place]
    outside = [name for name in pictures if not name.startswith(tuple(expected))]
    if found:
        asked = [split for split in found if split.casefold() == (options.sheet or "").casefold()]
        chosen = asked[0] if asked else splits.usual(found, options.role)
        if not asked:
            notes.append(f"{folder.name} holds {', '.join(found)}, of which {chosen} was read. sheet= chooses another.")
        found.sort(key=lambda split: split != chosen)
        place = f"{place}{chosen}/"
        inner = _unwrapped(pictures, place)
        if _folders_in(pictures, inner):  # otherwise the split's only subfolder is its only class
            outside += [name for name in _below(pictures, place) if not name.startswith(inner)]
            place = inner
    if outside:
        notes.append(f"{len(outside):,} pictures lie apart from the others and were skipped, such as {outside[0]!r}.")
    return Layout(place, _below(pictures, place), found, notes)


def _below(pictures: list[str], place: str) -> list[str]:
    return [name for name in pictures if name.startswith(place)]


def _folders_in(pictures: list[str], place: str) -> list[str]:
    paths = (name.removeprefix(place).split("/") for name in _below(pictures, place))
    return sorted({path[0] for path in paths if len(path) > 1})


def _unwrapped(pictures: list[str], place: str) -> str:
    """Go down through folders that only wrap the data. A README's picture may lie beside one that holds classes."""
    folders = _folders_in(pictures, place)
    if len(folders) != 1:
        return place
    inner = f"{place}{folders[0]}/"
    inside = len(_below(pictures, inner))
    beside = len(_below(pictures, place)) - inside
    deepest = _unwrapped(pictures, inner)
    wraps = beside == 0 or (beside < inside and len(_folders_in(pictures, deepest)) > 1)
    return deepest if wraps else place
