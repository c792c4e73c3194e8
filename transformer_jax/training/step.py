"""One update of the weights, as one compiled function."""

import collections
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.sharding import Mesh

from transformer_jax import registry
from transformer_jax.errors import InputError
from transformer_jax.model.variants.lora import combine
from transformer_jax.ops.products import true_precision
from transformer_jax.runtime import axis_types, sharding
from transformer_jax.runtime.gathering import gathered_on_use, gathering_again, is_gathered
from transformer_jax.runtime.mesh import traced_on
from transformer_jax.runtime.precision import is_float16
from transformer_jax.tasks.loss import (
    BALANCE_WEIGHT,
    Loss,
    count,
    count_micro_batches,
    map_micro_batched,
    micro_batch_axes,
    next_token_loss,
    with_metrics,
)
from transformer_jax.training.loss_scale import LossScale, with_loss_scale

_LABEL_SMOOTHING, _AVERAGE_DECAY = 0.1, 0.999


class TrainState(struct.PyTreeNode):
    """All that changes in training. It is a tree of arrays, so `save_state` takes it.

    Attributes:
        step: How many batches it has seen.
        params: The weights being trained.
        opt_state: The optimiser's.
        average: The moving average of `params`, if one is kept.
        frozen: The model's other weights, if only some are trained.
        loss_scale: The state of dynamic loss scaling, which a float16 model needs.
    """

    step: jax.Array
    params: dict
    opt_state: Any
    average: dict | None = None
    frozen: dict | None = None
    loss_scale: LossScale | None = None

    @classmethod
    def create(
        cls,
        params: dict,
        optimizer: optax.GradientTransformation,
        *,
        average: bool = False,
        frozen: dict | None = None,
        loss_scale: bool = False,
    ) -> "TrainState":
        """The state before the first update. It has copies, because the step uses its input's memory up."""
        copy = functools.partial(jax.tree.map, jnp.array)
        return cls(
            step=jnp.zeros((), jnp.int32),
            params=copy(params),
            opt_state=optimizer.init(params),
            average=copy(params) if average else None,
            frozen=copy(frozen or None),
            loss_scale=LossScale.create() if loss_scale else None,
        )

    @property
    def variables(self) -> dict:
        """What `model.apply`, `Translator` and `save` take: the average if there is one, else the latest."""
        return {"params": combine(self.average or self.params, self.frozen)}


