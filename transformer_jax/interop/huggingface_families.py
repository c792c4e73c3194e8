"""How each Hugging Face family's settings and tensor names map onto our blocks."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from transformer_jax.checkpoints.description import Model
from transformer_jax.errors import InputError
from transformer_jax.interop.names import Renames, Tensors, split_fused
from transformer_jax.model.config import Activation, TransformerConfig
from transformer_jax.model.transformer import Transformer
from transformer_jax.model.variants.decoder_only import Gpt2
from transformer_jax.model.variants.front_ends import Bert, Vit

ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu", "gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh", "silu": "silu", "swish": "silu",
}  # fmt: skip
BART_POSITION_OFFSET = 2
_T5_MAX_LEN = 5000  # Relative positions have no limit of their own.


@dataclasses.dataclass(frozen=True)
class Family:
    """
    Attributes:
        build: From `config.json` and the tensors, our module and the tensors in the form that `renames` names.
        renames: Substitutions that turn a path of ours into their name.
        skipped: Patterns for the only tensors that may go unused: copies of tied tables, buffers, pre-training heads.
        only: Settings that we support only at this value.
    """

    build: Callable[[dict, Tensors], tuple[Model, Tensors]]
    renames: Renames
    skipped: tuple[str, ...]
    only: dict[str, Any] = dataclasses.field(default_factory=dict)


def _t5(settings: dict, tensors: Tensors) -> tuple[Model, Tensors]:
    projection = settings.get("feed_forward_proj", "relu")
    # transformers 5 writes tie_word_embeddings=true whatever the model is, so the tensors decide.
    declared_tied = settings.get("tie_word_embeddings", True)
    tensors = _with_shared_table(tensors, "shared.weight")
    config = TransformerConfig(
        **_one_vocabulary(settings),
        d_model=settings["d_model"],
        num_heads=settings["num_heads"],
        d_head=settings["d_kv"],
        d_ff=settings["d_ff"],
        num_encoder_layers=settings["num_layers"],
        num_decoder_layers=settings.get("num_decoder_layers") or settings["num_layers"],
        dropout=settings.get("dropout_rate", 0.1),
        max_len=_T5_MAX_LEN,
        relative_buckets=settings.get("relative_attention_num_buckets", 32),
        relative_max_distance=settings.get("relative_attention_max_distance", 128),
        norm_epsilon=settings.get("layer_norm_epsilon", 1e-6),
        activation=_activation("gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")),
        gated=projection.startswith("gated-"),
        tie_output=declared_tied and _is_copy(tensors, "lm_head.weight", "shared.weight"),
        scale_output=settings.get("scale_decoder_outputs", declared_tied),
        **T5_BLOCKS,
    )
    return Transformer(config), {name.replace(".wi_1.", ".wi."): tensor for name, tensor in tensors.items()}


T5_BLOCKS: dict[str, Any] = {
    "positions": "relative", "norm": "rms", "pre_norm": True, "use_bias": False, "scale_attention": False,
    "scale_embeddings": False, "share_embeddings": True, "output_bias": False, "embedding_norm": False,
}  # fmt: skip
_T5_RENAMES = (
    ("^shared_embedding", "shared"),
    ("^output", "lm_head"),
    ("relative_bias", "block/0/layer/0/SelfAttention/relative_attention_bias"),
    ("final_norm", "final_layer_norm"),
    (r"layers_(\d+)", r"block/\1/layer"),
    ("(self_attention)", r"0/\1"),
    ("(cross_attention)", r"1/\1"),
    ("(encoder/.*)(feed_forward)", r"\g<1>1/\2"),
    ("(decoder/.*)(feed_forward)", r"\g<1>2/\2"),
    ("(self_attention|cross_attention|feed_forward)_norm", "layer_norm"),
    ("attention/([qkvo])[a-z]+/", r"attention/\1/"),
    ("self_attention", "SelfAttention"),
    ("cross_attention", "EncDecAttention"),
    ("feed_forward/gate", "DenseReluDense/wi_0"),
    ("feed_forward/hidden", "DenseReluDense/wi"),
    ("feed_forward/output", "DenseReluDense/wo"),
)


def _bart_or_marian(settings: dict, tensors: Tensors) -> tuple[Model, Tensors]:
    is_bart = settings["model_type"] == "bart"
    for setting in ("attention_heads", "ffn_dim"):
        if settings[f"encoder_{setting}"] != settings[f"decoder_{setting}"]:
            raise InputError(f"decoder_{setting} differs from encoder_{setting}, which is not supported")
    if (settings.get("decoder_vocab_size") or settings["vocab_size"]) != settings["vocab_size"]:
        raise InputError("a decoder_vocab_size that differs from vocab_size is not supported")
    tensors = _with_shared_table({name.removeprefix("model."): t for name, t in tensors.items()}, "shared.weight")
    one_table = settings.get("share_encoder_decoder_embeddings", True) and all(
        _is_copy(tensors, f"{stack}.embed_tokens.weight", "shared.weight") for stack in ("encoder", "decoder")
    )
    target_table = "shared.weight" if one_table else "decoder.embed_tokens.weight"
    config = TransformerConfig(
        **_one_vocabulary(settings),
        d_model=settings["d_model"],
        num_heads=settings["encoder_attention_heads"],
        d_ff=settings["encoder_ffn_dim"],
        num_encoder_layers=settings["encoder_layers"],
        num_decoder_layers=settings["decoder_layers"],
        dropout=settings.get("dropout", 0.1),
        attention_dropout=settings.get("attention_dropout", 0.0),
        max_len=settings["max_position_embeddings"],
        activation=_activation(settings.get("activation_function", "gelu")),
        scale_embeddings=settings.get("scale_embedding", False),
        positions="learned" if is_bart else "sines_then_cosines",
        embedding_norm=is_bart,
        share_embeddings=one_table,
        tie_output=settings.get("tie_word_embeddings", True) and _is_copy(tensors, "lm_head.weight", target_table),
        output_bias="final_logits_bias" in tensors,
    )
    for name, tensor in tensors.items():
        if name == "final_logits_bias":
            tensors[name] = tensor.ravel()
        elif is_bart and "embed_positions" in name:
            tensors[name] = tensor[BART_POSITION_OFFSET:]
    return Transformer(config), tensors


_BART_RENAMES = (
    ("^shared_embedding", "shared"),
    ("^output/bias", "final_logits_bias"),
    ("^output", "lm_head"),
    ("^src_embedding", "encoder"),
    ("^tgt_embedding", "decoder"),
    ("/(tokens|positions)/", r"/embed_\1/"),
    ("/norm/", "/layernorm_embedding/"),
    ("final_norm", "layer_norm"),
    (r"layers_(\d+)", r"layers/\1"),
    ("attention/output", "attention/out_proj"),
    ("attention/([qkv])[a-z]+/", r"attention/\1_proj/"),
    ("attention_norm", "attention_layer_norm"),
    ("self_attention", "self_attn"),
    ("cross_attention", "encoder_attn"),
    ("feed_forward_norm", "final_layer_norm"),
    ("feed_forward/hidden", "fc1"),
    ("feed_forward/output", "fc2"),
)


def _bert(settings: dict, tensors: Tensors) -> tuple[Model, Tensors]:
    def modern(name: str) -> str:
        return name.removeprefix("bert.").replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    tensors = {modern(name): tensor for name, tensor in tensors.items()}
    config = _encoder_only(settings, **_one_vocabulary(settings), max_len=settings["max_position_embeddings"])
    has_pooler = "pooler.dense.weight" in tensors
    return Bert(config, num_token_types=settings.get("type_vocab_size", 2), has_pooler=has_pooler), tensors


_BERT_RENAMES = (
    ("^tokens", "embeddings/word_embeddings"),
    ("^token_types", "embeddings/token_type_embeddings"),
    ("^positions", "embeddings/position_embeddings"),
    ("^embedding_norm", "embeddings/LayerNorm"),
    ("^pooler", "pooler/dense"),
    (r"layers_(\d+)", r"layer/\1"),
    ("self_attention_norm", "attention/output/LayerNorm"),
    ("self_attention/output", "attention/output/dense"),
    ("self_attention", "attention/self"),
    ("feed_forward_norm", "output/LayerNorm"),
    ("feed_forward/hidden", "intermediate/dense"),
    ("feed_forward/output", "output/dense"),
)


def _gpt2(settings: dict, tensors: Tensors) -> tuple[Model, Tensors]:
    # GPT-2 stores its kernels as [in, out], unlike the rest of PyTorch.
    tensors = {
        name.removeprefix("transformer."): tensor.T if re.search(r"\.c_\w+\.weight$", name) else tensor
        for name, tensor in tensors.items()
    }
    if not _is_copy(tensors, "lm_head.weight", "wte.weight"):
        raise InputError("a GPT-2 whose lm_head is not tied to its embeddings is not supported")
    config = TransformerConfig(
        **_one_vocabulary(settings),
        d_model=settings["n_embd"],
        num_heads=settings["n_head"],
        d_ff=settings.get("n_inner") or 4 * settings["n_embd"],
        num_decoder_layers=settings["n_layer"],
        dropout=settings.get("resid_pdrop", 0.1),
        attention_dropout=settings.get("attn_pdrop", 0.1),
        max_len=settings["n_positions"],
        norm_epsilon=settings.get("layer_norm_epsilon", 1e-5),
        activation=_activation(settings.get("activation_function", "gelu_new")),
        scale_attention=settings.get("scale_attn_weights", True),
        positions="learned",
        pre_norm=True,
    )
    return Gpt2(config), split_fused(tensors, r"\.c_attn\.", ".{}.")


_GPT2_RENAMES = (
    ("^embedding/tokens", "wte"),
    ("^embedding/positions", "wpe"),
    ("^decoder/final_norm", "ln_f"),
    (r"^decoder/layers_(\d+)", r"h/\1"),
    ("self_attention_norm", "ln_1"),
    ("feed_forward_norm", "ln_2"),
    ("/output/", "/c_proj/"),
    ("/hidden/", "/c_fc/"),
    ("self_attention", "attn"),
    ("feed_forward", "mlp"),
)


def _vit(settings: dict, tensors: Tensors) -> tuple[Model, Tensors]:
    tensors = {name.removeprefix("vit."): tensor for name, tensor in tensors.items()}
    size, patch = settings["image_size"], settings["patch_size"]
    if not (isinstance(size, int) and isinstance(patch, int)):
        raise InputError("an image_size or patch_size that is not one number is not supported")
    config = _encoder_only(settings, max_len=(size // patch) ** 2 + 1, pre_norm=True)
    for name, tensor in tensors.items():
        if name == "embeddings.patch_embeddings.projection.weight":
            tensors[name] = np.moveaxis(tensor, 1, -1).reshape(len(tensor), -1)
        elif name in ("embeddings.cls_token", "embeddings.position_embeddings"):
            tensors[name] = tensor.squeeze()
    names = settings.get("id2label", {})
    labels = tuple(names.get(str(index), f"LABEL_{index}") for index in range(len(tensors.get("classifier.bias", ()))))
    return Vit(
        config, image_size=size, patch_size=patch, channels=settings.get("num_channels", 3), labels=labels
    ), tensors


_VIT_RENAMES = (
    ("^patches", "embeddings/patch_embeddings/projection"),
    ("^class_token", "embeddings/cls_token"),
    ("^positions/embedding", "embeddings/position_embeddings"),
    ("^encoder/final_norm", "layernorm"),
    ("self_attention_norm", "layernorm_before"),
    ("feed_forward_norm", "layernorm_after"),
    ("self_attention/(query|key|value)", r"attention/attention/\1"),
    *_BERT_RENAMES,
)

_TIED_COPIES = (r"(en|de)coder\.embed_tokens\.weight", r"lm_head\.weight", r"shared\.weight")
_POST_NORM = {"normalize_before": False, "add_final_layer_norm": False}

FAMILIES = {
    "t5": Family(
        _t5,
        _T5_RENAMES,
        (*_TIED_COPIES, r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight"),
    ),
    "bart": Family(_bart_or_marian, _BART_RENAMES, _TIED_COPIES, _POST_NORM),
    "marian": Family(_bart_or_marian, _BART_RENAMES, (*_TIED_COPIES, r".*\.embed_positions\.weight"), _POST_NORM),
    "bert": Family(
        _bert,
        _BERT_RENAMES,
        (r"cls\..*", r"embeddings\.position_ids"),
        {"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False},
    ),
    "gpt2": Family(
        _gpt2,
        _GPT2_RENAMES,
        (r"h\.\d+\.attn\.(masked_)?bias", r"lm_head\.weight"),
        {"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False, "tie_word_embeddings": True},
    ),
    "vit": Family(_vit, _VIT_RENAMES, (r"pooler\..*",), {"qkv_bias": True}),
}


def _encoder_only(settings: dict, **more: Any) -> TransformerConfig:
    return TransformerConfig(
        d_model=settings["hidden_size"],
        num_heads=settings["num_attention_heads"],
        d_ff=settings["intermediate_size"],
        num_encoder_layers=settings["num_hidden_layers"],
        dropout=settings.get("hidden_dropout_prob", 0.0),
        attention_dropout=settings.get("attention_probs_dropout_prob", 0.0),
        norm_epsilon=settings.get("layer_norm_eps", 1e-12),
        activation=_activation(settings.get("hidden_act", "gelu")),
        positions="learned",
        **more,
    )


def _one_vocabulary(settings: dict) -> dict[str, Any]:
    return {"src_vocab_size": settings["vocab_size"], "tgt_vocab_size": settings["vocab_size"]}


def _activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise InputError(f"the activation {name} is not supported, only {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def _is_copy(tensors: Tensors, name: str, original: str) -> bool:
    return name not in tensors or original not in tensors or np.array_equal(tensors[name], tensors[original])


def _with_shared_table(tensors: Tensors, shared: str) -> Tensors:
    """Of a tied table's names, a file may keep any one."""
    copies = [name for name in tensors if name.endswith("embed_tokens.weight")]
    return tensors if shared in tensors or not copies else tensors | {shared: tensors[copies[0]]}
