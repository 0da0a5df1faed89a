"""The settings of a sentence-transformers folder that are applied. Any other is refused, as it may change answers."""

from collections.abc import Iterator
from typing import Any

from workbench.checkpoints.config import ADDED_HERE, POOLING, Config, encoder_step
from workbench.core import WorkbenchError

APPLIED = {
    "max_seq_length", "do_lower_case", "transformer_task", "modality_config", "module_output_name",
    "processing_kwargs", "query_length", "document_length",
}  # fmt: skip
HARMLESS = {"unpad_inputs", "backend"}
TEXT_OPTIONS = {"max_length", "add_special_tokens", "padding", "truncation"}
SIZE_OPTIONS = {"max_length", "padding", "truncation", "restore_suffix"}
AS_MODULE = "Load it with sentence-transformers, and give it as a module with example_inputs."


def require_applied(config: Config, model: str) -> None:
    """Raise a WorkbenchError that names the first step or setting that the export would not follow."""
    for step in config.get(POOLING, ()):
        if not step["type"].startswith("sentence_transformers."):
            raise WorkbenchError(f"{model} has the step {step['type']}, whose code is never run here. {AS_MODULE}")
    for setting in _not_applied(encoder_step(config)):
        raise WorkbenchError(f"{model} has the setting {setting}, which is not applied here. {AS_MODULE}")


def _not_applied(step: dict[str, Any]) -> Iterator[str]:
    known = {*APPLIED, *HARMLESS, *ADDED_HERE}
    yield from (name for name, value in step.items() if value and name not in known)
    for modality in ("text", "message"):
        call = step.get("modality_config", {}).get(modality)
        if call and (call["method"] != "forward" or call["method_output_name"] not in ("last_hidden_state", "logits")):
            yield f"modality_config.{modality}, which reads {call['method_output_name']} of {call['method']}()"
    processing = step.get("processing_kwargs", {})
    text = processing.get("text", {})
    yield from (f"processing_kwargs.common.{name}" for name in processing.get("common", {}))
    yield from (f"processing_kwargs.text.{name}" for name in text.keys() - TEXT_OPTIONS)
    yield from (
        f"processing_kwargs.chat_template.{x}" for x in processing.get("chat_template", {}).keys() & SIZE_OPTIONS
    )
    if text.get("truncation", True) not in (True, "longest_first"):
        yield "processing_kwargs.text.truncation"
