"""Writes a Llama checkpoint with SmolLM's tokenizer as a float16 GGUF file, for llama-quantize.

pip install gguf safetensors torch; python gguf_peer.py CHECKPOINT_FOLDER f16.gguf
"""

import json
import sys
from pathlib import Path

import gguf
import safetensors.torch

folder = Path(sys.argv[1])
writer = gguf.GGUFWriter(sys.argv[2], "llama")
config, tokenizer = (json.loads((folder / name).read_bytes()) for name in ("config.json", "tokenizer.json"))
heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
writer.add_block_count(config["num_hidden_layers"])
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_head_count(heads["q_proj"])
writer.add_head_count_kv(heads["k_proj"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
writer.add_rope_freq_base(config["rope_theta"])
words = tokenizer["model"]["vocab"]
special = {token["id"] for token in tokenizer["added_tokens"]}
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(sorted(words, key=words.get))
writer.add_token_types([gguf.TokenType.CONTROL if x in special else gguf.TokenType.NORMAL for x in range(len(words))])
writer.add_token_merges([x if isinstance(x, str) else " ".join(x) for x in tokenizer["model"]["merges"]])
writer.add_bos_token_id(config["bos_token_id"])
writer.add_eos_token_id(config["eos_token_id"])
writer.add_add_bos_token(False)
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items():
    count = heads.get(name.split(".")[-2])
    if count:  # llama.cpp rotates neighbours, and not a head's two halves
        tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
    array = (tensor.half() if tensor.ndim > 1 else tensor.float()).numpy()
    writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), array)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
