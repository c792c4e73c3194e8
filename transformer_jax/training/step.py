"""One update of the weights, as one compiled function."""

import collections
import functools
import warnings
from collections.abc import Callable
from typing import Any, Protocol, cast

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from transformer_jax import registry
from transformer_jax.errors import InputError
from transformer_jax.model.base import Model
from transformer_jax.model.variants.lora import combine
from transformer_jax.ops.matmul import true_precision
from transformer_jax.runtime import sharding
from transformer_jax.runtime.mesh import as_auto, as_explicit, auto_mesh, explicit_mesh_of, use_auto_mesh
from transformer_jax.runtime.precision import dtypes_of, is_float16
from transformer_jax.tasks.next_token import BALANCE_WEIGHT, next_token_loss
from transformer_jax.tasks.teacher import gather_teacher_on_use
from transformer_jax.training.loss import Loss, Metrics, compute_loss, count, micro_batch, num_micro_batches
from transformer_jax.training.loss_scale import with_loss_scale
from transformer_jax.training.state import TrainState

_LABEL_SMOOTHING, _AVERAGE_DECAY = 0.1, 0.999

Gradient = tuple[Metrics, dict]  # The metrics and the gradients. Those of a batch's micro-batches add up to its own.


class TrainStep(Protocol):
    """A step is an `update` with the sum of each micro-batch's `gradient`. `CompiledStep` may run those two apart."""

    def __call__(self, state: TrainState, batch: Any, teacher: Any = None) -> tuple[TrainState, Metrics]: ...

    def gradient(self, state: TrainState, batch: Any, teacher: Any, index: Any) -> Gradient: ...

    def update(self, state: TrainState, metrics: Metrics, grads: dict) -> tuple[TrainState, Metrics]: ...


