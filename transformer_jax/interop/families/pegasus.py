"""Pegasus, for export only: Marian with pre-norm, and with its sinusoids stored."""

import dataclasses

from transformer_jax.interop.families import bart, marian
from transformer_jax.interop.names import Tensors
from transformer_jax.interop.plain_weights import with_sines_first
from transformer_jax.model.embeddings import FIXED_POSITIONS
from transformer_jax.model.transformer import Transformer


def _write(model: Transformer, weights: Tensors) -> tuple[dict, Tensors]:
    config = model.config
    table = FIXED_POSITIONS["sines_then_cosines"](config.max_len, config.d_model)
    tables = {f"{side}_embedding/positions/embedding": table for side in ("src", "tgt")}
    return bart.write_as("PegasusForConditionalGeneration", model, with_sines_first(config, weights) | tables)


FAMILY = dataclasses.replace(
    marian.FAMILY,
    title="Pegasus",
    read=None,
    blocks=marian.FAMILY.blocks | {"pre_norm": True},
    carried=bart.FAMILY.carried,
    write=_write,
)