def make_train_step(
    model: Any,
    optimizer: optax.GradientTransformation,
    *,
    label_smoothing: float = _LABEL_SMOOTHING,
    seed: int = 0,
    average_decay: float = _AVERAGE_DECAY,
    balance_weight: float = BALANCE_WEIGHT,
    mesh: Mesh | None = None,
    rules: sharding.Rules | None = None,
    loss: Loss | None = None,
) -> Callable[[TrainState, Any], tuple[TrainState, dict[str, jax.Array]]]:
    """A jitted `step(state, batch) -> (state, metrics)`, which uses the old state's memory up.

    A batch is any tree of arrays that the loss takes. One whose `tgt_segments` are `[micro_batches, rows, length]` is
    taken one micro-batch at a time, and gives the update of all its rows together. An update that is not finite is
    skipped. The metrics are the `loss` for each target token, the number of those `tokens` (of rows, in a batch
    without `tgt_segments`), the `gradient_norm`, whether it was `skipped`, the `loss_scale` if the state has one,
    and the loss's own.

    Args:
        model: How it runs applies. In float32, its products are true float32 ones on every device.
        optimizer: Any Optax transformation.
        label_smoothing: The probability that is spread evenly over the vocabulary.
        seed: With the state's step, it decides dropout.
        average_decay: For a state that keeps an average; it is lower in the first updates.
        balance_weight: The weight of a mixture of experts' load-balancing loss.
        mesh: The devices to split the batch and the state over. Unset, the state's mesh, or that of `jax.set_mesh`.
            Every axis but `tensor` splits the batch, unless it has a name of yours and splits weights.
        rules: How to split the state, as in `shardings`. Unset, an array that is on the mesh keeps its
            sharding, and the others follow `SHARDING_RULES`.
        loss: `loss(model, variables, batch, key)` gives the batch's mean loss, or that and a dict of scalar metrics.
            `key` is for dropout. It gets `label_smoothing` and `balance_weight` if it has such parameters. Unset, the
            cross-entropy of a `Batch`, or of a dict with its keys.
    """
    if rules is not None and mesh is None:
        raise InputError("rules say how to split the state over a mesh, so pass mesh too")
    if mesh is not None:
        mesh = axis_types.auto_mesh(mesh)
        sharding.check_rules(rules or (), mesh)
    objective = _with_settings(loss or next_token_loss, model, label_smoothing, balance_weight)

    def metrics_and_gradient(
        state: TrainState, placement: Any, batch: Any, tokens: jax.Array, scale: Any = 1
    ) -> tuple[dict, dict]:
        key = jax.random.fold_in(jax.random.key(seed), state.step)
        stored = (placement.params, placement.frozen) if placement else ()

        def share_of_loss(params: dict, batch: Any, key: jax.Array) -> tuple[jax.Array, dict]:
            weights = gathered_on_use(model, combine(params, state.frozen), *stored)
            value, metrics = objective(model, {"params": weights}, _split_rows(batch, placement), key)
            share = count(batch) / jnp.maximum(tokens, 1)
            # An empty micro-batch's mean may be NaN.
            return jax.tree.map(lambda mean: jnp.where(share > 0, share * mean, 0), (scale * value, metrics))

        # Rematerialised layers gather their weights again anyway.
        gathers = any(map(is_gathered, jax.tree.leaves(stored))) and not getattr(model, "remat", False)
        gradient = jax.grad(gathering_again(share_of_loss) if gathers else share_of_loss, has_aux=True)
        axes, parts = micro_batch_axes(batch), count_micro_batches(batch)

        def one_micro_batch(number: Any) -> tuple[dict, dict]:
            part = map_micro_batched(lambda array: array.reshape(parts, *array.shape[axes:])[number], batch)
            grads, metrics = gradient(state.params, part, jax.random.fold_in(key, number))
            return metrics, sharding.constrained(grads, placement and placement.params)

        if parts == 1:
            return one_micro_batch(0)

        def add(total: dict, number: jax.Array) -> tuple[dict, dict]:
            metrics, grads = one_micro_batch(number)
            return optax.tree.add(total, grads), metrics

        grads, shares = jax.lax.scan(add, optax.tree.zeros_like(state.params), jnp.arange(parts))
        return jax.tree.map(jnp.sum, shares), grads

    def update(state: TrainState, placement: Any, batch: Any) -> tuple[TrainState, dict[str, jax.Array]]:
        tokens = count(batch)
        gradient, loss_scale = functools.partial(metrics_and_gradient, state, placement, batch, tokens), None
        if state.loss_scale is not None:
            metrics, grads, loss_scale = with_loss_scale(gradient, state.loss_scale)
        elif is_float16(model):
            raise InputError("small gradients underflow in float16; pass loss_scale=True to TrainState.create")
        else:
            metrics, grads = gradient()
        updates, opt_state = optimizer.update(grads, state.opt_state, state.params)
        new = state.replace(params=optax.apply_updates(state.params, updates), opt_state=opt_state)
        if state.average is not None:
            decay = jnp.minimum(average_decay, (1 + state.step) / (10 + state.step))
            new = new.replace(average=optax.incremental_update(new.params, state.average, 1 - decay))
        elif average_decay not in (_AVERAGE_DECAY, 0):
            warnings.warn("average_decay has no effect unless the state is created with average=True", stacklevel=1)

        gradient_norm = _norm(grads)
        skipped = ~jnp.isfinite(metrics["loss"] + gradient_norm + _norm(updates))
        new = optax.tree.where(skipped | (tokens == 0), state.replace(frozen=None), new.replace(frozen=None))
        new = new.replace(step=state.step + 1, frozen=state.frozen, loss_scale=loss_scale)
        metrics |= {"tokens": tokens, "gradient_norm": gradient_norm, "skipped": skipped}
        return sharding.constrained(new, placement), sharding.replicate(metrics, placement and placement.step.mesh)

    @functools.partial(jax.jit, donate_argnums=0, static_argnums=2, inline=True)
    def jitted(state: TrainState, batch: Any, shardings: tuple) -> tuple[TrainState, dict[str, jax.Array]]:
        with true_precision(getattr(model, "dtype", jnp.float32)):
            if not shardings:
                return update(state, None, batch)
            placement, mesh = jax.tree.unflatten(jax.tree.structure(state), shardings), shardings[0].mesh
            with traced_on(mesh):
                results = update(axis_types.as_auto(state), placement, axis_types.as_auto(batch))
        explicit = axis_types.explicit_mesh_of(state, mesh)
        return (
            axis_types.as_explicit(results, (placement, sharding.replicated(mesh)), explicit) if explicit else results
        )

    def step(state: TrainState, batch: Any) -> tuple[TrainState, dict[str, jax.Array]]:
        # An array's sharding cannot be seen under `jit`, so it is read here.
        return jitted(state, batch, _state_shardings(state, mesh, rules))

    traceable = jax.jit(step, donate_argnums=0)  # FORWARD
    step.trace, step.lower = traceable.trace, traceable.lower  # type: ignore[attr-defined]  # FORWARD
    return step


