"""The layers of the encoder and the decoder, and their stacks (section 3.1 of the paper)."""

import dataclasses
from typing import Any

import flax.linen as nn
from jaxtyping import Array, Float

from transformer_jax.model import cache as kv_cache
from transformer_jax.model.blocks import new_block, run_layers
from transformer_jax.model.cache import DecodingCache
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.variants.gemma import SandwichNorm
from transformer_jax.model.variants.positions import RelativeBias
from transformer_jax.ops.attention_kernels import Bias
from transformer_jax.ops.dropout import Dropout
from transformer_jax.ops.execution import Backend, Module
from transformer_jax.ops.masks import AnyMask, Mask, as_mask
from transformer_jax.ops.norm import NORMS
from transformer_jax.registry import register

Vectors = Float[Array, "batch length d_model"]
Memory = Float[Array, "batch source d_model"]  # The encoder's output.
# A stack's input and then each layer's output, as in transformers. The last has passed the final norm.
HiddenStates = tuple[Vectors, ...]


def new_norm(config: TransformerConfig) -> nn.Module:
    return NORMS[config.norm](config.norm_epsilon)


def _block_norm(config: TransformerConfig) -> nn.Module:
    return SandwichNorm(config) if config.sandwich_norm else new_norm(config)


class Layer(Module):
    """What the encoder's and the decoder's layers share."""

    config: TransformerConfig
    _: dataclasses.KW_ONLY
    attention_backend: Backend | None = None

    # It builds the attention and feed-forward blocks that the config names. They handle options such as rotary
    # positions, so a subclass needs no fields for those.
    uses_named_blocks = True
    bidirectional = True

    def setup(self) -> None:
        self.self_attention = new_block("attention", self)  # `MultiHeadAttention`, unless the config names another.
        self.self_attention_norm = _block_norm(self.config)
        self.feed_forward = new_block("feed_forward", self)  # Likewise `FeedForward`.
        self.feed_forward_norm = _block_norm(self.config)
        self.drop = Dropout(self.config.dropout)
        # None except in umT5. The stack calls this module, and passes the result to `__call__` as `bias`.
        self.relative_bias = RelativeBias.from_config(self.config, self.bidirectional, shared=False)

    @nn.nowrap
    def residual(self, block: Any, norm: nn.Module, x: Vectors, *inputs: Array, train: bool, **options: Any) -> Vectors:
        # `norm(x + dropout(block(x)))` as in the paper, or with `pre_norm`, `x + dropout(block(norm(x)))`.
        output = block(norm(x) if self.config.pre_norm else x, *inputs, train=train, **options)
        output = norm.after(output) if isinstance(norm, SandwichNorm) else output
        x = x + self.drop(output.astype(x.dtype), train=train)
        return x if self.config.pre_norm else norm(x)


@register("encoder_layer", "standard")
class EncoderLayer(Layer, kw_only=True):
    """Self-attention, then feed-forward; each is `LayerNorm(x + dropout(f(x)))`.

    Attributes:
        config: Sizes, dropout, and pre-norm or post-norm.
        dtype, activation_dtype, attention_backend: As in `Model`. If unset, they are inherited.
    """

    def __call__(self, x: Vectors, mask: AnyMask = None, *, bias: Bias | None = None, train: bool = False) -> Vectors:
        x, mask = self.execution.as_activations(x), as_mask(mask, x)
        x = self.residual(self.self_attention, self.self_attention_norm, x, mask=mask, bias=bias, train=train)
        return self.residual(self.feed_forward, self.feed_forward_norm, x, is_real=mask.is_real, train=train)


