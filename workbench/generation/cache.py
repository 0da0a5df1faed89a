"""Which models get a key-value cache. It keeps what each layer has computed of the text so far."""

import re

from workbench.checkpoints import Config, saved_config
from workbench.core import Finding, Recipe, Source, WorkbenchError
from workbench.tasks import Task

DECODERS = ("gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma3_text")


def is_wanted(recipe: Recipe) -> bool:
    return bool(recipe.kv_cache)


def obstacle(config: Config, task: Task) -> str | None:
    """Return why a model with this config cannot be exported with a cache, or None if it can."""
    if not task.head.writes_text:
        return "Only a language model that writes text has a key-value cache."
    if config.get("model_type") not in DECODERS:
        return f"The cache is built for {', '.join(DECODERS)}, and this is a {config.get('model_type')} model."
    if re.search("'(dynamic|longrope)'", str((config.get("rope_parameters"), config.get("rope_scaling")))):
        return "This model's rotary positions change with the length of the text, so cached keys would go stale."
    return None


def with_default(recipe: Recipe, model: Source, task: Task) -> Recipe:
    """Return the recipe with a cache wherever one can be had, unless the user has chosen."""
    if task.head.writes_answers:  # its decoder always has a cache, and there is nothing to choose
        return recipe.model_copy(update={"kv_cache": False})
    if recipe.kv_cache is not None:
        return recipe
    possible = recipe.is_onnx_at_any_shape and not model.is_graph and not obstacle(saved_config(model.folder), task)
    return recipe.model_copy(update={"kv_cache": possible})


def without_idle_choice(recipe: Recipe, task: Task) -> Recipe:
    """Return the recipe as a user would write it: only a model that writes has anything to choose."""
    return recipe if task.head.writes_text else recipe.model_copy(update={"kv_cache": None})


def review(recipe: Recipe, model: Source, task: Task) -> list[Finding]:
    """Refuse a cache that cannot be had, and return a note for a language model that must do without."""
    reason = obstacle(saved_config(model.folder), task)
    if reason and is_wanted(recipe):
        raise WorkbenchError(f"{reason} Leave kv_cache out.")
    if reason and task.head.writes_text and not model.is_graph:
        return [Finding.info("no-cache", f"{reason} So this file reads the whole text again for each token it writes.")]
    return []
