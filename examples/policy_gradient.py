"""REINFORCE with a group baseline. Sampling, scoring and the update are one jitted step.

The task is synthetic: an output is rewarded for each token that equals its source's first token.
"""

import jax
import jax.numpy as jnp
import optax

import transformer_jax as tj

START, END, VOCABULARY, LENGTH, GROUP = 0, 1, 8, 4, 8

sizes = {"d_model": 32, "d_ff": 64, "num_heads": 4, "num_encoder_layers": 1, "num_decoder_layers": 1}
config = tj.TransformerConfig(src_vocab_size=VOCABULARY, tgt_vocab_size=VOCABULARY, pre_norm=True, **sizes)
model, optimizer = tj.Transformer(config), optax.adam(3e-3)


@jax.jit
def step(variables, optimizer_state, key, temperature):
    source_key, sample_key = jax.random.split(key)
    src = jax.random.randint(source_key, (16, 3), 2, VOCABULARY).repeat(GROUP, axis=0)
    ids = tj.generate_ids(
        model, variables, src, start_id=START, eos_id=END, max_length=LENGTH, pad_id=-1, key=sample_key,
        temperature=temperature,
    )  # fmt: skip
    rewards = (ids == src[:, :1]).mean(axis=1).reshape(-1, GROUP)
    advantages = (rewards - rewards.mean(axis=1, keepdims=True)).ravel()

    def loss(variables):
        is_real, labels = ids >= 0, jnp.maximum(ids, 0)
        logits = model.apply(variables, src, jnp.insert(labels[:, :-1], 0, START, axis=1)) / temperature
        log_probs = -optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return -(advantages * log_probs.sum(axis=1, where=is_real)).mean()

    updates, optimizer_state = optimizer.update(jax.grad(loss)(variables), optimizer_state)
    return optax.apply_updates(variables, updates), optimizer_state, rewards.mean()


variables = jax.jit(model.init)(jax.random.key(0), *model.example_inputs())
optimizer_state, rewards = optimizer.init(variables), []
for index, key in enumerate(jax.random.split(jax.random.key(1), 200)):
    variables, optimizer_state, reward = step(variables, optimizer_state, key, 1.5 - index / 400)
    rewards.append(float(reward))
print(f"The mean reward rose from {rewards[0]:.2f} to {rewards[-1]:.2f}")
assert rewards[0] < 0.3 and rewards[-1] > 0.8
