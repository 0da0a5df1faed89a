"""Builds every architecture that transformers lists for our tasks small, exports it, and compares it with itself.

`python tests/architectures.py [MODEL_TYPE ...]` prints each outcome, and the counts that the manual gives.
"""

import inspect
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import cloudpickle
import numpy as np
import tiny
import torch
import transformers
from PIL import Image

import workbench as wb
from workbench.core import StageFailed
from workbench.doctor.messages import explain
from workbench.engine import WORKERS, worker
from workbench.pipeline.defaults import with_defaults
from workbench.pipeline.exporting import after_repair, export, verify
from workbench.pipeline.loading import load
from workbench.tasks import TASKS

AGREES, REFUSED, UNBUILT, WRONG = "agrees", "refused", "not built", "WRONG"
HEADS = {
    "AutoModelForSequenceClassification": "text-classification",
    "AutoModelForTokenClassification": "token-classification",
    "AutoModelForQuestionAnswering": "question-answering",
    "AutoModelForMaskedLM": "fill-mask",
    "AutoModelForCausalLM": "text-generation",
    "AutoModelForImageClassification": "image-classification",
    "AutoModel": "no head",
}
MOST_WEIGHTS = 12e6
SIZES = {
    32: "hidden_size d_model n_embd dim embed_dim embedding_size emb_dim embedding_dim word_embed_proj_dim "
    "pooler_hidden_size input_embedding_size output_embedding_size true_hidden_size intra_bottleneck_size "
    "attention_hidden_size lru_width entity_emb_size image_size mamba_d_ssm hidden_size_per_layer_input",
    48: "intermediate_size d_ff ffn_dim n_inner hidden_dim d_inner dff encoder_ffn_dim decoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size expert_ffn_hidden_size feed_forward_size",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads "
    "num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads linear_num_value_heads",
    16: "head_dim d_kv d_head kv_channels v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim "
    "linear_value_head_dim entity_vocab_size",
    8: "patch_size qk_nope_head_dim qk_rope_head_dim rotary_dim",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    1: "n_group topk_group first_k_dense_replace",
    72: "max_position_embeddings n_positions",
    tiny.VOCABULARY: "vocab_size vocab_size_per_layer_input",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "sep_token_id": 3, "cls_token_id": 2}
TOKEN_IDS |= {"decoder_start_token_id": 2, "pad_index": 0}
WORDS = tiny.tokenizer().backend_tokenizer
SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "mask_token": "[MASK]"}
TEXT = "the film was long but the cast was very good"


class Outcome(NamedTuple):
    kind: str
    code: str = ""
    detail: str = ""


def listed():
    """Return each auto class with each model type that transformers has for it."""
    return [(auto, kind) for auto in HEADS for kind in getattr(transformers, auto)._model_mapping._model_mapping]


def shrunk(config):
    """Return the settings that make a config small, with those of the configs inside it."""
    settings = {}
    for name, value in config.to_dict().items():
        if isinstance(getattr(config, name, None), transformers.PreTrainedConfig):
            settings[name] = shrunk(getattr(config, name)) | {"model_type": value.get("model_type")}
        elif name in SMALL and type(value) is int and value > SMALL[name]:
            settings[name] = SMALL[name]
        elif name in TOKEN_IDS and value is not None:
            settings[name] = TOKEN_IDS[name]
        elif name in ("layer_types", "mlp_layer_types", "layers_block_type") and value:
            settings[name] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
        elif name == "initializer_range":
            settings[name] = 0.2
    return settings


def small_model(auto, kind):
    """Return the model with small sizes or, as a convolutional network may need, with its usual ones."""
    usual = transformers.AutoConfig.for_model(kind)
    errors = []
    for settings in (shrunk(usual), {}):
        try:
            config = transformers.AutoConfig.for_model(kind, **settings)
            with torch.device("meta"):
                count = getattr(transformers, auto).from_config(config).num_parameters()
            if count > MOST_WEIGHTS * (1 if "vocab_size" in usual.to_dict() else 3):
                raise ValueError(f"it has {count:,} weights")
            torch.manual_seed(0)
            return getattr(transformers, auto).from_config(config).float().eval()
        except Exception as error:
            errors.append(error)
    raise errors[0]


def save_reader(model, folder):
    """Save a tokenizer or an image processor, and return what it gives for one example."""
    if hasattr(model.config, "vocab_size") or model.main_input_name != "pixel_values":
        names = ["input_ids", "attention_mask"]
        if getattr(model.config, "type_vocab_size", 0) > 1 and not isinstance(model, transformers.GenerationMixin):
            names.append("token_type_ids")
        tokenizer = transformers.TokenizersBackend(tokenizer_object=WORDS, model_input_names=names, **SPECIAL)
        tokenizer.save_pretrained(folder)
        return dict(transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="np"))
    side = getattr(model.config, "image_size", None) or 64
    height, width = (side, side) if isinstance(side, int) else side[-2:]
    processor = transformers.ViTImageProcessorPil(size={"height": height, "width": width})
    processor.save_pretrained(folder)
    return dict(processor(Image.open(TASKS["image-classification"].example[0]), return_tensors="np"))


