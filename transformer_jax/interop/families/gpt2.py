"""GPT-2."""

import re
from typing import Any

from transformer_jax.errors import InputError
from transformer_jax.interop.config_mapping import Settings, to_config
from transformer_jax.interop.families.family import UNREAD_BY_DECODERS, Family, Saved
from transformer_jax.interop.weight_mapping import Tensors, fold_scales, nested, to_tensors
from transformer_jax.model.variants.decoder_only import Gpt2, LanguageModel

BLOCKS: dict[str, Any] = {"positions": "learned", "pre_norm": True}
SETTINGS: Settings = {
    "vocab_size": "tgt_vocab_size",
    "n_embd": "d_model",
    "n_head": "num_heads",
    "n_inner": "d_ff",
    "n_layer": "num_decoder_layers",
    "n_positions": "max_len",
    "resid_pdrop": ("dropout", 0.1),
    "attn_pdrop": ("attention_dropout", 0.1),
    "layer_norm_epsilon": ("norm_epsilon", 1e-5),
    "activation_function": ("activation", "gelu_new"),
    "scale_attn_weights": ("scale_attention", True),
}
_OF_OTHER_HEADS = (
    "summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels", "summary_first_dropout",
)  # fmt: skip
_LAYER = {
    "self_attention_norm": "ln_1",
    "self_attention/query": "attn.c_attn",
    "self_attention/key": "attn.c_attn",
    "self_attention/value": "attn.c_attn",
    "self_attention/output": "attn.c_proj",
    "feed_forward_norm": "ln_2",
    "feed_forward/hidden": "mlp.c_fc",
    "feed_forward/output": "mlp.c_proj",
}
NAMES = {
    "embedding/tokens": "transformer.wte",
    "embedding/positions": "transformer.wpe",
    **nested("decoder/layers_*", "transformer.h.*", _LAYER),
    "decoder/final_norm": "transformer.ln_f",
}


def _transposed(tensors: Tensors) -> Tensors:
    """GPT-2 stores its kernels as `[in, out]`, unlike the rest of PyTorch."""
    return {name: tensor.T if re.search(r"\.c_\w+\.weight$", name) else tensor for name, tensor in tensors.items()}


def _read(saved: Saved) -> tuple[Gpt2, Tensors]:
    if not saved.is_copy("lm_head.weight", "wte.weight"):
        raise InputError("a GPT-2 whose lm_head is not tied to its embeddings is not supported")
    settings = saved.settings | {"n_inner": saved.settings.get("n_inner") or 4 * saved.settings["n_embd"]}
    config = to_config(settings, SETTINGS, **BLOCKS, scale_embeddings=False, tie_output=True, output_bias=False)
    return Gpt2(config, start_token=saved.adds_start_token), _transposed(saved.tensors)


def _unlike_in_training(settings: dict) -> dict[str, str]:
    rate = settings.get("resid_pdrop", 0.1)
    return {} if settings.get("embd_pdrop", rate) == rate else {"embd_pdrop": "the embeddings get resid_pdrop"}


def _write(model: LanguageModel, weights: Tensors) -> tuple[dict, Tensors]:
    settings = {"architectures": ["GPT2LMHeadModel"], "embd_pdrop": model.config.dropout}
    return settings, _transposed(to_tensors(fold_scales(model.config, weights, tied=True), NAMES))


FAMILY = Family(
    title="GPT-2",
    settings=SETTINGS,
    names=NAMES,
    read=_read,
    prefix="transformer.",
    skipped=(r"h\.\d+\.attn\.(masked_)?bias", r"lm_head\.weight"),
    only={"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False, "tie_word_embeddings": True},
    known=("embd_pdrop", "n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn", *_OF_OTHER_HEADS),
    unlike_in_training=_unlike_in_training,
    models=(LanguageModel, Gpt2),
    blocks=BLOCKS | {"tie_output": True, "output_bias": False},
    carried=("scale_embeddings", "scale_output", "padding_idx", *UNREAD_BY_DECODERS),
    write=_write,
)
