"""Llama, and the models that share its architecture, such as SmolLM2 and TinyLlama."""

from typing import Any

from transformer_jax.interop.config_mapping import (
    ROPE_KEYS,
    ROTARY_FIELDS,
    Settings,
    our_rotary_fields,
    refuse_unsupported,
    their_rope_settings,
    to_config,
)
from transformer_jax.interop.families.family import UNREAD_BY_DECODERS, Family, Saved
from transformer_jax.interop.weight_mapping import Tensors, fold_scales, nested, to_tensors
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.variants.decoder_only import Gpt2, LanguageModel

# Its rotary positions pair column `i` with `i + d/2`, as ours do, so no head is reordered.
BLOCKS: dict[str, Any] = {"positions": "rotary", "pre_norm": True, "norm": "rms", "gated": True, "output_bias": False}
SETTINGS: Settings = {
    "vocab_size": "tgt_vocab_size",
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "num_key_value_heads": ("num_kv_heads", None),
    "head_dim": ("d_head", None),
    "intermediate_size": "d_ff",
    "num_hidden_layers": "num_decoder_layers",
    "max_position_embeddings": ("max_len", 2048),
    "rms_norm_eps": ("norm_epsilon", 1e-6),
    "hidden_act": ("activation", "silu"),
    "attention_bias": ("use_bias", False),
    "mlp_bias": ("use_bias", False),
    "attention_dropout": ("attention_dropout", 0.0),
}
ATTENTION = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "o_proj"}
FEED_FORWARD = {"gate": "gate_proj", "hidden": "up_proj", "output": "down_proj"}
_LAYER = {
    "self_attention_norm": "input_layernorm",
    **nested("self_attention", "self_attn", ATTENTION),
    "feed_forward_norm": "post_attention_layernorm",
    **nested("feed_forward", "mlp", FEED_FORWARD),
}
NAMES = {
    "embedding/tokens": "model.embed_tokens",
    **nested("decoder/layers_*", "model.layers.*", _LAYER),
    "decoder/final_norm": "model.norm",
    "output": "lm_head",
}


def _read(saved: Saved) -> tuple[LanguageModel, Tensors]:
    settings = saved.settings
    tied = settings.get("tie_word_embeddings", False) and saved.is_copy("lm_head.weight", "embed_tokens.weight")
    config = to_config(
        settings,
        SETTINGS,
        **BLOCKS,
        **our_rotary_fields(settings),
        tie_output=tied,
        scale_embeddings=False,
        dropout=0.0,
    )
    return LanguageModel(config, start_token=saved.adds_start_token), saved.tensors


def require_dividing_heads(target: str, config: TransformerConfig) -> None:
    """transformers requires this even where `head_dim` is set."""
    if config.d_model % config.num_heads:
        refuse_unsupported(target, {"num_heads": f"model.num_heads={config.num_heads} (it must divide d_model)"})


def _write(model: LanguageModel, weights: Tensors) -> tuple[dict, Tensors]:
    config = model.config
    require_dividing_heads("transformers' Llama", config)
    settings = {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": config.tie_output}
    return settings | their_rope_settings(config), to_tensors(fold_scales(config, weights, config.tie_output), NAMES)


FAMILY = Family(
    title="Llama",
    settings=SETTINGS,
    names=NAMES,
    read=_read,
    prefix="model.",
    skipped=(r"lm_head\.weight", r".*rotary_emb\.inv_freq"),
    only={"rope_interleaved": False},
    known=(*ROPE_KEYS, "pretraining_tp", "is_llama_config", "max_sequence_length"),
    models=(LanguageModel, Gpt2),
    blocks=BLOCKS,
    carried=("scale_embeddings", "scale_output", "tie_output", "padding_idx", *ROTARY_FIELDS, *UNREAD_BY_DECODERS),
    write=_write,
)
