"""The learning rate schedules and the optimizers (section 5.3 of the paper)."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from transformer_jax import registry
from transformer_jax.config.schema import Training
from transformer_jax.errors import InputError
from transformer_jax.model.variants.lora import NEW_IDS, new_entries, vocabulary_paths
from transformer_jax.ops.adafactor import adafactor
from transformer_jax.ops.layer_stack import SCANNED
from transformer_jax.ops.muon import scale_by_muon

_SETTINGS = ("adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay")
_STACK_NAMES = ("encoder", "decoder", "layers_", SCANNED)
_RATES_PER_BLOCK = 4096


class Schedule:
    """The run's learning rate, as an Optax schedule of the number of updates so far.

    Attributes:
        is_used: Whether a traced optimizer update has called it. A custom optimizer may ignore it.
    """

    def __init__(self, training: Training, d_model: int) -> None:
        make = registry.look_up("schedule", training.schedule)
        peak = training.learning_rate or (d_model * max(1, training.warmup_steps)) ** -0.5
        settings = {"learning_rate": peak, "warmup_steps": training.warmup_steps, "max_steps": training.max_steps}
        arguments = registry.accepted_by(make, **settings)
        try:
            inspect.signature(make).bind(**arguments)
        except TypeError as error:
            raise InputError(
                f"the schedule {training.schedule} cannot be made ({error}). It may take {', '.join(settings)}, and "
                "must return a function of the number of updates"
            ) from None
        self._function, self.is_used = make(**arguments), False
        if not callable(self._function):
            raise InputError(f"the schedule {training.schedule} must return a function of the number of updates")
        self._block: tuple[int, np.ndarray] | None = None
        self._rates = jax.jit(jax.vmap(lambda count: jnp.float32(self._function(count))))

    def __call__(self, count: Any) -> Any:
        self.is_used |= isinstance(count, jax.core.Tracer)
        return self._function(count)

    def rate_after(self, updates: int) -> float:
        """The learning rate to log. It is computed in blocks, because each device call waits for the queued steps."""
        block, index = divmod(updates, _RATES_PER_BLOCK)
        if self._block is None or self._block[0] != block:
            self._block = block, np.asarray(self._rates(np.arange(_RATES_PER_BLOCK) + block * _RATES_PER_BLOCK))
        return float(self._block[1][index])


def _register_with_warmup(name: str, decay: Callable[[jax.Array, int, int], Any]) -> None:
    """`decay(step, warmup, last)` is the fraction of the peak at update number `step`, counted from 1."""

    @registry.register("schedule", name)
    def make(learning_rate: float, warmup_steps: int, max_steps: int) -> optax.Schedule:
        def schedule(count: Any) -> jax.Array:
            step, warmup = count + 1, max(1, warmup_steps)
            return learning_rate * jnp.minimum(step / warmup, decay(step, warmup, max_steps))

        return schedule


def _linear(step: jax.Array, warmup: int, last: int) -> jax.Array:
    """1 at the end of the warm-up, and 0 just after the last update."""
    return jnp.maximum(last + 1 - step, 0) / max(1, last + 1 - warmup)


def _cosine(step: jax.Array, warmup: int, last: int) -> jax.Array:
    return jnp.sin(jnp.pi / 2 * jnp.minimum(_linear(step, warmup, last), 1)) ** 2


_register_with_warmup("inverse_sqrt", lambda step, warmup, _: (warmup / step) ** 0.5)
_register_with_warmup("linear", _linear)
_register_with_warmup("cosine", _cosine)
_register_with_warmup("constant", lambda *_: 1.0)


def make_optimizer(training: Training, d_model: int, schedule: Schedule | None = None) -> optax.GradientTransformation:
    """Calls the registered optimizer's factory with the schedule and the settings that its signature names."""
    make = registry.look_up("optimizer", training.optimizer)
    available = {name: getattr(training, name) for name in (*_SETTINGS, "clip_norm", "first_new_ids")}
    settings = registry.accepted_by(make, **available)
    for name in _SETTINGS:
        if name not in settings and getattr(training, name) != Training.model_fields[name].default:
            raise InputError(f"training.{name} has no effect: the optimizer {training.optimizer} has no such parameter")
    optimizer = make(schedule or Schedule(training, d_model), **settings)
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
        direction = optax.chain(direction, optax.stateless(functools.partial(_scale_new_embeddings, first_new_ids)))
    return optax.chain(
        _clip(clip_norm),
        direction,
        optax.add_decayed_weights(weight_decay, lambda params: jax.tree.map_with_path(_has_weight_decay, params)),
        optax.scale_by_learning_rate(schedule),
    )


registry.register("optimizer", "adam")(_adam)
registry.register("optimizer", "adamw")(_adam)
registry.register("optimizer", "muon")(functools.update_wrapper(functools.partial(_adam, muon=True), _adam))


@registry.register("optimizer", "adafactor")
def _adafactor(schedule: optax.Schedule) -> optax.GradientTransformation:
    """T5's embeddings hold values near 20, which Adam's steps hardly move."""
    return adafactor(schedule)


def _scale_new_embeddings(first_ids: tuple[int, int], updates: dict, params: Any) -> dict:
    """Multiplies the updates of new ids' embeddings by their mean norm.

    Adam's steps suit embeddings with a norm of about 1. T5's norm is several hundred, so new rows would barely move.
    """
    flat, weights = flatten_dict(updates, sep="/"), flatten_dict(params, sep="/")
    for path in flat:
        if vocabulary_paths([path.removesuffix(NEW_IDS)]) and weights[path].ndim == 2:
            part = (slice(None),) if path.endswith(NEW_IDS) else new_entries(path, first_ids)
            if (new := weights[path][part]).size:
                norms = jnp.linalg.norm(new, axis=0 if "kernel" in path else 1)
                flat[path] = flat[path].at[part].multiply(jnp.maximum(1, norms.mean()))
    return unflatten_dict(flat, sep="/")


def _clip(norm: float | None) -> optax.GradientTransformation:
    return optax.clip_by_global_norm(norm) if norm else optax.identity()


def _has_weight_decay(path: tuple, _: jax.Array) -> bool:
    return path[-1].key in ("kernel", "embedding", "lora_down", "lora_up")


def _muon_or_adam(params: dict) -> dict:
    def label(path: tuple, _: jax.Array) -> str:
        in_a_layer = any(part.key.startswith(_STACK_NAMES) for part in path[:-1]) and path[-2].key != "router"
        return "muon" if in_a_layer and path[-1].key == "kernel" else "adam"

    return jax.tree.map_with_path(label, params)
