"""Checks the example inputs that came with a live module, before anything is exported with them."""

from workbench.core import Fault, Finding
from workbench.inputs import MASK
from workbench.inputs.tokens import hides_the_start, too_long
from workbench.models.loading import TaskModule

BY_NAME = "Give example_inputs as a dict, so that each tensor is bound by name."


def check_example(module: TaskModule) -> list[Finding]:
    """Return warnings about the example, or raise a Fault if the module itself fails on it."""
    example = module.example()
    findings = []
    if hides_the_start(example):
        message = "The attention mask hides the start of the text, or all of it, as token types would."
        fix = BY_NAME
        if module.by_position:
            fix = f"By position the order is {', '.join(module.by_position)}. {BY_NAME}"
        findings.append(Finding.warning("input-mismatch", message, fix, MASK))
    try:
        module.run(example)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        excess = too_long(example, getattr(module.model, "config", None))
        if excess:
            raise Fault("input-mismatch", excess, "Tokenize with truncation=True.") from error
        rows = getattr(getattr(module.model, "config", None), "vocab_size", None)
        if rows and "input_ids" in example and example["input_ids"].max() >= rows:
            highest = example["input_ids"].max()
            message = f"The example holds the token id {highest}, which is beyond the embedding table of {rows} rows."
            fix = "Use the model's own tokenizer, or resize its embeddings."
            raise Fault("config-mismatch", message, fix) from error
        message = f"The module itself fails on its example: {error}"
        raise Fault("input-mismatch", message, f"Check the shapes and types. {BY_NAME}") from error
    return findings
