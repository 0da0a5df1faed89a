"""Tries a student's code in a worker. An error does not stop the notebook, and PyTorch's memory comes back."""

from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

from workbench.lessons.telling import Verdict
from workbench.worker import Failed, Worker


def apart(work: Callable[..., Any], *inputs: Any) -> Any:
    with closing(Worker(1)) as worker:
        return worker.call("operator:call", work, *inputs)


def attempt(work: Callable[..., Any], *inputs: Any) -> Verdict:
    """Whether work(*inputs) raises, and what it returns if that is a text."""
    return attempt_each(lambda _: work(*inputs), [None])[None]


def attempt_each(work: Callable[[Any], Any], cases: Iterable[Any]) -> dict[Any, Verdict]:
    def one(case: Any) -> tuple[str, bool]:
        try:
            result = work(case)
        except Exception as error:
            lines = [line[:240] for line in str(error).strip().splitlines() if line.strip()]
            cause = [line for line in lines[1:] if "Error: " in line][-1:]  # TorchScript puts it below a listing
            return "\n".join([f"It fails with {type(error).__name__}:", *lines[:1], *cause]), False
        return result if isinstance(result, str) else "It works.", True

    cases = list(cases)
    try:
        outcomes = apart(lambda: list(map(one, cases)))
    except Failed as failure:
        outcomes = [(str(failure), False)] * len(cases)
    return {case: Verdict(*outcome) for case, outcome in zip(cases, outcomes, strict=True)}
