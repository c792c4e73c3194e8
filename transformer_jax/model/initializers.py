"""The initial weights: Xavier's, or T5's for a model that does not scale its attention scores.

T5 (Raffel et al., 2020) leaves the paper's factors of `sqrt(d)` out of the forward pass, and puts them into the initial
weights instead. With Xavier's, its attention would start saturated and get almost no gradient.
"""

import flax.linen as nn
from flax.linen.initializers import Initializer

from transformer_jax.model.config import TransformerConfig
from transformer_jax.ops.matmul import XAVIER

_FAN_IN = nn.initializers.variance_scaling(1.0, "fan_in", "normal")


def kernel_init(config: TransformerConfig) -> Initializer:
    return XAVIER if config.scale_attention else _FAN_IN


def scaled(initializer: Initializer, factor: float) -> Initializer:
    return lambda *arguments: factor * initializer(*arguments)


def embedding_stddev(config: TransformerConfig) -> float | None:
    """1 for T5's initialization, or None for the usual `d_model**-0.5`.

    Embeddings that are scaled up, or that serve as an unscaled output layer, stay small, or a softmax would saturate.
    """
    needs_small_embeddings = config.scale_embeddings or (config.tie_output and not config.scale_output)
    return None if config.scale_attention or needs_small_embeddings else 1.0


def relative_bias_stddev(config: TransformerConfig) -> float:
    return 0.02 if config.scale_attention else config.d_model**-0.5
