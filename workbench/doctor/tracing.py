"""Watches a model run, for the lines of its source that a tracer stumbles on."""

import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from workbench.inputs import Batch
from workbench.models.loading import TaskModule, tensors
from workbench.models.repairs import CastBools, call_forward, intercept_functions

NOT_THE_MODEL = (Path(torch.__file__).parent, Path(__file__).parent.parent)
TO_PYTHON = {"__bool__", "__int__", "__index__", "__float__", "__len__", "item", "tolist", "numpy", "unbind"}


def source_line() -> str:
    """Return the innermost line of the model's own code that is running now."""
    for frame, number in traceback.walk_stack(None):
        name = frame.f_code.co_filename
        if not any(map(Path(name).is_relative_to, NOT_THE_MODEL)):
            # cloudpickle drops the file's name from code that was typed in a notebook
            return f"line {number} of its cell" if name == "<dynamic-code>" else f"{name}:{number}"
    return ""


class ModuleTracker:
    """Tracks which submodule is running, through forward hooks."""

    def __init__(self, module: TaskModule) -> None:
        self.paths = [""]
        for name, part in module.model.named_modules():
            part.register_forward_pre_hook(lambda *_, name=name: self.paths.append(name))
            part.register_forward_hook(self._leave, always_call=True)

    def _leave(self, *_: Any) -> None:
        self.paths.pop()

    def place(self) -> str:
        return ", ".join(filter(None, (self.paths[-1], source_line())))


def custom_functions(module: TaskModule, batch: Batch) -> dict[str, str]:
    """Return each autograd.Function that is called, with the place of its first call."""
    tracker = ModuleTracker(module)
    found: dict[str, str] = {}

    def note(function: Any, *args: Any, **named: Any) -> Any:
        found.setdefault(function.__name__, tracker.place())
        return call_forward(function, *args, **named)

    with intercept_functions(note):
        module.run(batch)
    return found


def bool_fills(module: TaskModule, batch: Batch) -> dict[str, str]:
    """Return each operator that is given a bool to fill with, with the place of its first call."""
    tracker = ModuleTracker(module)
    found: dict[str, str] = {}
    with CastBools(lambda name: found.setdefault(name, tracker.place())):
        module.run(batch)
    return found


def frozen_line(module: TaskModule, right: Batch, wrong: Batch) -> str | None:
    """Return the first line where a tensor gives Python different values on the two inputs, which a trace freezes."""
    tracker = ModuleTracker(module)

    def conversions(batch: Batch) -> list[tuple[str, Any]]:
        seen = []

        class Watch(TorchFunctionMode):
            def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                result = func(*args, **kwargs or {})
                name = getattr(func, "__name__", "")
                if name in TO_PYTHON:
                    seen.append((tracker.place(), len(result) if name == "unbind" else repr(result)))
                return result

        def run(*inputs: torch.Tensor) -> torch.Tensor:
            with Watch():
                return module(**dict(zip(batch, inputs, strict=True)))

        with suppress(Exception), torch.no_grad():  # while tracing, sizes are tensors too
            torch.jit._get_trace_graph(run, tuple(tensors(batch).values()))
        return seen

    pairs = zip(conversions(right), conversions(wrong), strict=False)
    return next((ours[0] for ours, theirs in pairs if ours != theirs), None)
