"""Attention with linear biases (ALiBi; Press et al., 2022) in place of positions: train, resume, reload, translate."""

import jax.numpy as jnp

import transformer_jax as tj


@tj.register("attention", "alibi")
def alibi(config, is_cross):
    slopes = 2.0 ** (-8 * jnp.arange(1, config.num_heads + 1) / config.num_heads)

    def score_bias(query_positions, key_positions):
        return -slopes[:, None, None] * abs(query_positions - key_positions)

    return tj.MultiHeadAttention.from_config(config, score_bias=None if is_cross else score_bias)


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

print(tj.Translator.load("runs/alibi").translate(["The dog sees a cat."], beam_size=4)[0])
