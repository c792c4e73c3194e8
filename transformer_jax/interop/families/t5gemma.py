"""T5Gemma: an encoder-decoder made of Gemma 2's layers. Its `config.json` has a section for each stack."""

import itertools
import math
from typing import Any

import numpy as np

from transformer_jax.errors import InputError
from transformer_jax.interop.config_mapping import (
    ROTARY_FIELDS,
    Settings,
    fields_of,
    from_config,
    our_rotary_fields,
    refuse_unsupported,
    their_rope_settings,
    to_config,
)
from transformer_jax.interop.families import llama
from transformer_jax.interop.families.family import Family, Saved
from transformer_jax.interop.tokenizer_files import MARIAN_TAGS
from transformer_jax.interop.weight_mapping import Names, Tensors, nested, to_tensors, untie_embeddings
from transformer_jax.model.transformer import Transformer

BLOCKS: dict[str, Any] = {
    "positions": "rotary", "pre_norm": True, "sandwich_norm": True, "norm": "rms", "gated": True, "use_bias": False,
    "output_bias": False,
}  # fmt: skip
SETTINGS: Settings = {"dropout_rate": ("dropout", 0.0), "attention_dropout": ("attention_dropout", 0.0)}
# The settings in which both stacks must agree, each with the default of transformers.
_STACK_SETTINGS: dict[str, Any] = {
    "hidden_size": ("d_model", 2304),
    "intermediate_size": ("d_ff", 9216),
    "num_attention_heads": ("num_heads", 8),
    "num_key_value_heads": ("num_kv_heads", 4),
    "head_dim": ("d_head", 256),
    "hidden_activation": ("activation", "gelu_pytorch_tanh"),
    "max_position_embeddings": ("max_len", 8192),
    "rms_norm_eps": ("norm_epsilon", 1e-6),
    "attn_logit_softcapping": ("attention_softcap", 50.0),
    "sliding_window": ("sliding_window", 4096),
}
_STACK_DEFAULTS = {key: default for key, (_, default) in _STACK_SETTINGS.items()} | {
    "vocab_size": 256000, "num_hidden_layers": 26, "query_pre_attn_scalar": 256, "final_logit_softcapping": 30.0,
}  # fmt: skip
_LAYER_TYPES = {"S": "sliding_attention", "F": "full_attention"}
_INNER_DROPOUT = "there is none inside feed-forward blocks or after final norms"


def _block(path: str, module: str, norm: str, parts: Names) -> Names:
    norms = {f"{path}_norm/before": f"pre_{norm}_layernorm", f"{path}_norm/after": f"post_{norm}_layernorm"}
    return norms | nested(path, module, parts)


_LAYER = {
    **_block("self_attention", "self_attn", "self_attn", llama.ATTENTION),
    **_block("cross_attention", "cross_attn", "cross_attn", llama.ATTENTION),
    **_block("feed_forward", "mlp", "feedforward", llama.FEED_FORWARD),
}
NAMES = {
    "src_embedding/tokens": "model.encoder.embed_tokens",
    **nested("encoder/layers_*", "model.encoder.layers.*", _LAYER),
    "encoder/final_norm": "model.encoder.norm",
    "tgt_embedding/tokens": "model.decoder.embed_tokens",
    **nested("decoder/layers_*", "model.decoder.layers.*", _LAYER),
    "decoder/final_norm": "model.decoder.norm",
    "output": "lm_head.out_proj",
}


def _with_shifted_norms(tensors: Tensors, shift: float) -> Tensors:
    """Gemma's norms store `scale - 1`."""
    return {name: t.astype(np.float32) + shift if name.endswith("norm.weight") else t for name, t in tensors.items()}


def _read(saved: Saved) -> tuple[Transformer, Tensors]:
    settings = saved.settings
    # The decoder's settings do not matter where only the encoder is read.
    has_decoder = any(name.startswith("decoder.") for name in saved.tensors)
    encoder, decoder = (_STACK_DEFAULTS | settings[key] for key in ("encoder", "decoder" if has_decoder else "encoder"))
    _require_equal_stacks(encoder, decoder)
    if encoder.get("attention_bias") or decoder.get("attention_bias"):
        raise InputError("attention_bias=True is not supported, only False")
    if not encoder["query_pre_attn_scalar"] > 0:
        raise InputError(f"query_pre_attn_scalar must be positive, not {encoder['query_pre_attn_scalar']}")
    is_copy = saved.is_copy("lm_head.out_proj.weight", "decoder.embed_tokens.weight")
    config = to_config(
        encoder | {key: settings.get(key, 0.0) for key in SETTINGS},
        SETTINGS | _STACK_SETTINGS,
        **BLOCKS,
        **our_rotary_fields(encoder),
        **_windows(encoder, decoder),
        src_vocab_size=encoder["vocab_size"],
        tgt_vocab_size=decoder["vocab_size"],
        num_encoder_layers=encoder["num_hidden_layers"],
        num_decoder_layers=decoder["num_hidden_layers"],
        attention_scale=encoder["query_pre_attn_scalar"] ** -0.5,
        logit_softcap=decoder["final_logit_softcapping"],
        tie_output=settings.get("tie_word_embeddings", True) and is_copy,
    )
    return Transformer(config), _with_shifted_norms(saved.tensors, 1)


