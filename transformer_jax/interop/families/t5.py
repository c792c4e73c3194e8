"""T5, and the models that differ from it only in settings and tokenizer: mT5, Flan-T5, MADLAD-400 and ByT5.

umT5 also has a relative bias in each layer.
"""

import dataclasses
import functools
from typing import Any

from transformer_jax.data.tokenizers.languages import Languages
from transformer_jax.data.tokenizers.pretrained import (
    T5_MODEL,
    TOKENIZER_JSON,
    ByteVocabulary,
    JsonVocabulary,
    added_token,
)
from transformer_jax.data.tokenizers.sentencepiece_vocabulary import parse_model
from transformer_jax.data.tokenizers.sentinels import sentinel_names
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.interop import tokenizer_json
from transformer_jax.interop.config_mapping import (
    Settings,
    our_activation,
    refuse_unsupported,
    their_activation,
    to_config,
)
from transformer_jax.interop.families.family import TIED_COPIES, Family, Saved
from transformer_jax.interop.tokenizer_files import (
    MARIAN_TAGS,
    Convention,
    TokenizerFolder,
    read_tokenizer,
    write_tokenizer_json,
)
from transformer_jax.interop.weight_mapping import (
    SHARED_EMBEDDING,
    SOURCE_EMBEDDING,
    TARGET_EMBEDDING,
    Names,
    Tensors,
    nested,
    to_tensors,
    untie_embeddings,
)
from transformer_jax.model.transformer import Transformer

_MAX_LEN = 5000  # Relative positions set no limit.
_INNER_DROPOUT = (
    "there is none inside feed-forward blocks or after final norms, "
    "and none on attention weights unless you set model.attention_dropout"
)
BLOCKS: dict[str, Any] = {
    "positions": "relative", "norm": "rms", "pre_norm": True, "use_bias": False, "scale_attention": False,
    "scale_embeddings": False, "share_embeddings": True, "output_bias": False,
}  # fmt: skip
SETTINGS: Settings = {
    "vocab_size": "tgt_vocab_size",
    "d_model": "d_model",
    "num_heads": "num_heads",
    "d_kv": "d_head",
    "d_ff": "d_ff",
    "num_layers": "num_encoder_layers",
    "num_decoder_layers": "num_decoder_layers",
    "dropout_rate": ("dropout", 0.1),
    "layer_norm_epsilon": ("norm_epsilon", 1e-6),
    "relative_attention_num_buckets": ("relative_buckets", 32),
    "relative_attention_max_distance": ("relative_max_distance", 128),
}
_ATTENTION = {"query": "q", "key": "k", "value": "v", "output": "o"}
_FEED_FORWARD = {"gate": "wi_0", "hidden": "wi", "output": "wo"}


def _block(path: str, module: str, name: str, parts: Names) -> Names:
    return {f"{path}_norm": f"{module}.layer_norm", **nested(path, f"{module}.{name}", parts)}


NAMES = {
    "shared_embedding": "shared",
    "encoder/relative_bias": "encoder.block.0.layer.0.SelfAttention.relative_attention_bias",
    **_block("encoder/layers_*/self_attention", "encoder.block.*.layer.0", "SelfAttention", _ATTENTION),
    **_block("encoder/layers_*/feed_forward", "encoder.block.*.layer.1", "DenseReluDense", _FEED_FORWARD),
    "encoder/final_norm": "encoder.final_layer_norm",
    "decoder/relative_bias": "decoder.block.0.layer.0.SelfAttention.relative_attention_bias",
    **_block("decoder/layers_*/self_attention", "decoder.block.*.layer.0", "SelfAttention", _ATTENTION),
    **_block("decoder/layers_*/cross_attention", "decoder.block.*.layer.1", "EncDecAttention", _ATTENTION),
    **_block("decoder/layers_*/feed_forward", "decoder.block.*.layer.2", "DenseReluDense", _FEED_FORWARD),
    "decoder/final_norm": "decoder.final_layer_norm",
    "output": "lm_head",
}
_UMT5_NAMES = NAMES | {
    f"{stack}/layers_*/relative_bias": f"{stack}.block.*.layer.0.SelfAttention.relative_attention_bias"
    for stack in ("encoder", "decoder")
}


def _tokenizer(folder: TokenizerFolder) -> Tokenizer | None:
    def sentinels(default: int) -> list[str]:
        return sentinel_names(folder.settings.get("extra_ids", default))

    if folder.settings["tokenizer_class"] == "ByT5Tokenizer":
        added = {str(token): added_token(text) for token, text in enumerate(sentinels(125), ByteVocabulary.FIRST_ADDED)}
        return folder.tokenizer(ByteVocabulary, {}, added | folder.added_tokens())
    if folder.has(TOKENIZER_JSON) or not folder.has(T5_MODEL):
        return read_tokenizer(folder)
    files, last = folder.read([T5_MODEL]), sentinels(100)[::-1]
    pieces = [entry.piece for entry in parse_model(files[T5_MODEL]).pieces]
    files[TOKENIZER_JSON] = tokenizer_json.from_published(files[T5_MODEL], pieces + last, map(added_token, last))
    return folder.tokenizer(JsonVocabulary, files, folder.added_tokens())


