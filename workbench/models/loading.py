"""Loads a checkpoint or a live module, and gives it the one shape that every stage sees."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
import transformers

from workbench.checkpoints import read_config, timm
from workbench.checkpoints.config import sparse_from
from workbench.core import Fault, Source
from workbench.engine import digest
from workbench.engine.worker import KEPT
from workbench.inputs import Batch
from workbench.models import last_token, live, pruned
from workbench.models.local import QUANTIZATION_STATE
from workbench.models.repairs import AROUND_CALLS, ONCE, sparse_encoders
from workbench.tasks import Task


class TaskModule(torch.nn.Module):
    """Takes named inputs and gives the task's output. Inputs by position are bound to `names` first."""

    def __init__(self, model: Any, task: Task, repairs: Sequence[str] = ()) -> None:
        super().__init__()
        self.model = model
        self.task = task
        self.output = task.head.output
        self.repairs = repairs
        self.names: list[str] = []
        self.given: dict[str, Any] = {}
        """A live module's example inputs."""
        self.by_position: list[str] = []
        for name in set(repairs) & set(ONCE):
            ONCE[name](self)
        self.own_attention = getattr(getattr(model, "config", None), "_attn_implementation", None)
        self.sparse = sparse_encoders(model)
        self.unbatched = last_token.takes_single_rows(model)
        self.eval().requires_grad_(False)

    def forward(self, *inputs: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
        named = dict(zip(self.names, inputs, strict=False)) | named
        for encoder in self.sparse:  # one short input would leave it in full attention for good
            length = next(iter(named.values())).shape[1]
            if encoder.attention_type != "block_sparse" and length >= (sparse_from(encoder.config) or 0):
                encoder.set_attention_type("block_sparse")
        values = {name: value for name, value in self.given.items() if isinstance(value, live.PLAIN)} | named
        with self.repaired():
            if self.unbatched:
                result = last_token.classify(self.model, values)
            else:
                result = self.model(*[values.pop(name) for name in self.by_position], **values)
        return self.task.head.result(self.model, result, named)

    @contextmanager
    def repaired(self) -> Iterator[None]:
        """Make those repairs that must be in force while the model is called."""
        with ExitStack() as contexts:
            for name in set(self.repairs) & set(AROUND_CALLS):
                contexts.enter_context(AROUND_CALLS[name]())
            yield

    def use_attention(self, attention: str | None) -> bool:
        """Switch to this implementation of attention, or with None to the model's own, and return whether it could."""
        if not isinstance(self.model, transformers.PreTrainedModel):
            return True
        wanted = attention or self.own_attention
        if self.model.config._attn_implementation != wanted:
            with suppress(ValueError):
                self.model.set_attn_implementation(wanted)
        return self.model.config._attn_implementation == wanted

    def run(self, batch: Batch) -> np.ndarray:
        with torch.no_grad():
            return self(**tensors(batch)).numpy()

    def run_untouched(self, batch: Batch) -> np.ndarray:
        """Return what the model's own forward() gives. One that takes no batches is given each row without padding."""
        if not self.unbatched:
            return self.run(batch)
        with torch.no_grad():
            return torch.cat([self.model(**row).logits for row in last_token.single_rows(tensors(batch))]).numpy()

    def further_outputs(self, batch: Batch) -> dict[str, np.ndarray]:
        """Return the outputs that an ONNX export gives after the first."""
        results: list[Any] = []
        with self.model.register_forward_hook(lambda _, __, result: results.append(result)):
            self.run(batch)
        further = self.task.head.further_outputs(results[-1]) if results else {}
        return {name: tensor.numpy() for name, tensor in further.items()}

    def example(self) -> Batch:
        given = {k: torch.as_tensor(x).detach().cpu() for k, x in self.given.items() if not isinstance(x, live.PLAIN)}
        return {name: (x.float() if x.is_floating_point() else x).numpy() for name, x in given.items()}


def tensors(batch: Batch) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(array) for name, array in batch.items()}


