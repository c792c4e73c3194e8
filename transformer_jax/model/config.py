"""The architecture of a model. How it runs (dtypes, attention kernel, remat, scanning) is set on the module."""

import dataclasses
import numbers
import re
from typing import Literal, get_args

from transformer_jax.errors import InputError

Positions = Literal["sinusoidal", "sines_then_cosines", "fairseq", "learned", "relative", "rotary", "none"]
Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]
Norm = Literal["layer", "rms"]

# Far above any published model. They keep a damaged or hostile `config.json` from exhausting time or memory.
MAX_SIZES = {
    "src_vocab_size": 2**22, "tgt_vocab_size": 2**22, "d_model": 2**16, "d_ff": 2**20, "num_heads": 1024,
    "num_kv_heads": 1024, "d_head": 2**16, "num_encoder_layers": 1024, "num_decoder_layers": 1024, "max_len": 2**20,
    "relative_buckets": 2**16, "relative_max_distance": 2**20, "num_experts": 4096, "experts_per_token": 4096,
    "sliding_window": 2**20, "rotary_original_len": 2**20,
}  # fmt: skip
MAX_SINUSOIDS = 2**27
_POSITIVE = ("norm_epsilon", "rotary_base", "rotary_scaling", "logit_softcap", "attention_scale", "attention_softcap")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """The architecture. The defaults are the sizes of the base model of Vaswani et al. (2017).

    Attributes:
        src_vocab_size: Rows of the source embedding matrix.
        tgt_vocab_size: Rows of the target embedding matrix, and the number of logits.
        d_model: Width of the embeddings and of every layer's output.
        num_heads: Number of attention heads; must divide `d_model` unless `d_head` is set.
        num_encoder_layers: Depth of the encoder.
        num_decoder_layers: Depth of the decoder.
        d_ff: Inner width of the feed-forward blocks.
        dropout: Dropout rate on the embeddings and on each sub-layer's output.
        attention_dropout: Dropout rate on the attention weights.
        token_dropout: The fraction of source and target tokens whose token embedding is zeroed in training.
        max_len: The longest sequence that the model takes.
        positions: Added to the embeddings: "sinusoidal", "sines_then_cosines" (the same, not interleaved),
            "fairseq" (M2M100's and NLLB's sinusoids) or "learned". Inside self-attention: "relative" (T5's learned
            bias) or "rotary". "none" leaves positions to a custom attention block.
        scale_embeddings: Multiply token embeddings by `sqrt(d_model)`.
        padding_idx: A token whose embedding is zero and gets no gradient. It masks nothing.
        share_embeddings: One embedding matrix for source and target tokens.
        tie_output: The target embedding matrix is also the output layer's kernel.
        output_bias: The output layer has a bias.
        pre_norm: Normalize each sub-layer's input, instead of its sum with the residual.
        sandwich_norm: With `pre_norm`, also normalize each sub-layer's output, as in Gemma 2.
        final_norm: Normalize each stack's output. If unset, true for a pre-norm model.
        norm_epsilon: Added to the variance in every norm.
        norm: "layer" for LayerNorm, "rms" for RMSNorm.
        embedding_norm: Normalize the sum of embeddings and positions.
        scale_output: Divide the decoder's output by `sqrt(d_model)` before the output layer.
        logit_softcap: Keep the logits within this bound, as `cap * tanh(logits / cap)`.
        use_bias: The linear layers of attention and feed-forward blocks have biases.
        activation: The feed-forward activation; "gelu" is the exact form and "gelu_tanh" the approximate one.
        gated: The activation gates a second linear layer, as in GEGLU and SwiGLU.
        d_head: Width of a head. If unset, `d_model / num_heads`.
        num_kv_heads: Key and value heads, each shared by a group of query heads. If unset, `num_heads`.
        scale_attention: Divide attention scores by `sqrt(d_head)`. If false, the weights get T5's initialization, whose
            smaller queries take the place of the division.
        attention_scale: The factor on attention scores, in place of `1 / sqrt(d_head)`.
        attention_softcap: Keep attention scores within this bound, as `logit_softcap` does. It needs plain attention.
        sliding_window: In self-attention, how many of the latest tokens a token sees, itself included. In the
            encoder, how many tokens it sees on each side.
        window_pattern: Which layers use `sliding_window`: "S" for sliding and "F" for full attention, repeated over
            each stack. Gemma 2 has "SF".
        relative_buckets: The number of distance buckets of relative positions.
        relative_max_distance: Distances of at least this share the last bucket.
        share_relative_bias: The layers of a stack share one relative bias. If false, each has one, as in umT5.
        rotary_base: The base (theta) of the rotary position embeddings' frequencies.
        rotary_scaling: Divides the rotary frequencies, which stretches the context by this factor.
        rotary_original_len: The context length before `rotary_scaling`. If set, only the low frequencies are divided,
            as in Llama 3.1.
        num_experts: Above 1, every feed-forward block is a mixture of this many experts.
        experts_per_token: How many of the experts each token is routed to.
        attention: The registered name of the block for self- and cross-attention.
        feed_forward: The registered name of the feed-forward block. With `num_experts`, the default is "experts".
        encoder_layer: The registered name of the encoder's layer.
        decoder_layer: The registered name of the decoder's layer.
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
    token_dropout: float = 0.0
    max_len: int = 5000
    positions: Positions = "sinusoidal"
    scale_embeddings: bool = True
    padding_idx: int | None = None
    share_embeddings: bool = False
    tie_output: bool = False
    output_bias: bool = True
    pre_norm: bool = False
    sandwich_norm: bool = False
    final_norm: bool | None = None
    norm_epsilon: float = 1e-5
    norm: Norm = "layer"
    embedding_norm: bool = False
    scale_output: bool = False
    logit_softcap: float | None = None
    use_bias: bool = True
    activation: Activation = "relu"
    gated: bool = False
    d_head: int | None = None
    num_kv_heads: int | None = None
    scale_attention: bool = True
    attention_scale: float | None = None
    attention_softcap: float | None = None
    sliding_window: int | None = None
    window_pattern: str = "S"
    relative_buckets: int = 32
    relative_max_distance: int = 128
    share_relative_bias: bool = True
    rotary_base: float = 10000.0
    rotary_scaling: float = 1.0
    rotary_original_len: int | None = None
    num_experts: int = 1
    experts_per_token: int = 2
    attention: str = "multi_head"
    feed_forward: str = "position_wise"
    encoder_layer: str = "standard"
    decoder_layer: str = "standard"

    def __post_init__(self) -> None:
        self._check_each_field()
        self._check_combinations()

    def _check_each_field(self) -> None:
        if not (isinstance(self.window_pattern, str) and re.fullmatch("[SF]+", self.window_pattern)):
            raise InputError(f'window_pattern must consist of "S" and "F", such as "SF", not {self.window_pattern!r}')
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if name in MAX_SIZES and not (isinstance(value, numbers.Integral) and 1 <= int(value) <= MAX_SIZES[name]):
                raise InputError(f"{name} must be a positive whole number up to {MAX_SIZES[name]:,}, not {value!r}")
            if name in _POSITIVE and not value > 0:
                raise InputError(f"{name} must be positive, not {value}")
            if field.type in (bool, bool | None) and value not in (True, False):
                raise InputError(f"{name} must be true or false, not {value!r}")
            if field.type is str and not isinstance(value, str):
                raise InputError(f'{name} must be the name that register("{name}", NAME) gave a block, not {value!r}')
        for name in ("dropout", "attention_dropout", "token_dropout"):
            if not 0 <= getattr(self, name) < 1:
                raise InputError(f"{name} must be at least 0 and below 1, not {getattr(self, name)}")
        for name, choices in (("positions", Positions), ("activation", Activation), ("norm", Norm)):
            if getattr(self, name) not in get_args(choices):
                raise InputError(f"{name} must be one of {get_args(choices)}, not {getattr(self, name)!r}")

    def _check_combinations(self) -> None:
        check_heads(self.d_model, self.num_heads, self.d_head, self.num_kv_heads)
        if self.has_sinusoids and self.max_len * self.d_model > MAX_SINUSOIDS:
            raise InputError(f"max_len times d_model must be at most {MAX_SINUSOIDS:,} with {self.positions} positions")
        if self.positions == "rotary" and self.head_width % 2:
            raise InputError(f"rotary positions need heads of even width, not {self.head_width}")
        if self.sandwich_norm and not self.pre_norm:
            raise InputError("sandwich_norm needs pre_norm")
        if self.attention_scale and not self.scale_attention:
            raise InputError("attention_scale contradicts scale_attention=False; remove one of them")
        if self.window_pattern != TransformerConfig.window_pattern and not self.sliding_window:
            raise InputError("window_pattern needs a sliding_window")
        if not 4 <= self.relative_buckets < 2 * self.relative_max_distance:
            raise InputError("relative_buckets must be at least 4 and below twice relative_max_distance")
        if 1 < self.num_experts < self.experts_per_token:
            raise InputError(f"experts_per_token must be at most num_experts ({self.num_experts})")
        if self.feed_forward == "experts" and self.num_experts == 1:
            raise InputError('feed_forward="experts" needs num_experts above 1')
        if self.share_embeddings and self.src_vocab_size != self.tgt_vocab_size:
            raise InputError(
                f"share_embeddings needs one vocabulary, but src_vocab_size is {self.src_vocab_size} "
                f"and tgt_vocab_size is {self.tgt_vocab_size}"
            )
        smaller_vocab_size = min(self.src_vocab_size, self.tgt_vocab_size)
        if self.padding_idx is not None and not 0 <= self.padding_idx < smaller_vocab_size:
            raise InputError(f"padding_idx ({self.padding_idx}) must be an id below {smaller_vocab_size}")

    @property
    def blocks(self) -> dict[str, str]:
        # The registered name of each kind of block.
        names = {kind: getattr(self, kind) for kind in ("attention", "feed_forward", "encoder_layer", "decoder_layer")}
        is_mixture = self.num_experts > 1 and self.feed_forward == TransformerConfig.feed_forward
        return names | {"feed_forward": "experts"} if is_mixture else names

    @property
    def has_custom_blocks(self) -> bool:
        return any(getattr(self, kind) != getattr(TransformerConfig, kind) for kind in self.blocks)

    @property
    def has_sinusoids(self) -> bool:
        return self.positions in ("sinusoidal", "sines_then_cosines", "fairseq")

    @property
    def has_final_norm(self) -> bool:
        return self.pre_norm if self.final_norm is None else self.final_norm

    @property
    def head_width(self) -> int:
        return self.d_head or self.d_model // self.num_heads


def check_heads(d_model: int, num_heads: int, d_head: int | None, num_kv_heads: int | None) -> None:
    if num_heads < 1 or (d_head is None and d_model % num_heads):
        raise InputError(f"num_heads ({num_heads}) must divide d_model ({d_model})")
    if num_kv_heads and num_heads % num_kv_heads:
        raise InputError(f"num_kv_heads ({num_kv_heads}) must divide num_heads ({num_heads})")
