"""Merges a LoRA or other PEFT adapter into its base model, which gives an ordinary checkpoint.

Whatever neither of the two holds is first set to NaN. Any that is left after the merge would have been random.
"""

import inspect
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from workbench.checkpoints.config import ADAPTER, Config, has_tokenizer
from workbench.core import Source, WorkbenchError
from workbench.models.fingerprints import model_files

WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
AUTO_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "FEATURE_EXTRACTION": "AutoModel",
}
LAST_LAYER = re.compile(r"\.(classifier|score|classifier\.out_proj|classification_head\.out_proj)\.weight$")
WRITTEN_ANEW = re.compile(r"config\.json|adapter_.*|[^/]*\.(index\.json|safetensors|bin)")
TOKENIZER_FILE = re.compile(r".*(token|vocab|merges|template).*|.*\.(model|spm|codes)")
TOLERANCE = 1e-3


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER).exists()


def _settings(adapter: Source) -> Config:
    try:
        return dict(json.loads((adapter.folder / ADAPTER).read_bytes()))
    except (ValueError, TypeError) as error:
        raise WorkbenchError(f"The {ADAPTER} of {adapter.name} cannot be read ({error}). Save it again.") from None


def base_name(adapter: Source) -> str:
    """Return the name of the base model. As in transformers, a whole model in the adapter's own folder comes first."""
    folder = adapter.folder
    own_weights = [*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")]
    if own_weights and (folder / "config.json").exists():
        return str(folder)
    settings = _settings(adapter)
    name = settings.get("base_model_name_or_path")
    if not name:
        fix = f"Write its Hub name or its folder into {ADAPTER}, as base_model_name_or_path."
        raise WorkbenchError(f"The adapter {adapter.name} does not say which model it was trained on. {fix}")
    for place in (Path(name).expanduser(), folder / name, folder.parent / name):
        if place.is_dir():
            return str(place)
    return f"{name}@{settings['revision']}" if settings.get("revision") else str(name)


def require_float(config: Config, name: str) -> None:
    if config.get("quantization_config"):
        raise WorkbenchError(f"{name} is quantized already, and an adapter is merged into float weights.")


def base_is_missing(adapter: Source, name: str, cause: WorkbenchError) -> WorkbenchError:
    return WorkbenchError(
        f"The adapter {adapter.name} needs its base model, {name}. {cause} "
        f"If its float checkpoint is elsewhere, write that place into {ADAPTER}, as base_model_name_or_path."
    )


def merge(adapter: Source, base: Source, out: Path) -> None:
    """Write the merged checkpoint to `out`, whole or not at all. It is called in a worker."""
    import torch

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as scratch, torch.no_grad():
        unmerged = _load_unmerged(adapter, base, Path(scratch, "base"))
        inputs = _probe(unmerged.get_base_model())
        expected = _first_output(unmerged, inputs)
        try:
            model = unmerged.merge_and_unload()
        except (AttributeError, NotImplementedError, ValueError) as error:
            raise _cannot_merge(adapter, str(error)) from error
        _require_complete(model, adapter, base)
        difference = float((_first_output(model, inputs) - expected).abs().max() / expected.abs().max().clamp(min=1))
        if not difference <= TOLERANCE:
            raise _cannot_merge(adapter, f"Once merged, its outputs are {difference:.2g} away from those before.")

        folder = Path(scratch, "merged")
        model.save_pretrained(folder)
        _copy_other_files(adapter, base, folder, is_bare=model is model.base_model)
        folder.rename(out)


def _cannot_merge(adapter: Source, cause: str) -> WorkbenchError:
    fix = "Load it with peft, and give that as a module with example_inputs."
    return WorkbenchError(f"The adapter {adapter.name} cannot be merged into its base model. {cause} {fix}")


def _load_unmerged(adapter: Source, base: Source, scratch: Path) -> Any:
    import peft

    if not any((adapter.folder / name).exists() for name in WEIGHTS):
        raise WorkbenchError(f"The adapter {adapter.name} has no {WEIGHTS[0]}. Save it again with save_pretrained().")
    config = peft.PeftConfig.from_pretrained(str(adapter.folder))
    if config.is_prompt_learning:
        raise _cannot_merge(adapter, "It is a learned prompt, which changes no weight.")
    weights = peft.load_peft_weights(str(adapter.folder), device="cpu")
    model = _load_base(adapter, _without_adapter(base, scratch), weights)

    mismatch = f"The adapter {adapter.name} does not fit {base.name}."
    fix = f"Write the model that it was trained on into {ADAPTER}, as base_model_name_or_path."
    try:
        config.inference_mode = True
        unmerged = peft.get_peft_model(model, config)
        report = unmerged.load_adapter(str(adapter.folder), "default", torch_device="cpu")
    except (RuntimeError, ValueError, KeyError) as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise WorkbenchError(f"{mismatch} {cause}. {fix}") from error
    copies = {"original_module", "modules_to_save"}  # peft saves a table that was resized and trained under these too
    unexpected = [name for name in report.unexpected_keys if copies.isdisjoint(name.split("."))]
    for names, what in ((unexpected, "have no place in it"), (report.missing_keys, "are missing")):
        if names:
            raise WorkbenchError(f"{mismatch} {len(names)} of its tensors {what}, such as {names[0]}. {fix}")
    return unmerged.eval()


def _without_adapter(base: Source, scratch: Path) -> Source:
    """Return a base model in a folder where transformers finds no adapter, which it would load by itself."""
    if not is_adapter(base.folder):
        return base
    if not (base.folder / "config.json").exists():
        raise WorkbenchError(f"The base model {base.name} is an adapter itself. Merge that one first, with peft.")
    shutil.copytree(base.folder, scratch, ignore=shutil.ignore_patterns("adapter_*", "checkpoint-*", ".*"))
    return base.model_copy(update={"folder": scratch})


def _load_base(adapter: Source, base: Source, weights: dict[str, Any]) -> Any:
    """Return the base model with the head and the vocabulary that the adapter was trained with."""
    import torch
    import transformers

    from workbench.checkpoints import read_config
    from workbench.models.own_code import require_stock
    from workbench.tasks import TEXT_CLASSIFICATION

    require_float(read_config(base.folder), base.name)
    require_stock(base, TEXT_CLASSIFICATION)
    config = transformers.AutoConfig.from_pretrained(base.folder, trust_remote_code=False)
    if (adapter.folder / "config.json").exists():
        own = json.loads((adapter.folder / "config.json").read_bytes())
        config.update({name: own[name] for name in ("label2id", "problem_type", "pad_token_id") if name in own})
        if "id2label" in own:
            config.id2label = {int(number): name for number, name in own["id2label"].items()}
    for name, weight in weights.items():
        if LAST_LAYER.search(name) and len(weight) != config.num_labels:
            config.num_labels = len(weight)

    options = {"dtype": torch.float32, "weights_only": True, "ignore_mismatched_sizes": True}
    model_class = _model_class(_settings(adapter), config)
    model, report = model_class.from_pretrained(base.folder, config=config, output_loading_info=True, **options)
    absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    if any(name.startswith("pooler.") for name in absent) and not any("pooler." in name for name in weights):
        model.pooler = None  # a bare encoder is often saved without it, and an embedder does not read it
    for name, parameter in model.named_parameters():
        if name in absent:
            parameter.fill_(torch.nan)
    _add_tokens(model, adapter, weights)
    return model


def _model_class(settings: Config, config: Any) -> Any:
    import transformers

    trained_as = (settings.get("auto_mapping") or {}).get("base_model_class")
    by_task = None if config.model_type == "whisper" else AUTO_CLASSES.get(settings.get("task_type") or "")
    name = by_task or trained_as or next(iter(config.architectures or ()), "AutoModel")
    if not (name in transformers.__all__ and re.search("Model|For[A-Z]", name)):
        raise WorkbenchError(f"The adapter was trained on a {name}, which transformers lacks. Give it as a module.")
    return getattr(transformers, name)


def _add_tokens(model: Any, adapter: Source, weights: dict[str, Any]) -> None:
    """Give the word table as many rows as the adapter's own copy has, or as its tokenizer needs."""
    import torch
    import transformers

    if not getattr(model.config, "vocab_size", None):
        return
    table = model.get_input_embeddings()
    path = next(name for name, layer in model.named_modules() if layer is table)
    stored = [len(x) for name, x in weights.items() if re.search(rf"\.{re.escape(path)}(\.base_layer)?\.weight$", name)]
    before = len(table.weight)
    rows = stored[0] if stored else before
    if has_tokenizer(adapter.folder) and not stored:
        rows = max(rows, len(transformers.AutoTokenizer.from_pretrained(adapter.folder, trust_remote_code=False)))
    if rows != before:
        model.resize_token_embeddings(rows, mean_resizing=False)
        for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
            layer.weight[before:] = torch.nan


def _require_complete(model: Any, adapter: Source, base: Source) -> None:
    random = [name for name, parameter in model.named_parameters() if parameter.isnan().any()]
    if random:
        raise WorkbenchError(
            f"Neither the adapter {adapter.name} nor {base.name} holds all of {', '.join(random[:4])}, so that would "
            "be random. Save the adapter again with its head and any added tokens, by naming them in modules_to_save."
        )


def _probe(model: Any) -> dict[str, Any]:
    """Return random inputs. A text ends in the vocabulary's last tokens, which are any that were added."""
    import torch

    torch.manual_seed(0)
    config = model.config
    takes = inspect.signature(model.forward).parameters
    inputs = {}
    if "pixel_values" in takes:
        vision = getattr(config, "vision_config", config)
        side = getattr(vision, "image_size", 224)
        inputs["pixel_values"] = torch.randn(1, getattr(vision, "num_channels", 3), side, side)
    if "input_features" in takes:
        inputs["input_features"] = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)
    names = [name for name in ("input_ids", "decoder_input_ids") if name in takes]
    if names:
        words = config.get_text_config().vocab_size
        end = [config.eos_token_id] if getattr(config, "is_encoder_decoder", False) else []
        ids = torch.tensor([[*torch.randint(words, (12,)).tolist(), words - 2, words - 1, *end]])
        inputs |= dict.fromkeys(names, ids)
    return inputs


def _first_output(model: Any, inputs: dict[str, Any]) -> Any:
    return model(**inputs, return_dict=True)[0]


def _copy_other_files(adapter: Source, base: Source, out: Path, is_bare: bool) -> None:
    """Copy the tokenizer, the processor and any sentence-transformers steps. The adapter's own come last, and win."""
    for source in (base, adapter):
        for path in model_files(source.folder):
            name = path.relative_to(source.folder)
            is_step = re.match(r"\d_|modules|(config_)?sentence_", name.as_posix())
            is_rewritten = WRITTEN_ANEW.fullmatch(name.as_posix())
            is_replaced = source is base and has_tokenizer(adapter.folder) and TOKENIZER_FILE.fullmatch(path.name)
            if not (is_rewritten or is_replaced or (is_step and not is_bare)):
                (out / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, out / name)
