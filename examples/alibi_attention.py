"""Attention with linear biases (ALiBi; Press et al., 2022) in place of positions: train, resume, reload, decode."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

import transformer_jax as tj


@tj.register("attention", "alibi")
class Alibi(nn.Module):
    config: tj.TransformerConfig

    @nn.compact
    def __call__(self, x, context, mask, query_positions, key_positions, is_cross):
        heads = self.config.num_heads
        slopes = 2.0 ** (-8 * jnp.arange(1, heads + 1) / heads)
        distances = abs(query_positions[:, None, :, None] - key_positions[:, None, None, :])
        bias = None if is_cross else -slopes[:, None, None] * distances
        return tj.MultiHeadAttention(self.config.d_model, heads)(x, context, mask=mask, bias=bias)


sizes = {"d_model": 32, "d_ff": 64, "num_heads": 4, "num_encoder_layers": 1, "num_decoder_layers": 1}
config = {
    "output_dir": "runs/alibi",
    "data": {"synthetic": True},
    "model": {"attention": "alibi", "positions": "none", **sizes},
    "decoding": {"beam_size": 1, "max_length": 24},  # Keeps validation short.
}
run = tj.train(config | {"training": {"max_steps": 40}})
run = tj.train(config | {"training": {"max_steps": 80}})  # Resumes at step 40.
assert run.step == 80

model, variables, tokenizer = tj.load("runs/alibi")
src = np.array([tokenizer.encode("The dog sees a cat.")])
tgt = np.array([[tokenizer.start_id, *tokenizer.encode_target("Der Hund sieht eine Katze.")]])
full_pass = model.apply(variables, src, tgt)

memory = model.apply(variables, src, method="encode")
cache = model.apply(variables, memory, tgt.shape[1], method="init_cache")
for position in range(tgt.shape[1]):
    logits, cache = model.apply(variables, tgt[:, position], cache, method="decode_step")
    np.testing.assert_allclose(logits, full_pass[:, position], atol=1e-4 * abs(full_pass).max())

print(tj.Translator(model, variables, tokenizer).translate(["The dog sees a cat."], beam_size=4)[0])
