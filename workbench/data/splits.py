"""Recognises the names of a data set's splits, such as train and test, and chooses the one to read."""

import re
from collections.abc import Collection

KINDS = {"test": "test|testing", "validation": "validation|valid|val|dev|eval|evaluation", "train": "train|training"}
"""The words for each kind of split, with the best kind to score on first."""


def kind_of(name: str) -> str | None:
    """Return the kind of split that a name such as Testing, seg_train or val2017 stands for, or None."""
    for kind, words in KINDS.items():
        if re.fullmatch(rf"([a-z]+[ _-])?({words})[ _-]?(set|data|images|split|\d+)?", name.casefold()):
            return kind
    return None


def is_plain(name: str) -> bool:
    """Return whether a name is a split's word alone, such as test, and so cannot be a column's."""
    return bool(re.fullmatch("|".join(KINDS.values()), name.casefold()))


def among(names: Collection[str]) -> list[str]:
    """Return those of the names that are splits. There must be two kinds, since a class may be called train too."""
    found = [name for name in names if kind_of(name)]
    return found if len(set(map(kind_of, found))) > 1 else []


def usual(names: Collection[str], role: str) -> str | None:
    """Return the split that is read for "evaluation" or "calibration" if the user names none."""
    order = reversed(KINDS) if role == "calibration" else KINDS
    return next((name for kind in order for name in names if kind_of(name) == kind), None)


def for_training(names: Collection[str], scored: str) -> str | None:
    """Return the training split, if there is one besides the split that is scored."""
    return next((name for name in among(names) if kind_of(name) == "train" and name != scored), None)
