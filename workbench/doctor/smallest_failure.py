"""Narrows a failed export to the smallest submodule that still fails, by running the script that shows it."""

import ast
from contextlib import ExitStack
from typing import Any

import torch

from workbench.core import Source, report
from workbench.inputs import Batch
from workbench.models.loading import TaskModule
from workbench.tasks import Task

SCRIPT = """import io
import torch

class Part(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.part = model.get_submodule({path!r})

    def forward(self, *x):
        result = self.part({arguments})
        return [y for y in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(y)][0]

module = Part().eval()
inputs = ({inputs})
with torch.no_grad():
    {attempt}
"""
Failure = tuple[str, str, Exception]


def find(module: TaskModule, batch: Batch, attempt: str) -> Failure | None:
    """Return the smallest failing submodule's path, its script and its error, or None if a plain export works."""
    scripts: dict[str, str | None] = {}
    with ExitStack() as hooks:
        for path, part in module.model.named_modules():

            def note(_: Any, args: Any, named: Any, path: str = path) -> None:
                scripts.setdefault(path, _script(path, args, named, attempt))

            hooks.enter_context(part.register_forward_pre_hook(note, with_kwargs=True))
        module.run(batch)

    def parent(path: str) -> str:
        """Return the nearest ancestor that is called, which a list of layers is not."""
        above = path.rpartition(".")[0]
        return above if not above or scripts.get(above) else parent(above)

    def failure(path: str) -> Failure | None:
        report(path or "the whole model")
        try:
            exec(scripts[path] or "", {"model": module.model, "__name__": "report"})
        except Exception as error:
            return path, scripts[path] or "", error
        return None

    def smallest(path: str, found: Failure | None) -> Failure | None:
        for child in [other for other in scripts if other and scripts[other] and parent(other) == path]:
            inner = failure(child)
            if inner and (found is None or type(inner[2]) is type(found[2])):
                return smallest(child, inner)
        return found

    return smallest("", failure("") if scripts.get("") else None)


def _script(path: str, args: Any, named: dict[str, Any], attempt: str) -> str | None:
    """Return a script that exports the submodule on made-up tensors, or None if an argument cannot be written down."""
    inputs: list[str] = []

    def write(value: Any) -> str:
        if isinstance(value, torch.Tensor):
            maker = "rand" if value.is_floating_point() else "ones"
            inputs.append(f"torch.{maker}({list(value.shape)}, dtype={value.dtype}),")
            return f"x[{len(inputs) - 1}]"
        if isinstance(value, tuple | list):
            return f"({''.join(f'{write(item)}, ' for item in value)})"
        return repr(ast.literal_eval(repr(value)))

    try:
        arguments = [*map(write, args), *(f"{name}={write(value)}" for name, value in named.items())]
    except (ValueError, SyntaxError):
        return None
    if not inputs or not all(name.isidentifier() for name in named):
        return None
    return SCRIPT.format(path=path, arguments=", ".join(arguments), inputs=" ".join(inputs), attempt=attempt)


def loading_code(model: Source, task: Task) -> str:
    """Return the lines that give the script its `model`."""
    if not model.on_disk:
        return f"# Define `model` first: your {model.name!r}.\n"
    loader = f"transformers.{task.head.auto_class}.from_pretrained({model.name!r}, attn_implementation='eager')"
    return f"import transformers\nmodel = {loader}\nmodel.config.use_cache = False\n\n"
