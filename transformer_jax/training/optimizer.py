"""The learning rate and the optimiser (section 5.3 of the paper)."""

import functools
from typing import Any

import jax
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from transformer_jax import registry
from transformer_jax.config.schema import Training
from transformer_jax.errors import InputError
from transformer_jax.model.variants.lora import NEW_IDS, new_entries, table_paths
from transformer_jax.ops.muon import scale_by_muon
from transformer_jax.ops.scanned_weights import SCANNED

_SETTINGS = ("adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay")
_IN_A_STACK = ("encoder", "decoder", "layers_", SCANNED)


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
    """A registered function gets the schedule, and those of the settings that it names."""
    make = registry.look_up("optimizer", training.optimizer)
    settings = registry.named_by(
        make, **{name: getattr(training, name) for name in (*_SETTINGS, "clip_norm", "first_new_ids")}
    )
    for name in _SETTINGS:
        if name not in settings and getattr(training, name) != Training.model_fields[name].default:
            raise InputError(f"training.{name} has no effect: the optimizer {training.optimizer} has no such parameter")
    optimizer = make(lambda count: learning_rate(training, d_model, count + 1, jax.numpy), **settings)
    if not isinstance(optimizer, optax.GradientTransformation):
        raise InputError(f"the optimizer {training.optimizer} must return an Optax transformation, not {optimizer!r}")
    return optimizer if "clip_norm" in settings else optax.chain(_clip(training.clip_norm), optimizer)


def _adam(
    schedule: optax.Schedule,
    adam_beta1: float,
    adam_beta2: float,
    adam_epsilon: float,
    weight_decay: float,
    clip_norm: float | None,
    first_new_ids: tuple[int, int] | None,
    muon: bool = False,
) -> optax.GradientTransformation:
    """Every setting but `first_new_ids` leaves the state's structure alone, so it may change when a run resumes."""
    direction = optax.scale_by_adam(adam_beta1, adam_beta2, adam_epsilon)
    if muon:
        direction = optax.partition({"muon": scale_by_muon(), "adam": direction}, _muon_or_adam)
    if first_new_ids:
        direction = optax.chain(direction, optax.stateless(functools.partial(_scaled_for_new_ids, first_new_ids)))
    return optax.chain(
        _clip(clip_norm),
        direction,
        optax.add_decayed_weights(weight_decay, lambda params: jax.tree.map_with_path(_decays, params)),
        optax.scale_by_learning_rate(schedule),
    )


registry.register("optimizer", "adam")(_adam)
registry.register("optimizer", "adamw")(_adam)
registry.register("optimizer", "muon")(functools.update_wrapper(functools.partial(_adam, muon=True), _adam))


@registry.register("optimizer", "adafactor")
def _adafactor(schedule: optax.Schedule) -> optax.GradientTransformation:
    """T5's tables hold values near 20, which Adam's steps hardly move."""
    return optax.adafactor(schedule)


def _scaled_for_new_ids(first_ids: tuple[int, int], updates: dict, params: Any) -> dict:
    """Adam's steps suit embeddings with a norm of about 1. T5's have one of several hundred, so new ones would stay as
    they start. Their steps are therefore multiplied by their mean norm."""
    flat, weights = flatten_dict(updates, sep="/"), flatten_dict(params, sep="/")
    for path in flat:
        if table_paths([path.removesuffix(NEW_IDS)]) and weights[path].ndim == 2:
            part = (slice(None),) if path.endswith(NEW_IDS) else new_entries(path, first_ids)
            if (new := weights[path][part]).size:
                norms = jax.numpy.linalg.norm(new, axis=0 if "kernel" in path else 1)
                flat[path] = flat[path].at[part].multiply(jax.numpy.maximum(1, norms.mean()))
    return unflatten_dict(flat, sep="/")


def _clip(norm: float | None) -> optax.GradientTransformation:
    return optax.clip_by_global_norm(norm) if norm else optax.identity()


def _decays(path: tuple, _: jax.Array) -> bool:
    return path[-1].key in ("kernel", "embedding", "lora_down", "lora_up")


def _muon_or_adam(params: dict) -> dict:
    def label(path: tuple, _: jax.Array) -> str:
        in_a_layer = any(part.key.startswith(_IN_A_STACK) for part in path[:-1]) and path[-2].key != "router"
        return "muon" if in_a_layer and path[-1].key == "kernel" else "adam"

    return jax.tree.map_with_path(label, params)
