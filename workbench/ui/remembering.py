"""Brings back the controls, the model and the data as the user left them."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from traitlets import TraitError

from workbench.pipeline.settings import Settings
from workbench.ui.choices import Choices
from workbench.ui.widgets import on_change

READING: dict[str, type] = {"columns": dict, "labels": dict, "sheet": str, "header_row": int, "encoding": str}
"""How one file is read for one model, with the type that each setting is stored as."""
PER_MODEL = {"data": str, "calibration": str, "task": str, "tokenizer": str, "prefix": str} | READING
ALL = {"model": str, "batch_size": int, "length": int, "threads": int} | PER_MODEL
"""Trust is left out, so that no file in a workspace can grant it."""


def remember_controls(choices: Choices, controls: Mapping[str, Any]) -> None:
    """Set each control to its stored value, in this order, and store every later change."""

    def store(name: str) -> None:
        choices.put("controls", name, _listed(controls[name].value))

    for name, control in controls.items():
        stored = choices.get("controls", name, _listed(control.value))
        with suppress(TraitError, TypeError):  # it may not be on offer, which for a tuple raises the second
            control.value = tuple(stored) if isinstance(stored, list) else stored
    for name, control in controls.items():
        on_change(partial(store, name), control)


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


class RememberedSettings:
    """A cell gets its earlier choices back only if it gives the same arguments, so what Python says always wins."""

    def __init__(self, choices: Choices, settings: Settings) -> None:
        self._choices = choices
        self._settings = settings
        given = _plain(settings, ALL)
        self._cell = json.dumps(given) if len(given) == len(ALL) else None
        if self._cell:
            _restore(settings, choices.get("cells", self._cell, {}), ALL)
        self._used = {_name(settings.model): replace(settings)}
        """The settings of each model that this kernel has used. Their data may be an object, which no file holds."""

    def store(self, for_model: bool = True) -> None:
        settings = self._settings
        if self._cell:
            self._choices.put("cells", self._cell, _plain(settings, ALL))
        if for_model:
            self._used[_name(settings.model)] = replace(settings)
        if for_model and isinstance(settings.model, str):
            self._choices.put("models", settings.model, _plain(settings, PER_MODEL))

    def change_model(self, model: Any) -> None:
        """Give the model the data that it last had. A new one keeps the present files, to be read afresh."""
        settings = self._settings
        settings.model = model
        settings.prefix = None
        forget_reading(settings)
        earlier = self._used.get(_name(model))
        if earlier:
            for name in PER_MODEL:
                setattr(settings, name, getattr(earlier, name))
        else:
            _restore(settings, self._choices.get("models", _name(model), {}), PER_MODEL)


def forget_reading(settings: Settings) -> None:
    for name in READING:
        setattr(settings, name, None)


def _name(model: Any) -> str:
    return model if isinstance(model, str) else "<module>"


def _plain(settings: Settings, kinds: dict[str, type]) -> dict[str, Any]:
    """Return those of these settings that JSON can hold."""
    plain = {}
    for name, kind in kinds.items():
        value = getattr(settings, name)
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif kind is dict and isinstance(value, Mapping):
            value = {str(key): None if each is None else str(each) for key, each in value.items()}
        if value is None or isinstance(value, kind):
            plain[name] = value
    return plain


def _restore(settings: Settings, stored: dict[str, Any], kinds: dict[str, type]) -> None:
    for name, kind in kinds.items():
        may_be_none = name not in ("model", "batch_size")
        if name in stored and (isinstance(stored[name], kind) or (may_be_none and stored[name] is None)):
            setattr(settings, name, stored[name])
