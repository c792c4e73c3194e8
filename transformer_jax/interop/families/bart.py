"""BART, and what it shares with the families that differ from it only in positions and in the placement of norms."""

import functools
from typing import Any

import numpy as np

from transformer_jax.interop.config_mapping import Settings, to_config
from transformer_jax.interop.families.family import TIED_COPIES, Family, Saved
from transformer_jax.interop.tokenizer_files import MARIAN_TAGS
from transformer_jax.interop.weight_mapping import (
    SHARED_EMBEDDING,
    SOURCE_EMBEDDING,
    TARGET_EMBEDDING,
    Tensors,
    nested,
    to_tensors,
    untie_embeddings,
)
from transformer_jax.model.transformer import Transformer

_POSITION_OFFSET = 2
BLOCKS: dict[str, Any] = {"positions": "learned", "embedding_norm": True}
SETTINGS: Settings = {
    "vocab_size": "tgt_vocab_size",
    "d_model": "d_model",
    "encoder_attention_heads": "num_heads",
    "decoder_attention_heads": "num_heads",
    "encoder_ffn_dim": "d_ff",
    "decoder_ffn_dim": "d_ff",
    "encoder_layers": "num_encoder_layers",
    "decoder_layers": "num_decoder_layers",
    "max_position_embeddings": "max_len",
    "dropout": ("dropout", 0.1),
    "attention_dropout": ("attention_dropout", 0.0),
    "activation_function": ("activation", "gelu"),
    "scale_embedding": ("scale_embeddings", False),
}
DROPOUTS = ("activation_dropout", "encoder_layerdrop", "decoder_layerdrop")
# Left by early versions of transformers, which now goes by the family and the tensors, as we do.
_OBSOLETE = (
    "add_bias_logits", "normalize_embedding", "static_position_embeddings", "extra_pos_embeddings", "classif_dropout",
    "do_blenderbot_90_layernorm", "num_hidden_layers",
)  # fmt: skip
_EMBEDDING = {"tokens": "embed_tokens", "positions": "embed_positions", "norm": "layernorm_embedding"}
_ATTENTION = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "out_proj"}
_LAYER = {
    **nested("self_attention", "self_attn", _ATTENTION),
    "self_attention_norm": "self_attn_layer_norm",
    **nested("cross_attention", "encoder_attn", _ATTENTION),
    "cross_attention_norm": "encoder_attn_layer_norm",
    "feed_forward/hidden": "fc1",
    "feed_forward/output": "fc2",
    "feed_forward_norm": "final_layer_norm",
}
NAMES = {
    "shared_embedding": "model.shared",
    **nested("src_embedding", "model.encoder", _EMBEDDING),
    **nested("encoder/layers_*", "model.encoder.layers.*", _LAYER),
    "encoder/final_norm": "model.encoder.layer_norm",
    **nested("tgt_embedding", "model.decoder", _EMBEDDING),
    **nested("decoder/layers_*", "model.decoder.layers.*", _LAYER),
    "decoder/final_norm": "model.decoder.layer_norm",
    "output": "lm_head",
    "output/bias": "final_logits_bias",
}


def read_with(saved: Saved, settings_map: Settings = SETTINGS, **blocks: Any) -> tuple[Transformer, Tensors]:
    saved, settings = saved.with_shared_embedding(), saved.settings
    is_shared = settings.get("share_encoder_decoder_embeddings", True) and all(
        saved.is_copy(f"{stack}.embed_tokens.weight", "shared.weight") for stack in ("encoder", "decoder")
    )
    target_embedding = "shared.weight" if is_shared else "decoder.embed_tokens.weight"
    tied = settings.get("tie_word_embeddings", True) and saved.is_copy("lm_head.weight", target_embedding)
    bias = {name: tensor.ravel() for name, tensor in saved.tensors.items() if name == "final_logits_bias"}
    config = to_config(
        settings, settings_map, **blocks, share_embeddings=is_shared, tie_output=tied, output_bias=bool(bias)
    )
    return Transformer(config), saved.tensors | bias


def write_as(architecture: str, model: Transformer, weights: Tensors) -> tuple[dict, Tensors]:
    config, weights = model.config, untie_embeddings(model.config, weights)
    weights["output/bias"] = weights.get("output/bias", np.zeros(config.tgt_vocab_size))[None]
    weights[SHARED_EMBEDDING] = weights[SOURCE_EMBEDDING]
    if tied := config.share_embeddings and config.tie_output:
        del weights[SOURCE_EMBEDDING], weights[TARGET_EMBEDDING], weights["output/kernel"]
    settings = {"tie_word_embeddings": tied, "share_encoder_decoder_embeddings": tied, "forced_eos_token_id": None}
    return {"architectures": [architecture], **settings}, to_tensors(weights, NAMES)


def read_learned(saved: Saved, **blocks: Any) -> tuple[Transformer, Tensors]:
    model, tensors = read_with(saved, **blocks)
    return model, tensors | {name: t[_POSITION_OFFSET:] for name, t in tensors.items() if "embed_positions" in name}


def write_learned(architecture: str, model: Transformer, weights: Tensors) -> tuple[dict, Tensors]:
    padded = {path: np.pad(w, [(_POSITION_OFFSET, 0), (0, 0)]) for path, w in weights.items() if "/positions/" in path}
    return write_as(architecture, model, weights | padded)


FAMILY = Family(
    title="BART",
    settings=SETTINGS,
    names=NAMES,
    read=functools.partial(read_learned, **BLOCKS),
    conventions=(MARIAN_TAGS,),
    prefix="model.",
    skipped=(*TIED_COPIES, r"(en|de)coder\.version"),
    only={"normalize_before": False, "add_final_layer_norm": False},
    known=("decoder_vocab_size", "share_encoder_decoder_embeddings", "init_std", *DROPOUTS, *_OBSOLETE),
    unlike_in_training=lambda settings: {key: "ignored" for key in DROPOUTS if settings.get(key)},
    models=(Transformer,),
    blocks=BLOCKS,
    carried=("share_embeddings", "tie_output", "output_bias", "padding_idx"),
    write=functools.partial(write_learned, "BartForConditionalGeneration"),
)
