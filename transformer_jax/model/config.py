"""What a model is. How it runs (dtype, attention back end, rematerialisation) is set on the module."""

import dataclasses
from typing import Literal, get_args

from transformer_jax.errors import InputError

Positions = Literal["sinusoidal", "learned"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """The architecture. The defaults are the sizes of the base model of Vaswani et al. (2017).

    Attributes:
        src_vocab_size: Rows of the source embedding table.
        tgt_vocab_size: Rows of the target embedding table, and the number of logits.
        d_model: Width of the embeddings and of every layer's output.
        num_heads: Attention heads; must divide `d_model`.
        num_encoder_layers: Depth of the encoder.
        num_decoder_layers: Depth of the decoder.
        d_ff: Inner width of the feed-forward blocks.
        dropout: Rate on the input layer and on each sub-layer's output.
        attention_dropout: Rate on the attention weights.
        max_len: The longest sequence that has positions.
        positions: Fixed sinusoids, or a learned table for each side.
        scale_embeddings: Multiply token embeddings by `sqrt(d_model)`.
        padding_idx: A token whose embedding is zero and gets no gradient. It masks nothing.
        share_embeddings: One table for source and target tokens.
        tie_output: The target table is also the output layer's kernel.
        output_bias: The output layer has a bias.
        pre_norm: Normalise each sub-layer's input, instead of its sum with the residual.
        final_norm: Normalise each stack's output. Unset, it follows `pre_norm`, which needs it.
        norm_epsilon: Added to the variance in every layer norm.
    """

    src_vocab_size: int = 37000
    tgt_vocab_size: int = 37000
    d_model: int = 512
    num_heads: int = 8
    num_encoder_layers: int = 6
    num_decoder_layers: int = 6
    d_ff: int = 2048
    dropout: float = 0.1
    attention_dropout: float = 0.0
    max_len: int = 5000
    positions: Positions = "sinusoidal"
    scale_embeddings: bool = True
    padding_idx: int | None = None
    share_embeddings: bool = False
    tie_output: bool = False
    output_bias: bool = True
    pre_norm: bool = False
    final_norm: bool | None = None
    norm_epsilon: float = 1e-5

    def __post_init__(self) -> None:
        sizes = [field.name for field in dataclasses.fields(self) if field.type is int]
        for name in (*sizes, "norm_epsilon"):
            if not getattr(self, name) > 0:
                raise InputError(f"{name} must be positive, not {getattr(self, name)}")
        for name in ("dropout", "attention_dropout"):
            if not 0 <= getattr(self, name) < 1:
                raise InputError(f"{name} must be at least 0 and below 1, not {getattr(self, name)}")
        if self.d_model % self.num_heads:
            raise InputError(f"num_heads ({self.num_heads}) must divide d_model ({self.d_model})")
        if self.positions not in get_args(Positions):
            raise InputError(f"positions must be one of {get_args(Positions)}, not {self.positions!r}")
        if self.share_embeddings and self.src_vocab_size != self.tgt_vocab_size:
            raise InputError(
                f"share_embeddings needs one vocabulary, but src_vocab_size is {self.src_vocab_size} "
                f"and tgt_vocab_size is {self.tgt_vocab_size}"
            )
        smaller_vocab_size = min(self.src_vocab_size, self.tgt_vocab_size)
        if self.padding_idx is not None and not 0 <= self.padding_idx < smaller_vocab_size:
            raise InputError(f"padding_idx ({self.padding_idx}) must be an id below {smaller_vocab_size}")

    @property
    def has_final_norm(self) -> bool:
        return self.pre_norm if self.final_norm is None else self.final_norm