def _require_equal_stacks(encoder: dict, decoder: dict) -> None:
    first, second = ({**stack, "rope_parameters": our_rotary_fields(stack)} for stack in (encoder, decoder))
    for key in (*_STACK_SETTINGS, "query_pre_attn_scalar", "rope_parameters"):
        if first[key] != second[key]:
            raise InputError(f"the encoder and the decoder differ in {key}, which is not supported")


def _windows(*stacks: dict) -> dict[str, Any]:
    """The shortest `window_pattern` that gives both stacks their `layer_types`."""
    letters = {name: letter for letter, name in _LAYER_TYPES.items()}
    patterns = []
    for stack in stacks:
        types = stack.get("layer_types") or _layer_types("SF", min(stack["num_hidden_layers"], 1024))
        if unknown := sorted(set(types) - letters.keys()):
            raise InputError(f"{unknown[0]} in layer_types is not supported, only {' and '.join(letters)}")
        patterns.append("".join(letters[name] for name in types))
    shorter, longer = sorted(patterns, key=len)
    if not longer.startswith(shorter):
        raise InputError("the encoder and the decoder differ in layer_types, which is not supported")
    if "S" not in longer:
        return {"sliding_window": None}
    period = next(size for size in itertools.count(1) if longer.startswith(longer[size:]))
    return {"window_pattern": longer[:period]}


def _layer_types(pattern: str, depth: int) -> list[str]:
    return [_LAYER_TYPES[pattern[index % len(pattern)]] for index in range(depth)]


def _write(model: Transformer, weights: Tensors) -> tuple[dict, Tensors]:
    config, weights = model.config, untie_embeddings(model.config, weights)
    llama.require_dividing_heads("transformers' T5Gemma", config)
    scalar = config.attention_scale**-2 if config.attention_scale else config.head_width
    if not math.isclose(scalar, round(scalar)):
        fault = f"model.attention_scale={config.attention_scale} (it needs 1 / sqrt(n) for a whole number n)"
        refuse_unsupported("transformers' T5Gemma", {"attention_scale": fault})

    def stack(vocab_size: int, depth: int) -> dict:
        return {
            **from_config(config, _STACK_SETTINGS),
            **their_rope_settings(config),
            "model_type": "t5_gemma_module",
            "vocab_size": vocab_size,
            "num_hidden_layers": depth,
            "query_pre_attn_scalar": round(scalar),
            # transformers needs floats for the caps, and a window even if no layer uses it.
            "attn_logit_softcapping": config.attention_softcap and float(config.attention_softcap),
            "final_logit_softcapping": config.logit_softcap and float(config.logit_softcap),
            "sliding_window": config.sliding_window or config.max_len,
            "layer_types": _layer_types(config.window_pattern if config.sliding_window else "F", depth),
            "tie_word_embeddings": config.tie_output,
        }

    if config.tie_output:
        del weights["output/kernel"]
    settings = {
        "architectures": ["T5GemmaForConditionalGeneration"],
        "encoder": stack(config.src_vocab_size, config.num_encoder_layers),
        "decoder": stack(config.tgt_vocab_size, config.num_decoder_layers),
        "vocab_size": config.tgt_vocab_size,
        "tie_word_embeddings": config.tie_output,
    }
    return settings, _with_shifted_norms(to_tensors(weights, NAMES), -1)


def _with_special_ids(settings: dict, ids: dict) -> dict:
    """Each stack has the ids too, and in training the decoder starts from its `bos_token_id`."""
    of_stack = {key.replace("decoder_start", "bos"): token for key, token in ids.items() if key.endswith("_token_id")}
    return settings | ids | of_stack | {stack: settings[stack] | of_stack for stack in ("encoder", "decoder")}


FAMILY = Family(
    title="T5Gemma",
    settings=SETTINGS,
    names=NAMES,
    read=_read,
    conventions=(MARIAN_TAGS,),
    prefix="model.",
    skipped=(r"lm_head\.out_proj\.weight",),
    known=("encoder", "decoder", "vocab_size", "classifier_dropout_rate"),
    unlike_in_training=lambda settings: {"dropout_rate": _INNER_DROPOUT} if settings.get("dropout_rate") else {},
    models=(Transformer,),
    blocks=BLOCKS,
    carried=(
        *fields_of(_STACK_SETTINGS).values(),
        *ROTARY_FIELDS,
        *("src_vocab_size", "tgt_vocab_size", "num_encoder_layers", "num_decoder_layers", "attention_scale"),
        *("logit_softcap", "window_pattern", "share_embeddings", "tie_output", "padding_idx"),
    ),
    write=_write,
    with_special_ids=_with_special_ids,
)
