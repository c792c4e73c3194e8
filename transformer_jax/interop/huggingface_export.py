"""Writing a folder that transformers loads as a T5, BART, Marian or Pegasus model."""

import re
from pathlib import Path

import numpy as np

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.checkpoints.tensor_files import write_json, write_tensors
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.data.tokenizers.learned import FILE_NAME, Tokenizer
from transformer_jax.data.tokenizers.pretrained import JsonTokenizer
from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.files import new_folder
from transformer_jax.interop.exporting import plain_weights, require, vocabulary
from transformer_jax.interop.huggingface_families import ACTIVATIONS, BART_POSITION_OFFSET, FAMILIES, T5_BLOCKS
from transformer_jax.interop.names import Tensors, flipped, torch_name
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.embeddings import sines_first, sinusoidal_positions

_SOURCE_TABLE, _TARGET_TABLE = "src_embedding/tokens/embedding", "tgt_embedding/tokens/embedding"
# transformers has no cap that follows the source, and would otherwise stop after 20 tokens.
_DEFAULT_MAX_LENGTH = 512


def export_huggingface(bundle: Bundle, path: Path) -> None:
    config, weights, tokenizer = plain_weights(bundle)
    settings, tensors = (_as_t5 if config.positions == "relative" else _as_bart_like)(config, weights)
    ids = {
        "pad_token_id": tokenizer.pad_id,
        "eos_token_id": tokenizer.eos_id,
        "decoder_start_token_id": tokenizer.start_id,
    }
    settings |= {"vocab_size": config.tgt_vocab_size, "d_model": config.d_model, "is_encoder_decoder": True, **ids}
    with new_folder(path) as folder:
        write_json(folder / "config.json", settings)
        write_json(folder / "generation_config.json", ids | _generation(bundle.decoding, config, tokenizer))
        write_tensors(folder / "model.safetensors", tensors, {"format": "pt"})
        _write_tokenizer(folder, tokenizer, config)


def _as_t5(config: TransformerConfig, weights: Tensors) -> tuple[dict, Tensors]:
    require(config, "transformers' T5", **T5_BLOCKS, final_norm=True, num_experts=1)
    weights["shared_embedding/embedding"] = weights.pop(_SOURCE_TABLE)
    del weights[_TARGET_TABLE]
    # T5 has one switch for tying and scaling, so any other pairing gets an output layer of its own.
    tied = config.tie_output and config.scale_output
    output = weights.pop("output/kernel")
    if not tied:
        weights["output/kernel"] = output * (config.d_model**-0.5 if config.scale_output else 1)
    tensors = _renamed(weights, "t5")
    if config.gated:
        tensors = {name.replace(".wi.", ".wi_1."): tensor for name, tensor in tensors.items()}
        # Their "gated-gelu" means the tanh form, and no name means the exact one.
        require(config, "transformers' gated T5", activation=("relu", "gelu_tanh", "silu"))
    projection = "gated-" * config.gated + _activation(config)
    settings = {
        "model_type": "t5",
        "architectures": ["T5ForConditionalGeneration"],
        "d_kv": config.head_width,
        "d_ff": config.d_ff,
        "num_heads": config.num_heads,
        "num_layers": config.num_encoder_layers,
        "num_decoder_layers": config.num_decoder_layers,
        "dropout_rate": config.dropout,
        "layer_norm_epsilon": config.norm_epsilon,
        "relative_attention_num_buckets": config.relative_buckets,
        "relative_attention_max_distance": config.relative_max_distance,
        "feed_forward_proj": projection.replace("gated-gelu_new", "gated-gelu"),
        "tie_word_embeddings": tied,
    }
    return settings, tensors


