"""Reads labels as people write them: ids or names in any case, scores, and lists."""

import ast
import re
from collections.abc import Mapping, Sequence

NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
TAG = re.compile(r"O|[BIESLU]-\S*")
ITEM = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|-?\d+""")
MAX_OFFERED = 100
MOODS = {
    -1: ("negative", "neg", "bad", "sad", "unhappy", "dislike", "poor", "rotten"),
    0: ("neutral", "neu", "mixed"),
    1: ("positive", "pos", "good", "happy", "like", "great", "fresh"),
}


class BadLabel(Exception):
    """The message follows the words "Line 3 of data.csv has"."""

    def __init__(self, index: int, message: str) -> None:
        super().__init__(message)
        self.index = index


def items(cell: str) -> list[str] | None:
    """Return the items of a list as JSON, Python or NumPy writes it, or None if the cell holds no list."""
    if cell[:1] + cell[-1:] != "[]" or ITEM.sub("", cell[1:-1]).strip(", \n"):
        return None
    try:
        return [str(ast.literal_eval(item)) for item in ITEM.findall(cell)]
    except (ValueError, SyntaxError):
        return None


def _key(label: str) -> str:
    """Return a label in normal form, so that 1, 1.0 and 1E+00 are the same label."""
    label = label.strip().casefold()
    return f"{float(label.replace(',', '.')):.15g}" if NUMBER.fullmatch(label) else label


def _lookup(values: Sequence[str], names: Sequence[str], mapping: Mapping[str, str]) -> dict[str, int | None]:
    """Return each value's class id or None. Numbers count as label names if they all are, and otherwise as ids."""
    by_name, by_id = {_key(name): index for index, name in enumerate(names)}, {str(i): i for i in range(len(names))}
    given = {_key(value): _key(target) for value, target in mapping.items()}
    keys = {value: given.get(_key(value), _key(value)) for value in dict.fromkeys(values)}
    numbers = {key for key in keys.values() if key.isdigit()}
    known = by_id | by_name if numbers <= by_name.keys() else by_name | by_id
    return {value: known.get(key) for value, key in keys.items()}


def is_left_out(value: str, mapping: Mapping[str, str | None]) -> bool:
    """Return whether the user has mapped this label to None."""
    return any(target is None and _key(label) == _key(value) for label, target in mapping.items())


def offer(values: Sequence[str], names: Sequence[str], mapping: Mapping[str, str | None]) -> dict[str, str | None]:
    """Return the model's name for each of the file's labels, or a suggestion where the labels are not the model's."""
    found = _lookup(values, names, {label: target for label, target in mapping.items() if target is not None})
    distinct = {_key(value): value for value in found}
    order = sorted(distinct, key=lambda key: (float(key) if NUMBER.fullmatch(key) else 0, key))
    if len(order) > MAX_OFFERED:
        return {}
    if None in found.values() and not mapping:
        return {distinct[key]: name for key, name in zip(order, _suggestions(order, names, found), strict=True)}
    known = {
        value: None if index is None or is_left_out(value, mapping) else names[index] for value, index in found.items()
    }
    return {distinct[key]: known[distinct[key]] for key in order}


def _suggestions(keys: list[str], names: Sequence[str], found: Mapping[str, int | None]) -> list[str | None]:
    """Return a name for each of the file's sorted labels, where their meaning or their order gives a reason for one."""
    by_mood = {mood: name for name in names for mood, words in MOODS.items() if _key(name) in words}
    if all(map(NUMBER.fullmatch, keys)) and len(keys) > 1 and {-1, 1} <= by_mood.keys():  # ratings, low to high
        middle = (float(keys[0]) + float(keys[-1])) / 2
        return [by_mood.get((float(key) > middle) - (float(key) < middle)) for key in keys]
    if len(keys) == len(names) and all(re.fullmatch(r"label_\d+", _key(name)) for name in names):
        return list(names)  # most training code numbers the labels in sorted order
    exact = {_key(value): names[index] for value, index in found.items() if index is not None and not value.isdigit()}
    return [exact.get(key) or next((by_mood.get(x) for x in MOODS if key in MOODS[x]), None) for key in keys]


def ids(values: Sequence[str], names: Sequence[str], mapping: Mapping[str, str]) -> list[int]:
    found = _lookup(values, names, mapping)
    if unknown := [value for value, index in found.items() if index is None]:
        guess = offer(values, names, mapping)
        choices = ", ".join(f"{index} or {name}" for index, name in enumerate(names[:12]))
        fix = f"Use {choices}, or map your labels to those under Data, with labels= or with --labels."
        if any(guess.values()) and not mapping:
            fix += f" A likely mapping is labels={guess}, where None leaves a label's rows out."
        raise BadLabel(values.index(unknown[0]), f"the label {unknown[0][:60]!r}, which the model does not know. {fix}")
    return [found[value] or 0 for value in values]


def scores(cells: Sequence[str]) -> list[float]:
    commas = [index for index, cell in enumerate(cells) if "," in cell]
    if len(commas) < len(cells) and commas and all(re.fullmatch(r"[1-9]\d{0,2},\d{3}", cells[i]) for i in commas):
        raise BadLabel(commas[0], f"the score {cells[commas[0]]}, whose comma may mark thousands. Write it without.")
    for index, cell in enumerate(cells):
        if not NUMBER.fullmatch(cell) or abs(float(cell.replace(",", "."))) > 1e30:
            raise BadLabel(index, f"the score {cell[:60]!r}, which is no number. Give one, or choose another column.")
    return [float(cell.replace(",", ".")) for cell in cells]
