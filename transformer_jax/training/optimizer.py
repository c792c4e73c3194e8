"""The learning rate and the optimiser (section 5.3 of the paper)."""

from typing import Any

import jax
import numpy as np
import optax

from transformer_jax.config.schema import Training
from transformer_jax.training.muon import scale_by_muon


def learning_rate(training: Training, d_model: int, step: Any, xp: Any = np) -> Any:
    """The rate of update number `step`, counted from 1. `xp` is NumPy for the log and `jax.numpy` in the step."""
    warmup = max(1, training.warmup_steps)
    peak = training.learning_rate or (d_model * warmup) ** -0.5
    if training.schedule == "linear":
        decay = xp.maximum(training.max_steps + 1 - step, 0) / max(1, training.max_steps + 1 - warmup)
    else:
        decay = (warmup / step) ** 0.5
    return peak * xp.minimum(step / warmup, decay)


def make_optimizer(training: Training, d_model: int) -> optax.GradientTransformation:
    """Every setting but `optimizer` leaves the state's structure alone, so it may change when a run resumes."""
    direction = optax.scale_by_adam(training.adam_beta1, training.adam_beta2, training.adam_epsilon)
    if training.optimizer == "muon":
        direction = optax.partition({"muon": scale_by_muon(), "adam": direction}, _muon_or_adam)
    return optax.chain(
        optax.clip_by_global_norm(training.clip_norm) if training.clip_norm else optax.identity(),
        direction,
        optax.add_decayed_weights(training.weight_decay, lambda params: jax.tree.map_with_path(_decays, params)),
        optax.scale_by_learning_rate(lambda count: learning_rate(training, d_model, count + 1, jax.numpy)),
    )


def _decays(path: tuple, _: jax.Array) -> bool:
    return path[-1].key in ("kernel", "embedding", "lora_down", "lora_up")


def _muon_or_adam(params: dict) -> dict:
    def label(path: tuple, _: jax.Array) -> str:
        in_a_layer = path[0].key in ("encoder", "decoder") and path[-2].key != "router"
        return "muon" if in_a_layer and path[-1].key == "kernel" else "adam"

    return jax.tree.map_with_path(label, params)
