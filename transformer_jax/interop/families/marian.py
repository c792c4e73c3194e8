"""Marian (OPUS-MT) is BART with sinusoids and no embedding norm."""

import dataclasses

from transformer_jax.interop.families import bart
from transformer_jax.interop.families.family import Saved
from transformer_jax.interop.weight_mapping import Tensors, reorder_sinusoids
from transformer_jax.model.transformer import Transformer


def _read(saved: Saved) -> tuple[Transformer, Tensors]:
    settings = saved.settings
    target_size = None if settings.get("share_encoder_decoder_embeddings", True) else settings.get("decoder_vocab_size")
    return bart.read_with(saved, positions="sines_then_cosines", tgt_vocab_size=target_size or settings["vocab_size"])


def _write(model: Transformer, weights: Tensors) -> tuple[dict, Tensors]:
    settings, tensors = bart.write_as("MarianMTModel", model, reorder_sinusoids(model.config, weights))
    if not settings["share_encoder_decoder_embeddings"]:
        del tensors["model.shared.weight"]
    sizes = {"vocab_size": model.config.src_vocab_size, "decoder_vocab_size": model.config.tgt_vocab_size}
    return settings | sizes, tensors


FAMILY = dataclasses.replace(
    bart.FAMILY,
    title="Marian",
    read=_read,
    skipped=(*bart.FAMILY.skipped, r".*\.embed_positions\.weight"),
    blocks={"positions": ("sinusoidal", "sines_then_cosines")},
    carried=(*bart.FAMILY.carried, "src_vocab_size"),
    write=_write,
)
