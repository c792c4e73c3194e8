"""Llama, and the models that share its architecture, such as SmolLM2 and TinyLlama."""

import json
from typing import Any

from transformer_jax.data.tokenizers.pretrained import TOKENIZER_JSON, JsonVocabulary
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.data.tokenizers.vocabulary import SPACE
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
from transformer_jax.interop.tokenizer_files import TokenizerFolder, read_tokenizer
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


def _tokenizer(folder: TokenizerFolder) -> Tokenizer | None:
    """In Llama 2's tokenizer, the settings decide where a space is added, as they do in transformers.

    The rule in the published `tokenizer.json` adds a space after every special token too, which changes a chat's ids.
    """
    tokenizer, settings = read_tokenizer(folder), folder.settings
    if not (tokenizer and folder.has(TOKENIZER_JSON) and settings["tokenizer_class"] == "LlamaTokenizer"):
        return tokenizer
    content = json.loads(tokenizer.files()[TOKENIZER_JSON])
    if not content["model"].get("byte_fallback"):  # Some byte-level tokenizers name this class too.
        return tokenizer
    scheme = "never" if settings.get("add_prefix_space") is False else "always" if settings.get("legacy") else "first"
    spaces = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
    decoders = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": int(scheme != "never"), "stop": 0},
    ]
    content |= {"normalizer": None, "pre_tokenizer": spaces, "decoder": {"type": "Sequence", "decoders": decoders}}
    files = {TOKENIZER_JSON: json.dumps(content, ensure_ascii=False).encode()}
    return folder.tokenizer(JsonVocabulary, files, folder.added_tokens())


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
    read_tokenizer=_tokenizer,
    prefix="model.",
    skipped=(r"lm_head\.weight", r".*rotary_emb\.inv_freq"),
    only={"rope_interleaved": False},
    known=(*ROPE_KEYS, "pretraining_tp", "is_llama_config", "max_sequence_length"),
    models=(LanguageModel, Gpt2),
    blocks=BLOCKS,
    carried=("scale_embeddings", "scale_output", "tie_output", "padding_idx", *ROTARY_FIELDS, *UNREAD_BY_DECODERS),
    write=_write,
)
