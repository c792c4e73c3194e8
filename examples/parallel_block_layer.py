"""A decoder layer whose attention and feed-forward blocks run in parallel, as in GPT-J and PaLM.

It is a plain Flax module. Because it passes its masks on to `tj.MultiHeadAttention`, it trains with fused attention
and decodes with a KV cache. The `tj` modules inside it inherit the model's dtype.
"""

import flax.linen as nn
import jax
import numpy as np
import optax

import transformer_jax as tj


@tj.register("decoder_layer", "parallel")
class ParallelLayer(nn.Module):
    config: tj.TransformerConfig

    @nn.compact
    def __call__(self, x, memory, mask, memory_mask, train):
        config, normed = self.config, tj.LayerNorm()(x)
        update = tj.MultiHeadAttention.from_config(config)(normed, mask=mask)
        update += tj.MultiHeadAttention.from_config(config)(normed, memory, mask=memory_mask)
        update += tj.FeedForward.from_config(config)(normed)
        return x + tj.Dropout(config.dropout)(update, train=train)


START, END, random = 10, 11, np.random.default_rng(0)


def reversed_digits(rows=64):
    """A synthetic task: the target is the source backwards."""
    src = random.integers(10, size=(rows, 5))
    tgt, labels = np.insert(src[:, ::-1], 0, START, axis=1), np.insert(src[:, ::-1], 5, END, axis=1)
    return tj.Batch(src, tgt, labels, np.ones_like(src), np.ones_like(labels))


sizes = {"d_model": 32, "d_ff": 64, "num_heads": 4, "num_encoder_layers": 1, "num_decoder_layers": 2}
config = tj.TransformerConfig(
    src_vocab_size=12, tgt_vocab_size=12, decoder_layer="parallel", pre_norm=True, dropout=0.0, **sizes
)
model, optimizer = tj.Transformer(config), optax.adam(optax.cosine_decay_schedule(1e-2, 400))
state = tj.TrainState.create(jax.jit(model.init)(jax.random.key(0), *model.example_inputs())["params"], optimizer)
train_step = tj.make_train_step(model, optimizer)
for _ in range(400):
    state, metrics = train_step(state, reversed_digits())

unseen = reversed_digits()
ids = tj.generate_ids(model, state.variables, unseen.src, start_id=START, eos_id=END, max_length=6)
print(unseen.src[0], "->", ids[0])
assert (ids == unseen.labels).mean() > 0.95
