"""Download SmolLM2-135M-Instruct and write it as one GGUF file for llama.cpp."""

import argparse
import json
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Q8_0 = gguf.GGMLQuantizationType.Q8_0

Json = dict[str, Any]
Tensor = NDArray[np.float32]


def fetch(name: str) -> Path:
    return Path(hf_hub_download(MODEL, name))


def fetch_json(name: str) -> Json:
    parsed: Json = json.loads(fetch(name).read_bytes())
    return parsed


def add_shape(writer: gguf.GGUFWriter, config: Json) -> None:
    heads = config["num_attention_heads"]
    writer.add_name(MODEL.split("/")[1])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads)
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Json, settings: Json) -> None:
    ids: dict[str, int] = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.__getitem__)
    special = {t["content"] for t in tokenizer["added_tokens"] if t["special"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [kinds.CONTROL if token in special else kinds.NORMAL for token in tokens]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(ids[settings["bos_token"]])
    writer.add_eos_token_id(ids[settings["eos_token"]])
    writer.add_pad_token_id(ids[settings["pad_token"]])
    writer.add_unk_token_id(ids[settings["unk_token"]])
    # The chat template writes the opening token itself.
    writer.add_add_bos_token(False)
    writer.add_chat_template(settings["chat_template"])


def pair_rotary_rows(weight: Tensor, heads: int) -> Tensor:
    """Reorder each head's rows so that those rotated together are neighbours.

    The checkpoint pairs row i with row i + size / 2; llama.cpp pairs 2i with 2i + 1.
    """
    by_head = np.arange(len(weight)).reshape(heads, -1)
    first, second = np.hsplit(by_head, 2)
    return weight[np.dstack((first, second)).ravel()]


def add_weights(writer: gguf.GGUFWriter, checkpoint: Path, config: Json) -> None:
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for source, stored in load_file(checkpoint).items():
        name = names.get_name(source, try_suffixes=(".weight",))
        # Importing ml_dtypes is also what lets numpy load this type.
        if name is None or stored.dtype != ml_dtypes.bfloat16:
            raise SystemExit(f"unexpected tensor {source} ({stored.dtype})")
        weight = stored.astype(np.float32)
        if name.endswith(".attn_q.weight"):
            weight = pair_rotary_rows(weight, config["num_attention_heads"])
        elif name.endswith(".attn_k.weight"):
            weight = pair_rotary_rows(weight, config["num_key_value_heads"])
        if weight.ndim == 1:  # llama.cpp needs the norm vectors in 32 bits.
            writer.add_tensor(name, weight)
        else:
            writer.add_tensor(name, gguf.quantize(weight, Q8_0), raw_dtype=Q8_0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the GGUF file to write")
    output: Path = parser.parse_args().output

    # Renamed once complete, so an interrupted run leaves no truncated model.
    partial = output.with_name(output.name + ".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    config = fetch_json("config.json")
    add_shape(writer, config)
    add_tokenizer(
        writer,
        fetch_json("tokenizer.json"),
        fetch_json("tokenizer_config.json"),
    )
    add_weights(writer, fetch("model.safetensors"), config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(output)


if __name__ == "__main__":
    main()