@register("decoder_layer", "standard")
class DecoderLayer(Layer, kw_only=True):
    """Causal self-attention, attention over the encoder's output (the memory), then feed-forward.

    With `memory=None` it is a layer of a decoder-only model. Its attributes are those of `EncoderLayer`.
    """

    bidirectional = False

    def setup(self) -> None:
        super().setup()
        self.cross_attention = new_block("attention", self, is_cross=True)
        self.cross_attention_norm = _block_norm(self.config)

    def __call__(
        self,
        x: Vectors,
        memory: Memory | None,
        mask: AnyMask = None,
        memory_mask: AnyMask = None,
        *,
        bias: Bias | None = None,
        train: bool = False,
    ) -> Vectors:
        """Self-attention is always causal; `mask` can only restrict it further."""
        x, mask = self.execution.as_activations(x), as_mask(mask, x, causal=True)
        x = self.residual(self.self_attention, self.self_attention_norm, x, mask=mask, bias=bias, train=train)
        if memory is not None:
            x = self.residual(self.cross_attention, self.cross_attention_norm, x, memory, mask=memory_mask, train=train)
        return self.residual(self.feed_forward, self.feed_forward_norm, x, is_real=mask.is_real, train=train)


class Stack(Module):
    """What the encoder and the decoder share: layers, T5's relative positions if any, and a final norm if any."""

    config: TransformerConfig
    _: dataclasses.KW_ONLY
    attention_backend: Backend | None = None
    remat: bool | None = None
    scan_layers: bool | None = None

    @nn.nowrap
    def _build(self, kind: str, depth: int, bidirectional: bool) -> None:
        config = self.config
        self.layers = [new_block(kind, self) for _ in range(depth)]
        self.final_norm = new_norm(config) if config.has_final_norm else None
        self.relative_bias = RelativeBias.from_config(config, bidirectional)

    @nn.nowrap
    def _run(self, x: Vectors, mask: Mask, train: bool, keep_all: bool = False, **memory: Any) -> HiddenStates:
        """The input and the output, and with `keep_all` the other layers' outputs between them."""
        x, bias = self.execution.as_activations(x), self.relative_bias(mask) if self.relative_bias else None
        # This is `for layer in self.layers: x = layer(x, ...)`, rematerialized or scanned on request.
        *earlier, last = run_layers(self, x, mask, bias, train, keep_all, **memory)
        return x, *earlier, self.final_norm(last) if self.final_norm else last


class Encoder(Stack, kw_only=True):
    """`config.num_encoder_layers` encoder layers, and a final norm if the config asks for one.

    It has the attributes of `Model`, and inherits any that are unset.
    """

    def setup(self) -> None:
        self._build("encoder_layer", self.config.num_encoder_layers, bidirectional=True)

    def __call__(
        self, x: Vectors, mask: AnyMask = None, *, train: bool = False, return_hidden_states: bool = False
    ) -> Any:
        """The output, or with `return_hidden_states` a pair of the output and the hidden states.

        As in transformers, the hidden states are a tuple of the input and each layer's output. The last is the
        output itself, after the final norm.
        """
        states = self._run(x, as_mask(mask, x), train, keep_all=return_hidden_states)
        return (states[-1], states) if return_hidden_states else states[-1]


class Decoder(Stack, kw_only=True):
    """`config.num_decoder_layers` decoder layers, and a final norm if the config asks for one.

    With `memory=None` it is a decoder-only stack. Its attributes are those of `Encoder`.
    """

    def setup(self) -> None:
        self._build("decoder_layer", self.config.num_decoder_layers, bidirectional=False)

    def __call__(
        self,
        x: Vectors,
        memory: Memory | None,
        mask: AnyMask = None,
        memory_mask: AnyMask = None,
        *,
        train: bool = False,
    ) -> Vectors:
        memory_mask = None if memory is None else as_mask(memory_mask, x, memory)
        return self._run(x, as_mask(mask, x, causal=True), train, memory=memory, memory_mask=memory_mask)[-1]

    def init_cache(
        self, batch: int, length: int, beams: int = 1, memory: Memory | None = None, memory_mask: Array | None = None
    ) -> DecodingCache:
        """An empty KV cache with room for `length` positions."""
        return kv_cache.start(self, batch, length, beams, memory, memory_mask)

    def step(self, x: Float[Array, "batch beams d_model"], cache: DecodingCache) -> tuple[Array, DecodingCache]:
        """`__call__` on each beam's newest position alone. Returns its output and the updated cache."""
        return kv_cache.step(self, x, cache)
