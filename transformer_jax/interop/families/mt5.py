"""mT5: the blocks of T5 1.1, whatever its settings leave out. It is exported as T5, which computes the same."""

import dataclasses

from transformer_jax.interop.families import t5
from transformer_jax.interop.families.family import Saved
from transformer_jax.interop.names import Tensors
from transformer_jax.model.transformer import Transformer


def _read(saved: Saved) -> tuple[Transformer, Tensors]:
    settings = {"feed_forward_proj": "gated-gelu"} | saved.settings | {"scale_decoder_outputs": False}
    return t5.read(saved._replace(settings=settings))


FAMILY = dataclasses.replace(t5.FAMILY, title="mT5", read=_read, models=())
