"""Builds any architecture of transformers with small sizes and random weights, and saves it as a checkpoint."""

import inspect
import math
from typing import Any, NamedTuple

import tiny
import torch
import transformers
from PIL import Image

from workbench.tasks import TASKS

MOST_WEIGHTS = {"text": 12e6, "pictures": 36e6}
MOST_PIXELS = 256 * 256
SIZES = {
    32: "hidden_size d_model n_embd dim embed_dim embedding_size emb_dim embedding_dim word_embed_proj_dim "
    "pooler_hidden_size input_embedding_size output_embedding_size true_hidden_size intra_bottleneck_size "
    "attention_hidden_size lru_width entity_emb_size image_size mamba_d_ssm hidden_size_per_layer_input "
    "qk_head_dim d_embed hidden_sizes embed_dims",
    48: "intermediate_size d_ff ffn_dim n_inner hidden_dim d_inner dff encoder_ffn_dim decoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size expert_ffn_hidden_size feed_forward_size "
    "moe_shared_expert_intermediate_size",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads "
    "num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads linear_num_value_heads "
    "window_size mamba_n_heads mamba_num_heads index_n_heads depth num_encoder_layers",
    16: "head_dim d_kv d_head kv_channels v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim global_head_dim "
    "linear_value_head_dim entity_vocab_size qk_nope_head_dim qk_rope_head_dim mamba_d_head mamba_head_dim "
    "sliding_window local_attention attention_chunk_size chunk_size mamba_chunk_size",
    8: "patch_size attention_window rotary_dim state_size mamba_d_state ssm_state_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    1: "n_group topk_group first_k_dense_replace expand mamba_expand n_groups mamba_n_groups",
    52: "max_position_embeddings n_positions",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
ALWAYS = {"vocab_size": tiny.VOCABULARY, "vocab_size_per_layer_input": tiny.VOCABULARY, "num_experts_per_tok": 2}
"""These are set even where a config's own default is smaller, or is None."""
TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "sep_token_id": 3, "cls_token_id": 2}
TOKEN_IDS |= {"decoder_start_token_id": 2, "pad_index": 0}
STAGE_DEPTHS = ("depths", "block_sizes", "num_block_repeats", "depth")
WORDS = tiny.tokenizer().backend_tokenizer
SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "mask_token": "[MASK]"}
LONGEST_TEXT = 56
"""It is more than the models have positions for, so a model with a table of positions must set the limit itself."""
TEXT = "the film was long but the cast was very good"


class Saved(NamedTuple):
    """One example as the checkpoint reads it, and what the model gave for it: its outputs, or an error."""

    batch: dict
    answer: Any


def shallow(config):
    """Return the settings that fit our tokenizer, and leave two blocks in the first stage and one in the others."""
    settings = {name: value for name, value in ALWAYS.items() if name in config.to_dict()}
    for name, depths in config.to_dict().items():
        if name in STAGE_DEPTHS and isinstance(depths, list | tuple):
            settings[name] = [min(depths[0], 2)] + [1] * (len(depths) - 1)
    return settings


def filled(config):
    """Return small values for the settings that a config leaves at None, and that its model may need."""
    known = SMALL | TOKEN_IDS
    stated = {"decoder_start_token_id": None} | config.to_dict()  # T5 needs it, and its config does not list it
    return {name: known[name] for name, value in stated.items() if value is None and name in known}


def shrunk(config):
    """Return the settings that make a config small, with those of the configs inside it."""
    settings = shallow(config)
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in config.to_dict().items():
        if isinstance(vars(config).get(name), transformers.PreTrainedConfig):
            settings[name] = value | shrunk(getattr(config, name))
        elif name in SMALL and type(value) is int and value > SMALL[name]:
            settings[name] = SMALL[name]
        elif name in TOKEN_IDS and value is not None:
            settings[name] = TOKEN_IDS[name]
        elif name in SMALL and isinstance(value, list | tuple) and all(type(x) is int for x in value):
            settings[name] = [min(x, SMALL[name]) for x in value]
        elif isinstance(value, list) and len(value) == layers and "layer" in name:  # keep two kinds of layer
            settings[name] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
    return settings


def build(auto, config):
    """Return the model with noise on every weight, since a bias or a gate that starts at zero would hide a fault."""
    with torch.device("meta"):
        count = getattr(transformers, auto).from_config(config).num_parameters()
    if count > MOST_WEIGHTS["pictures" if hasattr(config, "num_channels") else "text"]:
        raise ValueError(f"It has {count:,} weights.")
    torch.manual_seed(0)
    model = getattr(transformers, auto).from_config(config).float().eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.is_floating_point():
            inputs = max(1, math.prod(weight.shape[1:]))
            weight += torch.randn_like(weight) * min(0.1, 0.5 * inputs**-0.5)
    return model


def save_reader(model, folder):
    """Save a tokenizer or an image processor, and return what it gives for one example."""
    takes = inspect.signature(model.forward).parameters
    if "pixel_values" not in takes or ("input_ids" in takes and hasattr(model.config, "vocab_size")):
        names = ["input_ids", "attention_mask"]
        if getattr(model.config, "type_vocab_size", 0) > 1 and not isinstance(model, transformers.GenerationMixin):
            names.append("token_type_ids")
        options = {"model_input_names": names, "model_max_length": LONGEST_TEXT, **SPECIAL}
        tokenizer = transformers.TokenizersBackend(tokenizer_object=WORDS, **options)
        tokenizer.save_pretrained(folder)
        return dict(tokenizer(TEXT, return_tensors="np"))
    side = getattr(model.config, "image_size", None) or 64
    height, width = (side, side) if isinstance(side, int) else side[-2:]
    if height * width > MOST_PIXELS:
        raise ValueError(f"It takes pictures of {height} by {width} pixels.")
    processor = transformers.ViTImageProcessorPil(size={"height": height, "width": width})
    processor.save_pretrained(folder)
    return dict(processor(Image.open(TASKS["image-classification"].reader.example[0]), return_tensors="np"))


def save(model, folder):
    batch = save_reader(model, folder)  # first, so that a model that it refuses does not replace an earlier one
    model.save_pretrained(folder)
    takes = inspect.signature(model.forward).parameters
    inputs = {name: torch.tensor(array) for name, array in batch.items()}
    model.config.use_cache = False
    try:
        return Saved(batch, model(**{name: value for name, value in inputs.items() if name in takes}))
    except Exception as error:
        return Saved(batch, error)


def save_small(auto, kind, folder, **own_settings):
    """Save the model with small sizes or, as a network with stages may need, with its usual widths."""
    usual = transformers.AutoConfig.for_model(kind)
    own_settings = {"architectures": []} | own_settings  # an auto class that lists two models looks through these
    saved = None
    errors = []
    for settings in (shrunk(usual), shrunk(usual) | filled(usual), shallow(usual)):
        try:
            saved = save(build(auto, transformers.AutoConfig.for_model(kind, **settings | own_settings)), folder)
        except Exception as error:
            errors.append(error)
        if saved and not isinstance(saved.answer, Exception):
            break
    if saved is None:
        raise errors[0]
    return saved