def _read(saved: Saved, share_relative_bias: bool = True) -> tuple[Transformer, Tensors]:
    saved, settings = saved.with_shared_embedding(), saved.settings
    projection = settings.get("feed_forward_proj", "relu")
    activation = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    # transformers 5 writes tie_word_embeddings=true whatever the model is, so the tensors decide.
    declared_tied = settings.get("tie_word_embeddings", True)
    config = to_config(
        settings | {"num_decoder_layers": settings.get("num_decoder_layers") or settings["num_layers"]},
        SETTINGS,
        **BLOCKS,
        share_relative_bias=share_relative_bias,
        max_len=_MAX_LEN,
        activation=our_activation(settings.get("dense_act_fn") or activation),
        gated=settings.get("is_gated_act", projection.startswith("gated-")),
        tie_output=declared_tied and saved.is_copy("lm_head.weight", "shared.weight"),
        scale_output=settings.get("scale_decoder_outputs", declared_tied),
    )
    return Transformer(config), {name.replace(".wi_1.", ".wi."): tensor for name, tensor in saved.tensors.items()}


def _read_mt5(saved: Saved) -> tuple[Transformer, Tensors]:
    """mT5 has the blocks of T5 1.1, whatever its settings leave out."""
    settings = {"feed_forward_proj": "gated-gelu"} | saved.settings | {"scale_decoder_outputs": False}
    return _read(saved._replace(settings=settings))


def _read_umt5(saved: Saved) -> tuple[Transformer, Tensors]:
    settings = {"feed_forward_proj": "gated-gelu"} | saved.settings
    return _read(saved._replace(settings=settings), share_relative_bias=False)


def _write(architecture: str, names: Names, model: Transformer, weights: Tensors) -> tuple[dict, Tensors]:
    config, weights = model.config, untie_embeddings(model.config, weights)
    if config.gated and config.activation == "gelu":  # In transformers, "gated-gelu" means the tanh form.
        refuse_unsupported(
            "transformers' gated T5", {"activation": "model.activation=gelu (it needs relu or gelu_tanh or silu)"}
        )
    weights[SHARED_EMBEDDING] = weights.pop(SOURCE_EMBEDDING)
    del weights[TARGET_EMBEDDING]
    # T5 has one switch for tying and scaling, so any other pairing gets an untied output layer.
    tied, output = config.tie_output and config.scale_output, weights.pop("output/kernel")
    if not tied:
        weights["output/kernel"] = output * (config.d_model**-0.5 if config.scale_output else 1)
    tensors = to_tensors(weights, names)
    if config.gated:
        tensors = {name.replace(".wi.", ".wi_1."): tensor for name, tensor in tensors.items()}
    projection = ("gated-" * config.gated + their_activation(config)).replace("gated-gelu_new", "gated-gelu")
    settings = {"feed_forward_proj": projection, "tie_word_embeddings": tied}
    return {"architectures": [architecture], **settings}, tensors


FAMILY = Family(
    title="T5",
    settings=SETTINGS,
    names=NAMES,
    read=_read,
    read_tokenizer=_tokenizer,
    conventions=(Convention(Languages(tag="<2{}>", target_tag="text"), r"[a-z]{2,3}([_-]\w+)*"), MARIAN_TAGS),
    skipped=(*TIED_COPIES, r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight"),
    known=(
        *("feed_forward_proj", "dense_act_fn", "is_gated_act", "scale_decoder_outputs"),
        *("initializer_factor", "n_positions"),
    ),
    unlike_in_training=lambda settings: {"dropout_rate": _INNER_DROPOUT} if settings.get("dropout_rate") else {},
    models=(Transformer,),
    blocks=BLOCKS,
    carried=("max_len", "activation", "gated", "tie_output", "scale_output", "padding_idx"),
    write=functools.partial(_write, "T5ForConditionalGeneration", NAMES),
)
# It is exported as T5, which computes the same.
MT5 = dataclasses.replace(FAMILY, title="mT5", read=_read_mt5, models=())
UMT5 = dataclasses.replace(
    FAMILY,
    title="umT5",
    names=_UMT5_NAMES,
    read=_read_umt5,
    known=(*FAMILY.known, "scalable_attention"),
    blocks=BLOCKS | {"share_relative_bias": False},
    write=functools.partial(_write, "UMT5ForConditionalGeneration", _UMT5_NAMES),
    write_tokenizer=write_tokenizer_json,
)
