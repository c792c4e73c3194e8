"""Marian (OPUS-MT): BART with sinusoids, and with no norm on the embeddings."""

import dataclasses
import functools

from transformer_jax.interop.families import bart
from transformer_jax.interop.names import Tensors
from transformer_jax.interop.plain_weights import with_sines_first
from transformer_jax.model.transformer import Transformer


def _write(model: Transformer, weights: Tensors) -> tuple[dict, Tensors]:
    settings, tensors = bart.write_as("MarianMTModel", model, with_sines_first(model.config, weights))
    if not settings["share_encoder_decoder_embeddings"]:
        del tensors["model.shared.weight"]
    return settings, tensors


FAMILY = dataclasses.replace(
    bart.FAMILY,
    title="Marian",
    read=functools.partial(bart.read_with, positions="sines_then_cosines"),
    skipped=(*bart.FAMILY.skipped, r".*\.embed_positions\.weight"),
    blocks={"positions": ("sinusoidal", "sines_then_cosines")},
    write=_write,
)