def _as_bart_like(config: TransformerConfig, weights: Tensors) -> tuple[dict, Tensors]:
    """The three differ in their positions and in where their norms stand."""
    family = "Bart" if config.positions == "learned" else "Pegasus" if config.pre_norm else "Marian"
    is_bart, is_pegasus = family == "Bart", family == "Pegasus"
    require(
        config,
        f"transformers' {family}",
        positions=("learned", "sinusoidal", "sines_then_cosines"),
        pre_norm=is_pegasus,
        final_norm=is_pegasus,
        embedding_norm=is_bart,
        norm="layer",
        norm_epsilon=1e-5,
        gated=False,
        use_bias=True,
        d_head=config.d_model / config.num_heads,
        scale_attention=True,
        scale_output=False,
        num_experts=1,
        src_vocab_size=config.tgt_vocab_size,
    )
    if config.positions == "sinusoidal":
        weights = {path: _with_sines_first(path, weight, config.d_model) for path, weight in weights.items()}
    for path in [path for path in weights if "/positions/" in path]:
        weights[path] = np.pad(weights[path], [(BART_POSITION_OFFSET, 0), (0, 0)])
    if is_pegasus:
        table = sinusoidal_positions(config.max_len, config.d_model)[:, sines_first(config.d_model)]
        weights |= {f"{side}_embedding/positions/embedding": table for side in ("src", "tgt")}
    weights["output/bias"] = weights.get("output/bias", np.zeros(config.tgt_vocab_size))[None]
    tied = config.share_embeddings and config.tie_output
    if tied or family != "Marian":
        weights["shared_embedding/embedding"] = weights[_SOURCE_TABLE]
    if tied:
        del weights[_SOURCE_TABLE], weights[_TARGET_TABLE], weights["output/kernel"]
    tensors = {
        re.sub("^(?=shared|encoder|decoder)", "model.", name): t for name, t in _renamed(weights, "bart").items()
    }
    settings = {
        "model_type": family.lower(),
        "architectures": ["MarianMTModel" if family == "Marian" else f"{family}ForConditionalGeneration"],
        "encoder_layers": config.num_encoder_layers,
        "decoder_layers": config.num_decoder_layers,
        **{f"{stack}_attention_heads": config.num_heads for stack in ("encoder", "decoder")},
        **{f"{stack}_ffn_dim": config.d_ff for stack in ("encoder", "decoder")},
        "activation_function": _activation(config),
        "dropout": config.dropout,
        "attention_dropout": config.attention_dropout,
        "max_position_embeddings": config.max_len,
        "scale_embedding": config.scale_embeddings,
        "tie_word_embeddings": tied,
        "share_encoder_decoder_embeddings": tied,
        "forced_eos_token_id": None,
    }
    return settings, tensors


def _with_sines_first(path: str, weight: np.ndarray, d_model: int) -> np.ndarray:
    """Reorders the axis that is the residual stream's, so that the model expects Marian's position table."""
    *_, layer, name = path.split("/")
    if layer in ("query", "key", "value", "hidden") or path.startswith("output/"):
        return weight[sines_first(d_model)] if name == "kernel" else weight
    return weight[..., sines_first(d_model)]


def _renamed(weights: Tensors, family: str) -> Tensors:
    return {torch_name(path, FAMILIES[family].renames): flipped(path, weight) for path, weight in weights.items()}


def _activation(config: TransformerConfig) -> str:
    return next(theirs for theirs, ours in ACTIVATIONS.items() if ours == config.activation)


def _generation(options: DecodingOptions, config: TransformerConfig, tokenizer: BaseTokenizer) -> dict:
    unused = [*tokenizer.unused_ids, *range(tokenizer.vocab_size, config.tgt_vocab_size)]
    settings = {
        "num_beams": 1 if options.samples else options.beam_size,
        "max_length": 1 + min(options.max_length or _DEFAULT_MAX_LENGTH, config.max_len),
        "min_length": 1 + options.min_length,
        "repetition_penalty": options.repetition_penalty,
        "no_repeat_ngram_size": options.no_repeat_ngram,
        "suppress_tokens": unused or None,
        "forced_bos_token_id": tokenizer.forced_ids[0] if tokenizer.forced_ids else None,
    }
    if options.samples:
        settings |= {
            "do_sample": True,
            "temperature": options.temperature,
            "top_k": options.top_k or 0,
            "top_p": options.top_p,
        }
    elif options.beam_size > 1:
        settings |= {"length_penalty": options.length_penalty, "early_stopping": True}
    return {name: value for name, value in settings.items() if value is not None}


def _write_tokenizer(folder: Path, tokenizer: BaseTokenizer, config: TransformerConfig) -> None:
    files = tokenizer.files()
    if isinstance(tokenizer, Tokenizer):
        files = dict.fromkeys(("source.spm", "target.spm"), files[FILE_NAME])
        pieces = vocabulary(tokenizer, config.tgt_vocab_size)
        write_json(folder / "vocab.json", {piece: token for token, piece in enumerate(pieces)})
    for name, content in files.items():
        (folder / name).write_bytes(content)
    pad, end, start = tokenizer.pieces([tokenizer.pad_id, tokenizer.eos_id, tokenizer.start_id])
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast" if isinstance(tokenizer, JsonTokenizer) else "MarianTokenizer",
        "pad_token": pad,
        "eos_token": end,
        **({} if start in (pad, end) else {"bos_token": start}),
        "model_max_length": config.max_len,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    write_json(folder / "tokenizer_config.json", settings)
