"""The training state: creating it already sharded, and saving and restoring it."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from transformer_jax.checkpoints.shapes import initial_shapes, shapes_by_path, weight_shapes
from transformer_jax.config.schema import Training
from transformer_jax.model.base import Model
from transformer_jax.model.variants.lora import add_lora, combine, freeze, unfreeze_new_ids
from transformer_jax.ops.layer_stack import stack_layers, stack_layers_like, unstack_layers
from transformer_jax.runtime import sharding
from transformer_jax.runtime.precision import with_fields
from transformer_jax.training.loss_scale import LossScale

if TYPE_CHECKING:  # Orbax is slow to import, and a custom loop may not need it.
    from transformer_jax.checkpoints.store import Checkpoint

_TREES = ("params", "opt_state", "average", "frozen", "loss_scale")


class TrainState(struct.PyTreeNode):
    """All that changes in training. It is a tree of arrays, so `save_state` takes it.

    Attributes:
        step: How many batches it has seen.
        params: The weights being trained.
        opt_state: The optimizer's state.
        average: The exponential moving average of `params`, if one is kept.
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
        """The state before the first update. It copies the weights, because a step donates its state's buffers."""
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
        """What `model.apply`, `Translator` and `save` take: the weights' moving average, or else `params`."""
        return {"params": combine(self.average or self.params, self.frozen)}


@dataclasses.dataclass
class Progress:
    """The part of a run's state that is not on the devices.

    Attributes:
        position: Where the data loader continues.
        skipped: How many updates were not finite.
        best_score: The best of the scheduled validations; higher is better.
        ranking: The step and the score of the best few validations, best first, for `checkpoint.keep_best`.
        stale: The number of validations since the best one, for early stopping.
        best_is_model: Whether the `model/` folder holds the best weights rather than the latest.
        overflowed: Whether float16 has overflowed at every loss scale, so that float32 takes its place.
    """

    step: int = 0
    position: dict | None = None
    skipped: int = 0
    best_score: float | None = None
    best_step: int | None = None
    ranking: list[list] = dataclasses.field(default_factory=list)
    stale: int = 0
    best_is_model: bool = False
    overflowed: bool = False


@dataclasses.dataclass(frozen=True)
class StateMaker:
    """Creates a run's `TrainState`, or only its shapes, with the run's shardings, frozen weights and LoRA."""

    model: Model
    training: Training
    seed: int
    optimizer: optax.GradientTransformation
    mesh: Mesh
    rules: sharding.Rules = sharding.SHARDING_RULES
    loss_scale: bool = False

    def abstract(self) -> TrainState:
        """The state's shapes and shardings."""
        shapes = jax.eval_shape(self._from_weights, initial_shapes(self._model))
        placement = sharding.shardings(shapes, self.mesh, self.rules)
        return jax.tree.map(lambda shape, place: shape.update(sharding=place), shapes, placement)

    def initialize(self, like: TrainState, pretrained: dict | None = None) -> TrainState:
        """A new state with the shardings of `like`. Weights that `pretrained` lacks are initialized."""
        model = self._model

        def initialize(given: dict | None) -> TrainState:
            if given and shapes_by_path(given).keys() == shapes_by_path(weight_shapes(model)).keys():
                return self._from_weights(stack_layers_like(initial_shapes(model), given))
            weights = model.init(self._key(0), *model.example_inputs())["params"]
            if given:
                merged = unflatten_dict(flatten_dict(unstack_layers(weights)) | flatten_dict(given))
                weights = stack_layers_like(initial_shapes(model), merged)
            return self._from_weights(weights)

        placed = pretrained and jax.device_put(pretrained, sharding.shardings(pretrained, self.mesh, self.rules))
        return jax.jit(initialize, out_shardings=jax.tree.map(lambda shape: shape.sharding, like))(placed)

    def _from_weights(self, weights: dict) -> TrainState:
        training = self.training
        if lora := training.lora:
            trained, frozen = add_lora(weights, lora.layers, lora.rank, lora.alpha, self._key(1), lora.unfrozen or ())
        else:
            trained, frozen = freeze(weights, training.freeze)
        if training.first_new_ids:
            trained = unfreeze_new_ids(trained, frozen, training.first_new_ids)
        if training.scan_layers:
            trained, frozen = self._scanned(trained), self._scanned(frozen)
        average = training.average_decay is not None
        return TrainState.create(trained, self.optimizer, average=average, frozen=frozen, loss_scale=self.loss_scale)

    @property
    def _model(self) -> Model:
        """The model that makes the initial weights. `freeze` and `lora` match layers by path, so they unroll it."""
        training = self.training
        return with_fields(
            self.model, scan_layers=bool(training.scan_layers and not (training.freeze or training.lora))
        )

    def _scanned(self, weights: dict) -> dict:
        """Stacks the layers' weights. If only some layers are trained, they stay unrolled, and the step stacks them."""
        config = self.model.config
        depths = {"encoder": config.num_encoder_layers, "decoder": config.num_decoder_layers}
        return weights | {name: stack_layers(weights[name], depths[name]) for name in depths.keys() & weights.keys()}

    def _key(self, purpose: int) -> jax.Array:
        # Dropout folds the step number into the same seed, so count down from 2**32 - 1 to avoid reusing its keys.
        return jax.random.fold_in(jax.random.key(self.seed), jnp.uint32(2**32 - 1 - purpose))


def checkpoint_parts(state: TrainState, best: dict | None) -> dict[str, Any]:
    parts = {name: getattr(state, name) for name in _TREES} | {"best": best}
    return {name: tree for name, tree in parts.items() if tree is not None}


def read_state(checkpoint: "Checkpoint", like: TrainState) -> tuple[TrainState, dict | None]:
    """The state and the best weights so far, on the devices of `like`."""
    parts, new = checkpoint_parts(like, like.params if checkpoint.has("best") else None), {}
    if like.loss_scale and not checkpoint.has("loss_scale"):  # The run has changed to float16.
        new["loss_scale"] = jax.device_put(LossScale.create(), parts.pop("loss_scale").scale.sharding)
    trees = checkpoint.read_trees(parts) | new
    best = trees.pop("best", None)
    return like.replace(step=jax.device_put(jnp.int32(checkpoint.step), like.step.sharding), **trees), best


def model_variables(state: TrainState, best: dict | None, progress: Progress) -> dict:
    """The variables of the run's model: the best by validation, or else the latest."""
    return {"params": combine(best, state.frozen)} if best and progress.best_is_model else state.variables
