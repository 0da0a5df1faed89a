"""Checks the example inputs that came with a live module, before anything is exported with them."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from workbench.run import Fault, Finding
from workbench.tasks.model import Module

BY_NAME = "Give example_inputs as a dict, so that each tensor is bound by name."


def check_example(module: Module) -> list[Finding]:
    example, findings = module.example(), []
    mask = example.get("attention_mask")
    if mask is not None and mask.ndim == 2 and mask.dtype.kind in "iub":
        types = example.get("token_type_ids")
        if not mask.any(1).all() or (types is not None and types[:, 0].all() and not mask[:, 0].any()):
            message = "The attention mask hides the start of the text, or all of it, as token types would."
            fix = f"By position the order is {', '.join(module.by_position)}. " * bool(module.by_position) + BY_NAME
            findings.append(
                Finding(code="input-mismatch", severity="warning", message=message, fix=fix, where="attention_mask")
            )

    results: list[Any] = []
    try:
        with module.model.register_forward_hook(lambda _, __, result: results.append(result)):
            module.run(example)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        positions = getattr(getattr(module.model, "config", None), "max_position_embeddings", None)
        message, fix = f"The module itself fails on its example: {error}", f"Check the shapes and types. {BY_NAME}"
        if positions and "input_ids" in example and (length := example["input_ids"].shape[-1]) >= positions - 1:
            message = f"The example has {length} tokens, more than the position table of {positions} rows holds."
            fix = "Tokenize with truncation=True."
        raise Fault("input-mismatch", message, fix) from error
    if (count := sum(map(torch.is_tensor, tree_leaves(results)))) > 1:
        message = f"The module returns {count} tensors. The first is the one that is exported and checked."
        findings.append(Finding(code="data", severity="info", message=message))
    return findings
