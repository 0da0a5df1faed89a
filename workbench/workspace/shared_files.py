"""A model's files as other people get them, without the paths and the example inputs that libraries leave in them."""

import json
import re
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from workbench.targets.pytorch import cleaning
from workbench.workspace.paths import is_absolute, last_part, without_paths

SETTINGS = re.compile(r".*config.*\.json")
"""Other JSON files are vocabularies, whose tokens may look like paths."""
PATH_KEY = re.compile(r"(^|[_.])(path|file|dir|folder|checkpoint|model|name|source)(_|$)")
LOADED_FROM = re.compile(r"_?name_or_path|.*_file")
"""Settings that say where a file once was. A loader fills them in again, and would be misled by a shortened one."""
ANSWER_KEYS = ("id2label", "label2id", "prompts", "prompt", "chat_template", "source_prefix")
"""Settings that are part of the model's questions and answers, whatever they look like."""


def shared_file(path: Path, scratch: Path) -> Path:
    """Return the file itself if it holds nothing private, and otherwise a clean copy of it under `scratch`."""
    if SETTINGS.fullmatch(path.name):
        write_clean_copy = _clean_settings
    elif path.suffix in (".pt", ".pt2") and zipfile.is_zipfile(path):
        write_clean_copy = cleaning.write_clean_copy
    elif path.suffix == ".onnx":
        write_clean_copy = _clean_graph
    else:
        return path
    copy = Path(tempfile.mkdtemp(dir=scratch), path.name)
    return copy if write_clean_copy(path, copy) else path


def _clean_settings(path: Path, out: Path) -> bool:
    try:
        settings = json.loads(path.read_bytes())
    except ValueError:  # no loader reads it either
        return False
    cleaned = _clean_setting("", settings)
    out.write_text(json.dumps(cleaned, indent=2), encoding="utf-8")
    return json.dumps(cleaned) != json.dumps(settings)  # as text, because NaN does not equal itself


def _clean_setting(key: str, value: Any) -> Any:
    if key in ANSWER_KEYS:
        return value
    if isinstance(value, dict):
        return {name: _clean_setting(name, x) for name, x in value.items() if not _says_where_it_was(name, x)}
    if isinstance(value, list):
        return [_clean_setting(key, x) for x in value]
    if not isinstance(value, str):
        return value
    return last_part(value) if PATH_KEY.search(key) and is_absolute(value) else without_paths(value)


def _says_where_it_was(key: str, value: Any) -> bool:
    return bool(LOADED_FROM.fullmatch(key)) and isinstance(value, str) and (is_absolute(value) or value[:2] == "..")


def _clean_graph(path: Path, out: Path) -> bool:
    """Shorten the paths in an ONNX file's notes, where exporters keep stack traces and the model's folder."""
    import onnx

    outline = path.with_name("graph.onnx")  # it has the same notes and no weights, so it is quick to read
    if outline.exists() and not _clean_notes(onnx.load(outline, load_external_data=False)):
        return False
    model = onnx.load(path, load_external_data=False)
    changed = _clean_notes(model)
    out.write_bytes(model.SerializeToString())
    return changed


def _clean_notes(message: Any) -> bool:
    """Clean the doc string and the metadata of a part of a graph, and of all in it. Return whether any changed."""
    changed = False
    doc_string = without_paths(message.doc_string, any_root=True)
    if doc_string != message.doc_string:
        message.doc_string = doc_string
        changed = True
    for entry in getattr(message, "metadata_props", ()):
        is_trace = entry.key.endswith("stack_trace")
        value = without_paths(entry.value, any_root=True) if is_trace else _clean_setting(entry.key, entry.value)
        changed |= value != entry.value
        entry.value = value
    for part in _parts_of(message):
        changed |= _clean_notes(part)
    return changed


def _parts_of(message: Any) -> list[Any]:
    """Return the messages in a protocol buffer that can have notes, without touching a tensor's values."""
    parts = []
    for field in message.DESCRIPTOR.fields:
        if field.message_type and "doc_string" in field.message_type.fields_by_name:
            value = getattr(message, field.name)
            if not hasattr(value, "DESCRIPTOR"):
                parts += value
            elif message.HasField(field.name):
                parts.append(value)
    return parts
