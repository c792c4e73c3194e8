"""Writing a folder that CTranslate2 runs."""

import json
from typing import Any, Literal

import numpy as np

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.data.tokenizers.speech_tokens import SpeechTokens
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, new_folder
from transformer_jax.interop.config_mapping import fields_of, refuse_unsupported, unsupported_options
from transformer_jax.interop.families import whisper
from transformer_jax.interop.tokenizer_files import all_pieces, require_tokenizer
from transformer_jax.interop.weight_mapping import (
    TARGET_EMBEDDING,
    Tensors,
    flat_weights,
    repeat_kv_heads,
    untie_embeddings,
)
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.embeddings import FIXED_POSITIONS
from transformer_jax.model.transformer import Transformer
from transformer_jax.model.variants.whisper import Whisper

_ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "gelu_tanh": "GELUTanh", "silu": "SWISH"}
_NEVER = -1e4  # A bias that no logit makes up for, and that float16 can hold.
_CARRIED = (
    "src_vocab_size", "tgt_vocab_size", "d_model", "num_heads", "num_kv_heads", "d_head", "d_ff", "num_encoder_layers",
    "num_decoder_layers", "max_len", "relative_buckets", "relative_max_distance", "rotary_base", "scale_embeddings",
    "padding_idx", "share_embeddings", "tie_output", "output_bias", "scale_output", "pre_norm", "norm_epsilon",
    "embedding_norm", "use_bias", "gated", "scale_attention",
)  # fmt: skip
_CHOICES = {
    "positions": ("sinusoidal", "sines_then_cosines", "fairseq", "learned", "relative", "rotary"),
    "norm": ("layer", "rms"),
    "activation": tuple(_ACTIVATIONS),
}


def export_ctranslate2(bundle: Bundle, path: AnyPath, quantization: Literal["int8"] | None = None) -> None:
    """The model takes plain pieces and adds the end token itself. The tokenizer's files are written too.

    A model with source language tags takes all special tokens from the caller, as after CTranslate2's converter.
    With `quantization`, kernels and embedding matrices are stored as integers, with one scale for each row.
    """
    if type(bundle.model) is Whisper:
        return _export_whisper(bundle, path, quantization)
    if type(bundle.model) is not Transformer:
        raise InputError(
            f"the export to CTranslate2 takes only our Transformer and Whisper, not a {type(bundle.model).__name__}; "
            "--format huggingface takes our other classes, and jax.export any"
        )
    config, tokenizer = bundle.model.config, require_tokenizer(bundle)
    # It can leave out the final norm of pre-norm layers, but not add one after post-norm layers.
    refuse_unsupported(
        "CTranslate2", unsupported_options(config, (*_CARRIED, "final_norm") if config.pre_norm else _CARRIED, _CHOICES)
    )
    weights = untie_embeddings(config, repeat_kv_heads(config, flat_weights(bundle.variables)))
    # The format has no list of forbidden ids. Models trained here learn to avoid them, so their scores can stay exact.
    ids, must_suppress = np.arange(config.tgt_vocab_size), bundle.decoding.renormalize or tokenizer.is_pretrained
    if (forbidden := (ids >= tokenizer.vocab_size) | (np.isin(ids, tokenizer.unused_ids) & must_suppress)).any():
        weights["output/bias"] = np.where(forbidden, _NEVER, weights.get("output/bias", 0)).astype(np.float32)
    spec = _empty_spec(config)
    _fill_stack(spec.encoder, spec.encoder.embeddings[0], "encoder", "src_embedding", config, weights)
    _fill_stack(spec.decoder, spec.decoder.embeddings, "decoder", "tgt_embedding", config, weights)
    _fill_linear(spec.decoder.projection, weights, "output")
    if config.scale_output:
        spec.decoder.scale_outputs = config.d_model**-0.5

    spec.register_source_vocabulary(all_pieces(tokenizer.source_side, config.src_vocab_size))
    spec.register_target_vocabulary(all_pieces(tokenizer, config.tgt_vocab_size))
    *opening, _ = tokenizer.source.encode([""], add_special_tokens=True)[0]
    spec.config.decoder_start_token, spec.config.eos_token = tokenizer.pieces([tokenizer.start_id, tokenizer.eos_id])
    spec.config.bos_token = (tokenizer.source_side.pieces(opening) or tokenizer.pieces([tokenizer.start_id]))[0]
    spec.config.add_source_bos, spec.config.add_source_eos = bool(opening), True
    if tokenizer.languages.source_tag:
        spec.config.bos_token, spec.config.add_source_bos, spec.config.add_source_eos = "<s>", False, False
    if tokenizer.languages.target_tag == "start":  # The target prefix gives it.
        spec.config.decoder_start_token = None
    spec.config.layer_norm_epsilon = config.norm_epsilon
    _write(spec, quantization, path, tokenizer.files())