def in_this_process(work, *_):
    """Stand in for the workers, which would import each architecture a second time."""
    kind, *body = worker._outcome(cloudpickle.dumps(work))
    if kind == "error":
        raise body[0](*body[1:])
    return body[0]


def walk(auto, kind, folder):
    """Return what becomes of one architecture with default settings, as far as its verified export."""
    try:
        usual = transformers.AutoConfig.for_model(kind).to_dict()
        name = getattr(transformers, auto)._model_mapping._model_mapping[kind]
        usual["architectures"] = [name if isinstance(name, str) else name[0]]
        wb.tasks.find_task(usual, kind, None)
    except wb.WorkbenchError as error:
        return Outcome(REFUSED, "no task", str(error))
    except Exception as error:
        return Outcome(UNBUILT, detail=repr(error))
    try:
        model = small_model(auto, kind)
        model.save_pretrained(folder / "model")
        batch = save_reader(model, folder / "model")
    except Exception as error:
        return Outcome(UNBUILT, detail=repr(error))

    own_error = None
    try:
        takes = inspect.signature(model.forward).parameters
        with torch.no_grad():
            expected = model(**{name: torch.tensor(array) for name, array in batch.items() if name in takes})
    except Exception as error:
        own_error = error
    try:
        with mock.patch.object(WORKERS, "call", in_this_process):
            task, run = verified_export(folder)
    except wb.WorkbenchError as error:
        return Outcome(REFUSED, "no task", str(error))
    except Refusal as refusal:
        if own_error and refusal.finding.code != "input-mismatch":  # the small config is one that its class cannot run
            return Outcome(UNBUILT, detail=repr(own_error))
        return Outcome(REFUSED, refusal.finding.code, f"{refusal.finding.where}: {refusal.finding.message}")
    if own_error:
        return Outcome(WRONG, detail=f"It is exported, though its own class fails: {own_error!r}")
    return Outcome(AGREES) if agrees(run(batch), expected, task) else Outcome(WRONG, detail="The outputs differ.")


class Refusal(Exception):
    def __init__(self, finding):
        self.finding = finding


def verified_export(folder):
    bench = wb.Workbench(folder / "model", workspace=folder / "runs", max_rows=2, threads=1)
    with bench.working() as session:
        job = bench.settings.job(session)
        try:
            model = load(session, job, with_defaults(wb.Recipe(), job.model, TASKS[job.task]).resolved())
            while True:
                try:
                    exported = export(session, model)
                    verify(session, model, exported)
                    break
                except StageFailed as failure:
                    model = after_repair(model, failure)
        except StageFailed as failure:
            raise Refusal(explain(failure)) from failure
        run = model.target.load_export(exported, model.recipe.fuse, 1)[0]

    def run_padded(batch):
        """An export of fixed length takes a text that is padded to it."""
        spare = max(model.recipe.lengths) - batch["input_ids"].shape[1] if model.recipe.lengths else 0
        return run({name: np.pad(x, ((0, 0), (0, spare))) for name, x in batch.items()} if spare else batch)

    return model.task, run_padded


def agrees(output, expected, task):
    if "start_logits" in expected:
        wanted = torch.stack([expected["start_logits"], expected["end_logits"]], -1)
    elif task.output == "pooler_output" and expected.get("pooler_output") is None:
        wanted = expected["last_hidden_state"][:, 0]
    else:
        wanted = expected[task.output].flatten(1) if task.output == "pooler_output" else expected[task.output]
    difference = np.abs(output[:, : wanted.shape[1]] - wanted.numpy()).max()
    return difference <= 2e-3 * max(1, wanted.abs().max())


def outcomes(pairs):
    for auto, kind in pairs:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            yield auto, kind, walk(auto, kind, Path(folder))
        worker.KEPT.clear()


if __name__ == "__main__":
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    counts = {auto: Counter() for auto in HEADS}
    start = time.monotonic()
    for auto, kind, outcome in outcomes(x for x in listed() if x[1] in sys.argv[1:] or not sys.argv[1:]):
        counts[auto][outcome.kind] += 1
        print(HEADS[auto], kind, f"{time.monotonic() - start:.1f}", outcome.kind, outcome.code, sep="\t", end="\t")
        print(" ".join(outcome.detail.split())[:400], flush=True)
        start = time.monotonic()
    for auto, count in counts.items():
        print(f"| {HEADS[auto]} | {count.total()} | {count[AGREES]} | {count[REFUSED]} | {count[UNBUILT]} |")
