"""The floating-point operations of a training step, for throughput and MFU."""

import math
from typing import Any

from jax.extend.core import Jaxpr, jaxprs_in_params

from transformer_jax.model.config import TransformerConfig


def transformer_flops(config: TransformerConfig, source_tokens: float, target_tokens: float) -> float:
    """Six FLOPs per weight and non-padding token, as is usual for MFU. The attention scores are left out."""
    d_model, width = config.d_model, config.head_width
    query_and_output = 2 * d_model * width * config.num_heads
    key_and_value = 2 * d_model * width * (config.num_kv_heads or config.num_heads)
    experts = config.experts_per_token if config.num_experts > 1 else 1
    layer = query_and_output + key_and_value + experts * (2 + config.gated) * d_model * config.d_ff
    source = config.num_encoder_layers * layer + config.num_decoder_layers * key_and_value
    cross_attention = query_and_output if source_tokens else 0  # A language model has no source.
    target = config.num_decoder_layers * (layer + cross_attention) + d_model * config.tgt_vocab_size
    return 6.0 * (source * source_tokens + target * target_tokens)


def matmul_flops(jaxpr: Jaxpr) -> float:
    """The operations in the matmuls and convolutions of any program. XLA's cost analysis would count a scan once."""
    total = 0.0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name in ("dot_general", "conv_general_dilated"):
            kernel: Any = equation.invars[1].aval
            output: Any = equation.outvars[0].aval
            if name == "dot_general":
                terms = math.prod(kernel.shape[axis] for axis in params["dimension_numbers"][0][1])
            else:
                terms = kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
            total += 2.0 * output.size * terms
        elif inner := [matmul_flops(body) for body in jaxprs_in_params(params)]:
            total += max(inner) if name == "cond" else sum(inner) * (params["length"] if name == "scan" else 1)
    return total
