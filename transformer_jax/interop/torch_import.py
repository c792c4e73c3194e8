"""The weights of a `torch.nn.Transformer`, for our `Encoder` and `Decoder`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from flax.traverse_util import unflatten_dict

from transformer_jax.checkpoints.shapes import weight_shapes
from transformer_jax.interop.names import pick_weights, split_fused
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.transformer import Transformer

_RENAMES = (
    (r"layers_(\d+)", r"layers/\1"),
    ("final_norm", "norm"),
    ("self_attention_norm", "norm1"),
    ("cross_attention_norm", "norm2"),
    ("(encoder/.*)feed_forward_norm", r"\1norm2"),
    ("feed_forward_norm", "norm3"),
    ("attention/output", "attention/out_proj"),
    ("self_attention", "self_attn"),
    ("cross_attention", "multihead_attn"),
    ("feed_forward/hidden", "linear1"),
    ("feed_forward/output", "linear2"),
)


def from_torch(state_dict: Mapping[str, Any], config: TransformerConfig) -> dict:
    """`{"encoder": ..., "decoder": ...}`: the params of each stack, which are also part of a `Transformer`'s.

    A state dict does not say how many heads there are, where the norms stand or what the activation is,
    so `config` must. PyTorch's stacks end in a norm, which takes `final_norm=True`.
    """
    tensors = {
        name: np.asarray(t.detach().cpu().float() if hasattr(t, "detach") else t) for name, t in state_dict.items()
    }
    tensors = split_fused(tensors, "in_proj_", "{}.")
    shapes = weight_shapes(Transformer(config))
    stacks = {name: shapes[name] for name in ("encoder", "decoder")}
    origin = "the state dict does not fit the config (torch.nn.Transformer has final_norm=True)"
    return unflatten_dict(pick_weights(stacks, tensors, _RENAMES, (), origin), sep="/")
