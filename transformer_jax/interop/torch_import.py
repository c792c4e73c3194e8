"""The weights of a `torch.nn.Transformer`, for our `Encoder` and `Decoder`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from flax.traverse_util import unflatten_dict

from transformer_jax.checkpoints.shapes import weight_shapes
from transformer_jax.checkpoints.tensor_files import load_all
from transformer_jax.interop.weight_mapping import Names, nested, to_weights
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.transformer import Transformer


def _attention(path: str, name: str) -> Names:
    fused = {
        f"{path}/{role}/{ours}": f"{name}.in_proj_{theirs}"
        for role in ("query", "key", "value")
        for ours, theirs in (("kernel", "weight"), ("bias", "bias"))
    }
    return fused | {f"{path}/output": f"{name}.out_proj"}


_LAYER = {
    **_attention("self_attention", "self_attn"),
    "self_attention_norm": "norm1",
    **_attention("cross_attention", "multihead_attn"),
    "cross_attention_norm": "norm2",
    "feed_forward/hidden": "linear1",
    "feed_forward/output": "linear2",
}
_NAMES = {
    **nested("encoder/layers_*", "encoder.layers.*", _LAYER | {"feed_forward_norm": "norm2"}),
    "encoder/final_norm": "encoder.norm",
    **nested("decoder/layers_*", "decoder.layers.*", _LAYER | {"feed_forward_norm": "norm3"}),
    "decoder/final_norm": "decoder.norm",
}


def from_torch(state_dict: Mapping[str, Any], config: TransformerConfig) -> dict:
    """`{"encoder": ..., "decoder": ...}`: the params of each stack, which are also part of a `Transformer`'s.

    A state dict does not say how many heads there are, where the norms are or what the activation is,
    so `config` must. PyTorch's stacks end in a norm, which takes `final_norm=True`.
    """
    tensors = {
        name: np.asarray(t.detach().cpu().float() if hasattr(t, "detach") else t) for name, t in state_dict.items()
    }
    shapes = weight_shapes(Transformer(config))
    stacks = {name: shapes[name] for name in ("encoder", "decoder")}
    origin = "the state dict does not fit the config (torch.nn.Transformer has final_norm=True)"
    return unflatten_dict(load_all(to_weights(stacks, tensors, _NAMES, (), origin)), sep="/")