def load(source: Source, task: Task, attention: str | None = "eager") -> TaskModule:
    """Return a copy that the caller may change. Eager attention exports as plain products that can be fused again."""
    module = shared(source, task, attention)
    KEPT.clear()
    return module


def shared(source: Source, task: Task, attention: str | None = "eager") -> TaskModule:
    """Return the copy that this worker's stages share, and must leave as it is. `attention` None is the model's own."""
    torch.backends.mha.set_fastpath_enabled(attention is None)  # no exporter knows nn.Transformer's fused kernel
    attention = None if "own-attention" in source.repairs else attention
    key = digest(source, task)
    if key not in KEPT or not KEPT[key].use_attention(attention):
        KEPT.clear()
        KEPT[key] = _read(source, task, None)
        if not KEPT[key].use_attention(attention) and source.on_disk:  # some models choose only as they are built
            KEPT.clear()
            return _read(source, task, attention)
    return KEPT[key]


def _read(source: Source, task: Task, attention: str | None) -> TaskModule:
    given = {}
    by_position = []
    if not source.on_disk:
        with (source.folder / live.FILE).open("rb") as file:
            model, given, by_position = pickle.load(file)  # the user's own object, which this process's parent wrote
        model = model.cpu().float()
    elif pruned.is_pruned(source.folder):
        model = pruned.load(source.folder, attention)
    else:
        model = _pretrained(source.folder, task, attention)
    task.head.adapt(model, source.folder)
    if isinstance(model, transformers.PreTrainedModel):
        model.config.return_dict = True
        for part in model.modules():  # T5's two halves each have a copy of the config
            if isinstance(part, transformers.PreTrainedModel):
                part.config.use_cache = False
    module = TaskModule(model, task, source.repairs)
    module.given = given
    module.by_position = by_position
    return module


def _pretrained(folder: Path, task: Task, attention: str | None) -> Any:
    options: dict[str, Any] = {"dtype": torch.float32, "attn_implementation": attention, "trust_remote_code": False}
    config = read_config(folder)
    encoder_only = any(name.endswith("EncoderModel") for name in config.get("architectures") or ())
    auto_class = task.head.auto_class
    if encoder_only and auto_class == "AutoModel":
        auto_class = "AutoModelForTextEncoding"
    if timm.PROCESSOR in config:
        options |= {"config": transformers.ResNetConfig.from_dict(config), "key_mapping": timm.RENAMED}
    model, report = getattr(transformers, auto_class).from_pretrained(
        folder, weights_only=True, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    random = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
    if task.head.auto_class == "AutoModel" and pruned.has_trained_pooler(model):
        is_read = "pooler_output" in (task.head.output, *task.head.also_gives)
        if not is_read or any(key.startswith("pooler.") for key in random):  # many checkpoints were saved without it
            model.pooler = None
            random = [key for key in random if not key.startswith("pooler.")]
    model.ignored_scales = sorted(filter(QUANTIZATION_STATE.search, report["unexpected_keys"]))
    if random and model.ignored_scales:
        raise Fault(
            "already-quantized",
            f"The weights are stored quantized, as in {', '.join(model.ignored_scales[:4])}. A float loader would "
            f"ignore those and leave {len(random)} tensors random.",
            "Give the float checkpoint that training saved, and quantize that here.",
            str(folder),
        )
    if random:
        raise Fault(
            "config-mismatch",
            f"{len(random)} tensors that the config asks for are absent from the weights or have another shape, "
            f"and would be left random: {', '.join(random[:5])}.",
            f"Use the config.json that was saved with these weights, and a model fine-tuned for {task.name}.",
            str(folder),
        )
    return model


def save(module: TaskModule, folder: Path, kept: pruned.Kept) -> None:
    """Write a pruned model to `folder`, in the form that it was loaded from."""
    if module.given:
        (folder / live.FILE).write_bytes(cloudpickle.dumps((module.model, module.given, module.by_position)))
    else:
        pruned.save(module.model, folder, kept)
