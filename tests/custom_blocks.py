"""Blocks and models as users write them, with exported names only."""

import flax.linen as nn
import jax.numpy as jnp

import transformer_jax as tj


@tj.register("feed_forward", "test_squared")
class Squared(nn.Module):
    config: tj.TransformerConfig

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.config.d_model)(nn.relu(nn.Dense(self.config.d_ff)(x)) ** 2)


@tj.register("attention", "test_alibi")
class Alibi(nn.Module):
    """Cross-attention is biased too, which only positions that start anew in each sentence get right."""

    config: tj.TransformerConfig

    @nn.compact
    def __call__(self, x, context, mask, query_positions, key_positions, is_cross):
        slopes = 2.0 ** -jnp.arange(self.config.num_heads) * (0.5 if is_cross else 1)
        bias = -slopes[:, None, None] * abs(query_positions[:, None, :, None] - key_positions[:, None, None, :])
        attention = tj.MultiHeadAttention(self.config.d_model, self.config.num_heads, name="inner")
        return attention(x, context, mask=mask, bias=bias)


@tj.register("attention", "test_naive")
class Naive(nn.Module):
    """It counts positions itself, has a scalar weight, and would give NaN for a query that sees no key."""

    config: tj.TransformerConfig

    @nn.compact
    def __call__(self, q, kv=None, mask=None):
        keys = q if kv is None else kv
        scores = nn.Dense(self.config.d_model)(q) @ keys.mT * self.param("gain", nn.initializers.ones, ())
        if kv is None:
            scores -= abs(jnp.arange(q.shape[1])[:, None] - jnp.arange(q.shape[1]))
        return nn.softmax(jnp.where(mask[:, 0], scores, -jnp.inf)) @ keys


@tj.register("encoder_layer", "test_wrapped")
class Wrapped(nn.Module):
    config: tj.TransformerConfig

    @nn.compact
    def __call__(self, x, mask):
        return tj.EncoderLayer(self.config, name="inner")(x, mask)


@tj.register("decoder_layer", "test_passing")
class Passing(tj.DecoderLayer):
    def __call__(self, *inputs, **options):
        return super().__call__(*inputs, **options)


@tj.register("decoder_layer", "test_shifting")
class Shifting(nn.Module):
    """It looks back at the token before, in the same sentence."""

    config: tj.TransformerConfig

    @nn.compact
    def __call__(self, x, memory, mask, memory_mask, positions, train):
        x += nn.Dense(self.config.d_model)(jnp.where(positions[..., None] > 0, jnp.roll(x, 1, axis=1), 0))
        for context, allowed in [(x, mask)] + [(memory, memory_mask)] * (memory is not None):
            x += nn.MultiHeadDotProductAttention(2, normalize_qk=True)(x, context, mask=allowed)
        return nn.LayerNorm()(nn.Dropout(0.1)(x, deterministic=not train))


@tj.register("model", "test_listener")
class Listener(tj.Transformer):
    features: int = 5

    def setup(self):
        super().setup()
        self.frames = nn.Dense(self.config.d_model)
        self.frame_positions = tj.PositionalEncoding(self.config.d_model, self.config.max_len)

    def embed_source(self, src, positions=None, *, train=False):
        return self.frame_positions(self.frames(src), positions)

    def example_inputs(self):
        return jnp.zeros((1, 3, self.features)), jnp.zeros((1, 3), int)


BLOCKS = {
    "alibi": {"attention": "test_alibi", "feed_forward": "test_squared", "positions": "none"},
    "naive": {"attention": "test_naive"},
    "layers": {"encoder_layer": "test_wrapped", "decoder_layer": "test_shifting"},
}


@tj.register("decoder_layer", "test_parallel")
class Parallel(nn.Module):
    """Built from our modules, with no field for any execution setting, and with a norm that returns float32."""

    config: tj.TransformerConfig

    @nn.compact
    def __call__(self, x, memory, mask, memory_mask):
        d_model, heads, normed = self.config.d_model, self.config.num_heads, nn.LayerNorm()(x)
        x += tj.MultiHeadAttention(d_model, heads)(normed, mask=mask) + tj.FeedForward(d_model, 24)(normed)
        if memory is None:
            return x
        return x + tj.MultiHeadAttention(d_model, heads)(normed, nn.LayerNorm()(memory), mask=memory_mask)


@tj.register("decoder_layer", "test_window")
class Window(tj.DecoderLayer):
    """Its window is longer than any trial, so only its use of the mask can tell that a KV cache would be wrong."""

    def __call__(self, x, memory, mask, memory_mask, positions, train):
        in_window = positions[:, None, :, None] - jnp.arange(mask.shape[-1]) < 7
        return super().__call__(x, memory, mask & in_window, memory_mask, train=train)


@tj.register("attention", "test_hooks")
def hooks(config, is_cross, rotary_base):
    def alibi(queries, keys):
        return -(2.0 ** -jnp.arange(config.num_heads))[:, None, None] * abs(queries - keys)

    return tj.MultiHeadAttention.from_config(
        config,
        rotary_base=rotary_base,
        score_bias=None if is_cross else alibi,
        query_transform=tj.RMSNorm(),
        key_transform=tj.RMSNorm(),
    )


@tj.register("attention", "test_from_scratch")
class FromScratch(nn.Module):
    config: tj.TransformerConfig

    @nn.compact
    def __call__(self, x, context, mask, query_positions, key_positions):
        scores = nn.Dense(self.config.d_model)(x) @ context.mT - abs(
            query_positions[..., None] - key_positions[:, None]
        )
        return nn.softmax(jnp.where(mask[:, 0] == 0, -jnp.inf, scores / 4)) @ context
