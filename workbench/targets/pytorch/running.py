"""Runs a loaded PyTorch export: plainly, under the profiler, or keeping all that it computes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from workbench.inputs import Batch, Runner
from workbench.tasks.modules import first_tensor

CALLS = 5


def runner(call: Callable[..., Any], names: list[str]) -> Runner:
    def run(batch: Batch) -> np.ndarray:
        # TorchScript's optimiser would compile again for each new shape, and gains nothing on a CPU.
        with torch.no_grad(), torch.jit.optimized_execution(False):
            return first_tensor(call(*(torch.tensor(batch[name]) for name in names))).numpy()

    return run


def time_operators(run: Runner, batch: Batch) -> dict[str, float]:
    run(batch)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(CALLS):
            run(batch)
    operators = [event for event in profile.key_averages() if "::" in event.key]
    return {event.key: event.self_cpu_time_total / 1000 / CALLS for event in operators}


def intermediates(run: Runner, batch: Batch) -> list[np.ndarray]:
    seen: list[torch.Tensor] = []

    class RecordOutputs(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **kwargs or {})
            seen.extend(x.clone() for x in tree_leaves(result) if torch.is_tensor(x) and x.dtype == torch.float32)
            return result

    with RecordOutputs():
        run(batch)
    return [tensor.numpy() for tensor in seen]