def make_train_step(
    model: Model,
    optimizer: optax.GradientTransformation,
    *,
    label_smoothing: float = _LABEL_SMOOTHING,
    seed: int = 0,
    average_decay: float = _AVERAGE_DECAY,
    balance_weight: float = BALANCE_WEIGHT,
    mesh: Mesh | None = None,
    rules: sharding.Rules | None = None,
    loss: Loss | None = None,
) -> TrainStep:
    """A compiled `step(state, batch, teacher=None) -> (state, metrics)`, which donates the old state's buffers.

    A batch is any tree of arrays that the loss takes. To accumulate gradients, wrap it in `MicroBatches`, or give
    `tgt_segments` the shape `[micro_batches, rows, length]`. `teacher` is a `Teacher` to distill from, or any tree of
    fixed weights that your loss needs; weights in a closure would be compiled into the program. An update that is not
    finite is skipped.

    The metrics are the `loss` per target token, the number of those `tokens` (of rows, in a batch without
    `tgt_segments`), the `gradient_norm`, whether the update was `skipped`, the `loss_scale` if the state has one, and
    any that the loss returns.

    Args:
        model: Its dtype, attention back end and rematerialization apply. float32 matmuls have full precision.
        optimizer: Any Optax transformation.
        label_smoothing: The probability that is spread evenly over the vocabulary.
        seed: The dropout key is derived from it and `state.step`.
        average_decay: The decay of the weights' moving average, if the state has one. It is lower in the first steps.
        balance_weight: The weight of a mixture of experts' load-balancing loss.
        mesh: The devices to shard the batch and the state over. If unset, the state's mesh, or that of `jax.set_mesh`.
            `data` and `fsdp` shard the batch. So does any other axis except `tensor`, unless it shards weights.
        rules: How to shard the state, as in `shardings`. If unset, an array that is on the mesh keeps its sharding,
            and the others follow `SHARDING_RULES`.
        loss: `loss(model, variables, batch, key)` returns the batch's mean loss, or that and a dict of scalar metrics.
            `key` is for dropout. If it has such parameters, it also gets `label_smoothing`, `balance_weight`, `teacher`
            and `step`, the number of batches before this one. If unset, `next_token_loss`.
    """
    if rules is not None and mesh is None:
        raise InputError("rules say how to shard the state over a mesh, so pass mesh too")
    if mesh is not None:
        mesh = auto_mesh(mesh)
        sharding.check_rules(rules or (), mesh)
    loss_function = loss or next_token_loss
    _check_loss_settings(loss_function, model, label_smoothing, balance_weight)
    settings = {"label_smoothing": label_smoothing, "balance_weight": balance_weight}

    def gradient(state: TrainState, layout: Any, batch: Any, teacher: Any, index: Any, scale: Any = 1) -> Gradient:
        """`layout` is a `TrainState` of shardings, or None. `scale` multiplies the loss."""
        if teacher is not None and not registry.accepted_by(loss_function, teacher=teacher):
            raise InputError("the teacher has no effect unless your loss has a parameter named teacher")
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), state.step), index)
        weight_layout, total = (layout.params, layout.frozen) if layout else (), count(batch)

        def weighted_loss(params: dict, part: Any, key: jax.Array) -> tuple[jax.Array, Metrics]:
            variables = {"params": sharding.all_gather_on_use(model, combine(params, state.frozen), *weight_layout)}
            sharded = sharding.shard_batch(part, layout and layout.step.mesh, weight_layout)
            gathered = gather_teacher_on_use(teacher, layout and layout.step.mesh, rules)
            value, metrics = compute_loss(
                loss_function, model, variables, sharded, key, **settings, step=state.step, teacher=gathered
            )
            weight = count(part) / jnp.maximum(total, 1)
            # An empty batch's mean may be NaN.
            return jax.tree.map(lambda mean: jnp.where(weight > 0, weight * mean, 0), (scale * value, metrics))

        # Rematerialized layers gather their weights again anyway.
        is_fsdp = any(map(sharding.needs_all_gather, jax.tree.leaves(weight_layout)))
        gathers_again = is_fsdp and not getattr(model, "remat", False)
        grad = jax.grad(sharding.remat_all_gathers(weighted_loss) if gathers_again else weighted_loss, has_aux=True)
        part = micro_batch(batch, index)
        grads, metrics = grad(state.params, part, key)
        return metrics | {"tokens": count(part)}, sharding.constrain(grads, layout and layout.params)

    def accumulate(state: TrainState, layout: Any, batch: Any, teacher: Any, scale: Any = 1) -> Gradient:
        def add(summed: dict, index: jax.Array) -> tuple[dict, Metrics]:
            metrics, grads = zero_if_empty(gradient(state, layout, batch, teacher, index, scale))
            return optax.tree.add(summed, grads), metrics

        if num_micro_batches(batch) == 1:
            return gradient(state, layout, batch, teacher, 0, scale)
        grads, metrics = jax.lax.scan(add, optax.tree.zeros_like(state.params), jnp.arange(num_micro_batches(batch)))
        return jax.tree.map(jnp.sum, metrics), grads

    def update(state: TrainState, layout: Any, metrics: Metrics, grads: dict) -> tuple[TrainState, Metrics]:
        updates, opt_state = optimizer.update(grads, state.opt_state, state.params)
        new = state.replace(params=optax.apply_updates(state.params, updates), opt_state=opt_state)
        if state.average is not None:
            decay = jnp.minimum(average_decay, (1 + state.step) / (10 + state.step))
            new = new.replace(average=optax.incremental_update(new.params, state.average, 1 - decay))
        elif average_decay not in (_AVERAGE_DECAY, 0):
            warnings.warn("average_decay has no effect unless the state is created with average=True", stacklevel=1)

        gradient_norm = _global_norm(grads)
        skipped = ~jnp.isfinite(metrics["loss"] + gradient_norm + _global_norm(updates))
        new = optax.tree.where(skipped | (metrics["tokens"] == 0), state.replace(frozen=None), new.replace(frozen=None))
        new = new.replace(step=state.step + 1, frozen=state.frozen)
        metrics = metrics | {"gradient_norm": gradient_norm, "skipped": skipped}
        return sharding.constrain(new, layout), sharding.replicate(metrics, layout and layout.step.mesh)

    def whole_step(state: TrainState, layout: Any, batch: Any, teacher: Any) -> tuple[TrainState, Metrics]:
        accumulated = functools.partial(accumulate, state, layout, batch, teacher)
        if state.loss_scale is not None:
            metrics, grads, loss_scale = with_loss_scale(accumulated, state.loss_scale)
            return update(state.replace(loss_scale=loss_scale), layout, metrics, grads)
        if is_float16(model):
            raise InputError("small gradients underflow in float16; pass loss_scale=True to TrainState.create")
        return update(state, layout, *accumulated())

    def on_devices(function: Callable, shardings: tuple, state: TrainState, *arguments: Any) -> Any:
        with true_precision(dtypes_of(model)[0]):
            if not shardings:
                return function(state, None, *arguments)
            with use_auto_mesh(shardings[0].mesh):
                layout = jax.tree.unflatten(jax.tree.structure(state), shardings)
                return function(as_auto(state), layout, *as_auto(arguments))

    @functools.partial(jax.jit, donate_argnums=1, static_argnums=0, inline=True)
    def train_step(shardings: tuple, state: TrainState, batch: Any, teacher: Any) -> tuple[TrainState, Metrics]:
        results = on_devices(whole_step, shardings, state, batch, teacher)
        if not (shardings and (explicit_mesh := explicit_mesh_of(state, shardings[0].mesh))):
            return results
        layout = jax.tree.unflatten(jax.tree.structure(state), shardings)
        return as_explicit(results, (layout, sharding.replicated(shardings[0].mesh)), explicit_mesh)

    def step(state: TrainState, batch: Any, teacher: Any = None) -> tuple[TrainState, Metrics]:
        # An array's sharding cannot be seen under `jit`, so it is read here.
        return train_step(_state_shardings(state, mesh, rules), state, batch, teacher)

    def separately(function: Callable) -> Callable:
        def program(state: TrainState, *arguments: Any) -> Any:
            return on_devices(function, _state_shardings(state, mesh, rules), state, *arguments)

        program.__name__ = function.__name__  # For the profiler.
        return program

    step.gradient, step.update = separately(gradient), separately(update)  # type: ignore[attr-defined]
    return cast(TrainStep, step)


