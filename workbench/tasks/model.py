"""Loads a checkpoint, and gives it the one shape that every stage sees."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import transformers.masking_utils  # with the next three, the slow part of loading any model: paid while preloading
import transformers.modeling_layers
import transformers.modeling_utils
import transformers.models.auto.modeling_auto

from workbench.compress.prune import checkpoint
from workbench.run import Fault
from workbench.tasks import TASKS
from workbench.tasks.encode import padding_id
from workbench.tasks.tokens import Batch


class Module(torch.nn.Module):
    """Takes named inputs and gives the task's output. Inputs by position are bound to their names first."""

    def __init__(self, model: Any, output: str, names: Sequence[str] = ()) -> None:
        super().__init__()
        self.model, self.output, self.names = model, output, list(names)
        self.eval()

    def forward(self, *inputs: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=False)), **named)[self.output]

    def run(self, batch: Batch) -> np.ndarray:
        with torch.no_grad():
            return self(**tensors(batch)).numpy()


def tensors(batch: Batch) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in batch.items()}


def load(folder: Path, task: str, attention: str | None = "eager") -> Module:
    """Float32 weights, mapped from the file. Eager attention exports as plain products that can be fused again."""
    auto = getattr(transformers, TASKS[task].auto_class)
    options = {"dtype": torch.float32, "attn_implementation": attention, "trust_remote_code": False}
    if checkpoint.is_pruned(folder):
        model = checkpoint.load(folder, attention)
    else:
        model, report = auto.from_pretrained(
            folder, weights_only=True, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
        random = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
        if random:
            raise Fault(
                "config-mismatch",
                f"{len(random)} tensors that the config asks for are absent from the weights or have another shape, "
                f"and would be left random: {', '.join(random[:5])}.",
                f"Use the config.json that was saved with these weights, and a model fine-tuned for {task}.",
                str(folder),
            )
    if getattr(model.config, "pad_token_id", 0) is None:  # GPT-2 finds each row's last token by it
        model.config.pad_token_id = padding_id(model.config)
    model.config.use_cache, model.config.return_dict = False, True
    return Module(model.requires_grad_(False), TASKS[task].output)
