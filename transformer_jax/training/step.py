"""One update of the weights, as one compiled function."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.sharding import Mesh

from transformer_jax.data.batches import Batch
from transformer_jax.model.transformer import Transformer
from transformer_jax.model.variants.lora import combine
from transformer_jax.ops.loss import cross_entropy
from transformer_jax.runtime import sharding


class TrainState(struct.PyTreeNode):
    """All that changes in training. It is a tree of arrays, so `save_state` takes it.

    Attributes:
        step: How many batches it has seen.
        params: The weights being trained.
        opt_state: The optimiser's.
        average: The moving average of `params`, if one is kept.
        frozen: The model's other weights, if only some are trained.
    """

    step: jax.Array
    params: dict
    opt_state: Any
    average: dict | None = None
    frozen: dict | None = None

    @classmethod
    def create(
        cls, params: dict, optimizer: optax.GradientTransformation, *, average: bool = False, frozen: dict | None = None
    ) -> "TrainState":
        """The state before the first update. It has copies, because the step uses its input's memory up."""
        copy = functools.partial(jax.tree.map, jnp.array)
        step = jnp.zeros((), jnp.int32)
        return cls(step, copy(params), optimizer.init(params), copy(params) if average else None, copy(frozen or None))

    @property
    def variables(self) -> dict:
        """What `model.apply`, `Translator` and `save` take: the average if there is one, else the latest."""
        return {"params": combine(self.average or self.params, self.frozen)}


def make_train_step(
    model: Transformer,
    optimizer: optax.GradientTransformation,
    *,
    label_smoothing: float = 0.1,
    seed: int = 0,
    average_decay: float = 0.999,
    balance_weight: float = 0.01,
    mesh: Mesh | None = None,
) -> Callable[[TrainState, Batch], tuple[TrainState, dict[str, jax.Array]]]:
    """A jitted `step(state, batch) -> (state, metrics)`, which uses the old state's memory up.

    A batch whose arrays are `[passes, rows, length]` is taken one pass at a time, and gives the update
    of all its rows together. An update that is not finite is skipped. The metrics are the `loss` for
    each target token, the number of those `tokens`, the `gradient_norm`, and whether it was `skipped`.

    Args:
        model: Its dtype, attention back end and rematerialisation apply.
        optimizer: Any Optax transformation.
        label_smoothing: The probability that is spread evenly over the vocabulary.
        seed: With the state's step, it decides dropout.
        average_decay: For a state that keeps an average; it is lower in the first updates.
        balance_weight: The weight of a mixture of experts' load-balancing loss.
        mesh: Keeps the state split over these devices, as `shardings` says.
    """

    def share_of_loss(params: dict, frozen: dict | None, batch: Batch, key: jax.Array, tokens: jax.Array) -> tuple:
        batch = sharding.split_rows(batch, mesh)
        logits, sown = model.apply(
            {"params": sharding.gathered(combine(params, frozen), mesh)},
            batch.src,
            batch.tgt,
            src_segments=batch.src_segments,
            tgt_segments=batch.tgt_segments,
            train=True,
            rngs={"dropout": key},
            mutable="losses",
        )
        share = jnp.count_nonzero(batch.tgt_segments) / jnp.maximum(tokens, 1)
        loss = cross_entropy(logits, batch.labels, batch.tgt_segments, label_smoothing=label_smoothing)  # type: ignore[arg-type]
        balances = jax.tree.leaves(sown)
        return share * (loss + balance_weight * sum(balances) / max(1, len(balances))), share * loss

    def loss_and_gradient(state: TrainState, passes: Batch, tokens: jax.Array) -> tuple[jax.Array, dict]:
        key = jax.random.fold_in(jax.random.key(seed), state.step)

        def one_pass(number: Any) -> tuple[jax.Array, dict]:
            batch = jax.tree.map(lambda array: array[number], passes)
            gradient = jax.grad(share_of_loss, has_aux=True)
            grads, loss = gradient(state.params, state.frozen, batch, jax.random.fold_in(key, number), tokens)
            return loss, sharding.constrained(grads, mesh)

        if len(passes.src) == 1:
            return one_pass(0)
        zeros = (jnp.zeros(()), optax.tree.zeros_like(state.params))
        return jax.lax.fori_loop(0, len(passes.src), lambda n, total: optax.tree.add(total, one_pass(n)), zeros)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, jax.Array]]:
        tokens = jnp.count_nonzero(batch.tgt_segments)
        passes = jax.tree.map(lambda array: array.reshape(-1, *array.shape[-2:]), batch)
        loss, grads = loss_and_gradient(state, passes, tokens)
        updates, opt_state = optimizer.update(grads, state.opt_state, state.params)
        new = state.replace(params=optax.apply_updates(state.params, updates), opt_state=opt_state)
        if state.average is not None:
            decay = jnp.minimum(average_decay, (1 + state.step) / (10 + state.step))
            new = new.replace(average=optax.incremental_update(new.params, state.average, 1 - decay))

        gradient_norm = optax.tree.norm(grads)
        skipped = ~jnp.isfinite(loss + gradient_norm + optax.tree.norm(updates))
        new = optax.tree.where(skipped | (tokens == 0), state.replace(frozen=None), new.replace(frozen=None))
        new = new.replace(step=state.step + 1, frozen=state.frozen)
        metrics = {"loss": loss, "tokens": tokens, "gradient_norm": gradient_norm, "skipped": skipped}
        return sharding.constrained(new, mesh), sharding.replicate(metrics, mesh)

    return step
