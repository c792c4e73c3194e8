"""Whisper (Radford et al., 2022): the Transformer, with two convolutions over a spectrogram as its source embedding."""

import dataclasses
import itertools

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax.errors import InputError
from transformer_jax.model.embeddings import PositionalEncoding
from transformer_jax.model.layers import Vectors
from transformer_jax.model.transformer import Transformer
from transformer_jax.ops.activations import ACTIVATIONS
from transformer_jax.ops.dropout import Dropout
from transformer_jax.ops.log_mel import HOP, log_mel
from transformer_jax.ops.matmul import Linear
from transformer_jax.registry import register

Features = Float[Array, "batch frames bins"]

SAMPLES_PER_POSITION = 2 * HOP  # 20 ms, because the second convolution has a stride of 2.


@register("model", "whisper")
class Whisper(Transformer):
    """A speech recognizer. Its `src` is the result of `features`, which needs no mask.

    Attributes:
        config, dtype, activation_dtype, attention_backend, remat, scan_layers: As in `Model`.
        num_mel_bins: The width of the features.
        source_positions: The length of the encoder's output. Each position covers 20 ms of the audio window.
        alignment_heads: The `(layer, head)` of each cross-attention head that follows the audio, for timestamps.
    """

    masks_source = False

    _: dataclasses.KW_ONLY
    num_mel_bins: int = 80
    source_positions: int = 1500
    alignment_heads: tuple[tuple[int, int], ...] = ()

    def setup(self) -> None:
        super().setup()
        config = self.config
        self.conv1, self.conv2 = Linear(config.d_model), Linear(config.d_model)
        self.frame_positions = PositionalEncoding(config.d_model, self.source_positions, config.positions)
        self.drop = Dropout(config.dropout)

    @property
    def window_samples(self) -> int:
        """How many samples the model takes at once: 30 seconds in every published size."""
        return self.source_positions * SAMPLES_PER_POSITION

    @property
    def timing_heads(self) -> list[tuple[int, int]]:
        # A distilled model may lack the layers of its teacher's heads. Then all heads of the later layers serve.
        layers, heads = self.config.num_decoder_layers, self.config.num_heads
        existing = [(layer, head) for layer, head in self.alignment_heads if layer < layers and head < heads]
        return existing or list(itertools.product(range(layers // 2, layers), range(heads)))

    @nn.nowrap
    def features(self, samples: Float[Array, "batch samples"]) -> Features:
        """The log-mel spectrogram of 16 kHz audio, which is first padded with silence to fill the window."""
        if samples.ndim != 2 or samples.shape[1] > self.window_samples:
            raise InputError(f"samples must have shape [batch, up to {self.window_samples}], not {list(samples.shape)}")
        return log_mel(jnp.pad(samples, [(0, 0), (0, self.window_samples - samples.shape[1])]), self.num_mel_bins)

    def embed_source(self, src: Features, positions: Array | None = None, *, train: bool = False) -> Vectors:
        if src.shape[2:] != (self.num_mel_bins,):
            raise InputError(f"src must have shape [batch, frames, {self.num_mel_bins}], not {list(src.shape)}")
        x = ACTIVATIONS["gelu"](self.conv1(_with_neighbors(src, stride=1)))
        x = ACTIVATIONS["gelu"](self.conv2(_with_neighbors(x, stride=2)))
        return self.drop(self.frame_positions(x), train=train)

    @nn.nowrap
    def example_inputs(self) -> tuple:
        return jnp.zeros((1, 2, self.num_mel_bins)), jnp.zeros((1, 1), jnp.int32)


def _with_neighbors(x: Array, stride: int) -> Array:
    """Joins each frame with the frames before and after it. A linear layer on the result is a convolution."""
    padded = jnp.pad(x, [(0, 0), (1, 1), (0, 0)])
    return jnp.concatenate([padded[:, shift : shift + x.shape[1] : stride] for shift in range(3)], axis=-1)
