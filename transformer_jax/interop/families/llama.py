"""Llama, for export only: it expresses a language model of the `modern` preset that has no output bias."""

from transformer_jax.interop.config_mapping import Settings, refuse_unsupported
from transformer_jax.interop.families.family import UNREAD_BY_DECODERS, Family
from transformer_jax.interop.weight_mapping import Tensors, fold_scales, nested, to_tensors
from transformer_jax.model.variants.decoder_only import Gpt2, LanguageModel

# Its rotary positions pair column `i` with `i + d/2`, as ours do, so no head is reordered.
BLOCKS = {"positions": "rotary", "pre_norm": True, "norm": "rms", "gated": True, "output_bias": False}
SETTINGS: Settings = {
    "vocab_size": "tgt_vocab_size",
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "num_key_value_heads": "num_kv_heads",
    "head_dim": "d_head",
    "intermediate_size": "d_ff",
    "num_hidden_layers": "num_decoder_layers",
    "max_position_embeddings": "max_len",
    "rope_theta": "rotary_base",
    "rms_norm_eps": "norm_epsilon",
    "hidden_act": "activation",
    "attention_bias": "use_bias",
    "mlp_bias": "use_bias",
    "attention_dropout": "attention_dropout",
}
_LAYER = {
    "self_attention_norm": "input_layernorm",
    **nested(
        "self_attention", "self_attn", {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "o_proj"}
    ),
    "feed_forward_norm": "post_attention_layernorm",
    **nested("feed_forward", "mlp", {"gate": "gate_proj", "hidden": "up_proj", "output": "down_proj"}),
}
NAMES = {
    "embedding/tokens": "model.embed_tokens",
    **nested("decoder/layers_*", "model.layers.*", _LAYER),
    "decoder/final_norm": "model.norm",
    "output": "lm_head",
}


def _write(model: LanguageModel, weights: Tensors) -> tuple[dict, Tensors]:
    config = model.config
    if config.d_model % config.num_heads:
        refuse_unsupported(
            "transformers' Llama", {"num_heads": f"model.num_heads={config.num_heads} (it must divide d_model)"}
        )
    settings = {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": False}
    return settings, to_tensors(fold_scales(config, weights, tied=False), NAMES)


FAMILY = Family(
    title="Llama",
    settings=SETTINGS,
    names=NAMES,
    models=(LanguageModel, Gpt2),
    blocks=BLOCKS,
    carried=("scale_embeddings", "scale_output", "tie_output", "padding_idx", *UNREAD_BY_DECODERS),
    write=_write,
)
