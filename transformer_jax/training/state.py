"""Making a run's state, already split over the devices, and taking it to and from a checkpoint."""

import dataclasses
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.checkpoints.shapes import initial_shapes
from transformer_jax.checkpoints.store import Checkpoint
from transformer_jax.config.schema import RunConfig
from transformer_jax.data.batching.batches import Position
from transformer_jax.model.transformer import Transformer
from transformer_jax.model.variants.lora import add_lora, freeze
from transformer_jax.ops.scanned_weights import stack_layers
from transformer_jax.runtime import sharding
from transformer_jax.training.step import TrainState

_TREES = ("params", "opt_state", "average", "frozen")


@dataclasses.dataclass
class Progress:
    """The part of a run's state that is not on the devices.

    Attributes:
        position: The next batch's.
        skipped: How many updates were not finite.
        best_score: Of the scheduled validations; higher is better.
        stale: How many of those have come since the best.
        best_is_model: Whether the run's model is the best weights, and not the latest.
    """

    step: int = 0
    position: Position = dataclasses.field(default_factory=Position)
    skipped: int = 0
    best_score: float | None = None
    best_step: int | None = None
    stale: int = 0
    best_is_model: bool = False

    @classmethod
    def from_json(cls, saved: dict) -> "Progress":
        return cls(**{**saved, "position": Position(*saved["position"])})


@dataclasses.dataclass(frozen=True)
class StateMaker:
    config: RunConfig
    bundle: Bundle
    optimizer: optax.GradientTransformation
    mesh: Mesh

    def abstract(self) -> TrainState:
        """The state's shapes and shardings."""
        shapes = jax.eval_shape(self._from_weights, initial_shapes(self._model))
        placement = sharding.shardings(shapes, self.mesh)
        return jax.tree.map(lambda shape, place: shape.update(sharding=place), shapes, placement)

    def fresh(self, like: TrainState) -> TrainState:
        placement = jax.tree.map(lambda shape: shape.sharding, like)
        model, given = self._model, self.bundle.variables.get("params")
        if given:
            weights = jax.device_put(given, sharding.shardings(given, self.mesh))
            return jax.jit(self._from_weights, out_shardings=placement)(weights)

        def initialize() -> TrainState:
            return self._from_weights(model.init(self._key(0), *model.example_inputs())["params"])

        return jax.jit(initialize, out_shardings=placement)()

    def _from_weights(self, weights: dict) -> TrainState:
        training = self.config.training
        if lora := training.lora:
            trained, frozen = add_lora(weights, lora.layers, lora.rank, lora.alpha, self._key(1))
        else:
            trained, frozen = freeze(weights, training.freeze)
        if training.scan_layers:
            trained, frozen = self._scanned(trained), self._scanned(frozen)
        return TrainState.create(trained, self.optimizer, average=training.average_decay is not None, frozen=frozen)

    @property
    def _model(self) -> Transformer:
        """What makes the first weights. Patterns name single layers, so they need the unrolled form."""
        training = self.config.training
        return self.bundle.model.clone(
            scan_layers=bool(training.scan_layers and not (training.freeze or training.lora))
        )

    def _scanned(self, weights: dict) -> dict:
        """A stack whose layers are not all trained alike stays unrolled here, and the step stacks it."""
        config = self.bundle.model.config
        depths = {"encoder": config.num_encoder_layers, "decoder": config.num_decoder_layers}
        return weights | {name: stack_layers(weights[name], depths[name]) for name in depths.keys() & weights.keys()}

    def _key(self, purpose: int) -> jax.Array:
        # Dropout folds the step into the same seed, so these count down from the other end.
        return jax.random.fold_in(jax.random.key(self.config.seed), jax.numpy.uint32(2**32 - 1 - purpose))


def checkpoint_parts(state: TrainState, best: dict | None) -> dict[str, Any]:
    parts = {name: getattr(state, name) for name in _TREES} | {"best": best}
    return {name: tree for name, tree in parts.items() if tree is not None}


def restore(checkpoint: Checkpoint, like: TrainState) -> tuple[TrainState, dict | None]:
    """The state and the best weights so far, on the devices of `like`."""
    trees = checkpoint.read_trees(checkpoint_parts(like, like.params if checkpoint.has("best") else None))
    best = trees.pop("best", None)
    return like.replace(step=jax.device_put(jax.numpy.int32(checkpoint.step), like.step.sharding), **trees), best