def _export_whisper(bundle: Bundle, path: AnyPath, quantization: Literal["int8"] | None) -> None:
    """With the files that faster-whisper reads beside the model."""
    model, config, tokenizer = bundle.model, bundle.model.config, require_tokenizer(bundle)
    carried = [*fields_of(whisper.SETTINGS).values(), "tie_output"]
    refuse_unsupported(
        "CTranslate2's Whisper", unsupported_options(config, carried, whisper.BLOCKS | {"activation": "gelu"})
    )
    weights, generation = flat_weights(bundle.variables), whisper.generation_settings(bundle)
    weights.setdefault("output/kernel", weights[TARGET_EMBEDDING].T)
    spec = _specs().WhisperSpec(
        config.num_encoder_layers, config.num_heads, config.num_decoder_layers, config.num_heads
    )
    for name in ("conv1", "conv2"):
        convolution = getattr(spec.encoder, name)
        convolution.weight, convolution.bias = (
            whisper.as_convolution(weights[f"{name}/kernel"].T),
            weights[f"{name}/bias"],
        )
    spec.encoder.position_encodings.encodings = weights["frame_positions/embedding"]
    _fill_layers(spec.encoder, "encoder", config, weights)
    _fill_stack(spec.decoder, spec.decoder.embeddings, "decoder", "tgt_embedding", config, weights)
    _fill_linear(spec.decoder.projection, weights, "output")
    spec.register_vocabulary(all_pieces(tokenizer, config.tgt_vocab_size))
    spec.config.suppress_ids, spec.config.suppress_ids_begin = tokenizer.unused_ids, generation["begin_suppress_tokens"]
    spec.config.lang_ids = sorted(SpeechTokens.language_codes(tokenizer))
    spec.config.alignment_heads = model.timing_heads
    preprocessor = json.dumps(whisper.preprocessor_settings(model)).encode()
    _write(spec, quantization, path, tokenizer.files() | {whisper.PREPROCESSOR: preprocessor})


def _write(spec: Any, quantization: Literal["int8"] | None, path: AnyPath, files: dict[str, bytes]) -> None:
    spec.validate()
    spec.optimize(quantization)
    with new_folder(path, last="model.bin") as folder:
        spec.save(str(folder))
        for name, content in files.items():
            (folder / name.replace(".spm", ".model")).write_bytes(content)


def _specs() -> Any:
    try:
        from ctranslate2 import specs
    except ImportError as error:
        raise InputError("this export needs CTranslate2: pip install ctranslate2") from error
    return specs


def _empty_spec(config: TransformerConfig) -> Any:
    specs = _specs()
    options = {
        "pre_norm": config.pre_norm,
        "no_final_norm": not config.has_final_norm,
        "activation": specs.Activation[_ACTIVATIONS[config.activation]],
        "layernorm_embedding": config.embedding_norm,
        "relative_attention_bias": config.positions == "relative",
        "ffn_glu": config.gated,
        "rms_norm": config.norm == "rms",
        "head_dim": config.d_head,
    }
    if config.positions == "rotary":
        options |= {"rotary_dim": 0, "rotary_interleave": False, "rotary_base": config.rotary_base}
    return specs.TransformerSpec(
        specs.TransformerEncoderSpec(config.num_encoder_layers, config.num_heads, **options),
        specs.TransformerDecoderSpec(config.num_decoder_layers, config.num_heads, **options),
    )


def _fill_stack(
    spec: Any, tokens: Any, stack: str, embedding: str, config: TransformerConfig, weights: Tensors
) -> None:
    tokens.weight, spec.scale_embeddings = weights[f"{embedding}/tokens/embedding"], config.scale_embeddings
    if hasattr(spec, "position_encodings"):
        # CTranslate2's sinusoids differ from the paper's, so the encodings are always stored.
        spec.position_encodings.encodings = _position_embeddings(
            config, weights.get(f"{embedding}/positions/embedding")
        )
    if config.embedding_norm:
        _fill_norm(spec.layernorm_embedding, weights, f"{embedding}/norm")
    _fill_layers(spec, stack, config, weights)


def _fill_layers(spec: Any, stack: str, config: TransformerConfig, weights: Tensors) -> None:
    if config.has_final_norm:
        _fill_norm(spec.layer_norm, weights, f"{stack}/final_norm")
    for index, layer in enumerate(spec.layer):
        path = f"{stack}/layers_{index}"
        _fill_attention(layer.self_attention, config, weights, f"{path}/self_attention", [("query", "key", "value")])
        if config.positions == "relative":
            layer.self_attention.relative_attention_bias = weights[f"{stack}/relative_bias/embedding"]
            layer.self_attention.relative_attention_max_distance = np.int32(config.relative_max_distance)
        if stack == "decoder":
            _fill_attention(layer.attention, config, weights, f"{path}/cross_attention", [("query",), ("key", "value")])
        _fill_norm(layer.ffn.layer_norm, weights, f"{path}/feed_forward_norm")
        _fill_linear(layer.ffn.linear_0, weights, f"{path}/feed_forward/{'gate' if config.gated else 'hidden'}")
        if config.gated:
            _fill_linear(layer.ffn.linear_0_noact, weights, f"{path}/feed_forward/hidden")
        _fill_linear(layer.ffn.linear_1, weights, f"{path}/feed_forward/output")


def _position_embeddings(config: TransformerConfig, learned: np.ndarray | None) -> np.ndarray:
    shape = (config.max_len, config.d_model)
    encodings = FIXED_POSITIONS[config.positions](*shape) if config.positions in FIXED_POSITIONS else learned
    return np.zeros(shape, np.float32) if encodings is None else np.array(encodings, order="C")


def _fill_attention(
    spec: Any, config: TransformerConfig, weights: Tensors, path: str, fused: list[tuple[str, ...]]
) -> None:
    spec.queries_scale = config.head_width**-0.5 if config.scale_attention else 1.0
    _fill_norm(spec.layer_norm, weights, f"{path}_norm")
    for linear, names in zip(spec.linear, [*fused, ("output",)], strict=True):
        _fill_linear(linear, weights, *(f"{path}/{name}" for name in names))


def _fill_linear(spec: Any, weights: Tensors, *paths: str) -> None:
    spec.weight = np.ascontiguousarray(np.concatenate([weights[f"{path}/kernel"].T for path in paths]))
    if f"{paths[0]}/bias" in weights:
        spec.bias = np.concatenate([weights[f"{path}/bias"] for path in paths])


def _fill_norm(spec: Any, weights: Tensors, path: str) -> None:
    spec.gamma = weights[f"{path}/scale"]
    if f"{path}/bias" in weights:
        spec.beta = weights[f"{path}/bias"]