def _with_settings(loss: Loss, model: Any, label_smoothing: float, balance_weight: float) -> Callable:
    settings = registry.named_by(loss, label_smoothing=label_smoothing, balance_weight=balance_weight)
    is_set = {"label_smoothing": label_smoothing not in (_LABEL_SMOOTHING, 0)}
    for name, is_asked_for in (is_set | {"balance_weight": balance_weight not in (BALANCE_WEIGHT, 0)}).items():
        if is_asked_for and name not in settings:
            raise InputError(f"{name} has no effect unless your loss has a parameter of that name")
    if (
        "balance_weight" not in settings
        and balance_weight
        and getattr(getattr(model, "config", None), "num_experts", 1) > 1
    ):
        message = 'nothing balances the experts unless your loss adds those that apply(..., mutable="losses") returns'
        warnings.warn(message, stacklevel=3)
    return with_metrics(functools.partial(loss, **settings))


def _split_rows(batch: Any, placement: Any) -> Any:
    if placement is None:
        return batch
    return sharding.split_rows(batch, placement.step.mesh, (placement.params, placement.frozen))


def _norm(tree: Any) -> jax.Array:
    """Each sum is a kernel launch, so the many vectors are stacked by size first."""
    groups = collections.defaultdict(list)
    for index, leaf in enumerate(jax.tree.leaves(tree)):
        groups[leaf.shape if leaf.ndim == 1 else index].append(leaf)
    return optax.tree.norm([jnp.stack(group) for group in groups.values()])


def _state_shardings(state: TrainState, mesh: Mesh | None, rules: sharding.Rules | None) -> tuple:
    mesh = mesh or sharding.mesh_in_use(state.params)
    if mesh is None:
        return ()
    shardings = sharding.leaf_shardings(state, mesh, rules)
    could_split = any(mesh.shape.get(axis, 1) > 1 for axis in ("fsdp", "tensor"))
    if could_split and rules is None and all(leaf.is_fully_replicated for leaf in shardings):
        message = "the state is replicated and stays so; pass the mesh and rules=SHARDING_RULES to split it"
        warnings.warn(message, stacklevel=3)
    return shardings