def zero_if_empty(gradient: Gradient) -> Gradient:
    """A loss that divides by its number of tokens has NaN gradients for a micro-batch of only padding."""
    metrics, grads = gradient
    return metrics, jax.tree.map(lambda grad: jnp.where(metrics["tokens"] > 0, grad, 0), grads)


def _check_loss_settings(loss: Loss, model: Model, label_smoothing: float, balance_weight: float) -> None:
    settings = {
        "label_smoothing": (label_smoothing, _LABEL_SMOOTHING),
        "balance_weight": (balance_weight, BALANCE_WEIGHT),
    }
    accepted = registry.accepted_by(loss, **settings)
    for name, (value, default) in settings.items():
        if value not in (default, 0) and name not in accepted:
            raise InputError(f"{name} has no effect unless your loss has a parameter of that name")
    has_experts = getattr(getattr(model, "config", None), "num_experts", 1) > 1
    if has_experts and balance_weight and "balance_weight" not in accepted:
        message = 'nothing balances the experts unless your loss adds what apply(..., mutable="losses") returns'
        warnings.warn(message, stacklevel=3)


def _state_shardings(state: TrainState, mesh: Mesh | None, rules: sharding.Rules | None) -> tuple:
    mesh = mesh or sharding.current_mesh(state.params)
    if mesh is None:
        return ()
    shardings = sharding.leaf_shardings(state, mesh, rules)
    could_shard = any(mesh.shape.get(axis, 1) > 1 for axis in ("fsdp", "tensor"))
    if could_shard and rules is None and all(leaf.is_fully_replicated for leaf in shardings):
        message = "the state is replicated and stays so; pass the mesh and rules=SHARDING_RULES to shard it"
        warnings.warn(message, stacklevel=3)
    return shardings


def _global_norm(tree: Any) -> jax.Array:
    """The global L2 norm. Vectors of equal size are stacked first, to save a kernel launch for each."""
    groups = collections.defaultdict(list)
    for index, leaf in enumerate(jax.tree.leaves(tree)):
        groups[leaf.shape if leaf.ndim == 1 else index].append(leaf)
    return optax.tree.norm([jnp.stack(group) for group in groups.values()])
