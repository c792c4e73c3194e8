"""Making a run's state, already split over the devices, and taking it to and from a checkpoint."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.checkpoints.run_checkpoints import bundle_of, checkpoints_of, read_record
from transformer_jax.checkpoints.shapes import initial_shapes, shapes_by_path, weight_shapes
from transformer_jax.checkpoints.store import Checkpoint
from transformer_jax.config.loading import validated
from transformer_jax.config.schema import Training
from transformer_jax.errors import InputError
from transformer_jax.files import PathLike
from transformer_jax.model.variants.lora import add_lora, combine, freeze, unfreeze_new_ids
from transformer_jax.ops.scanned_weights import stack_layers, stack_layers_like, unstack_layers
from transformer_jax.runtime import sharding
from transformer_jax.runtime.axis_types import context_mesh
from transformer_jax.runtime.mesh import mesh_over
from transformer_jax.runtime.precision import with_fields
from transformer_jax.tasks.task import Report
from transformer_jax.training.loss_scale import LossScale
from transformer_jax.training.optimizer import make_optimizer
from transformer_jax.training.step import TrainState

_TREES = ("params", "opt_state", "average", "frozen", "loss_scale")


@dataclasses.dataclass
class Progress:
    """The part of a run's state that is not on the devices.

    Attributes:
        position: The next batch's, as the feed tells it.
        skipped: How many updates were not finite.
        best_score: Of the scheduled validations; higher is better.
        ranking: The step and the score of the best few of those, best first, for `checkpoint.keep_best`.
        stale: How many of those have come since the best.
        best_is_model: Whether the run's model is the best weights, and not the latest.
        overflowed: Whether float16 has overflowed at every loss scale, so that float32 takes its place.
    """

    step: int = 0
    position: Any = None
    skipped: int = 0
    best_score: float | None = None
    best_step: int | None = None
    ranking: list[list] = dataclasses.field(default_factory=list)
    stale: int = 0
    best_is_model: bool = False
    overflowed: bool = False


@dataclasses.dataclass(frozen=True)
class StateMaker:
    model: Any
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

    def fresh(self, like: TrainState, given: dict | None = None) -> TrainState:
        """`given` has pretrained weights. Those that it lacks are initialised."""
        model = self._model

        def initialize(given: dict | None) -> TrainState:
            if given and shapes_by_path(given).keys() == shapes_by_path(weight_shapes(model)).keys():
                return self._from_weights(stack_layers_like(initial_shapes(model), given))
            weights = model.init(self._key(0), *model.example_inputs())["params"]
            if given:
                merged = unflatten_dict(flatten_dict(unstack_layers(weights)) | flatten_dict(given))
                weights = stack_layers_like(initial_shapes(model), merged)
            return self._from_weights(weights)

        placed = given and jax.device_put(given, sharding.shardings(given, self.mesh, self.rules))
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
    def _model(self) -> Any:
        """What makes the first weights. Patterns name single layers, so they need the unrolled form."""
        training = self.training
        return with_fields(
            self.model, scan_layers=bool(training.scan_layers and not (training.freeze or training.lora))
        )

    def _scanned(self, weights: dict) -> dict:
        """A stack whose layers are not all trained alike stays unrolled here, and the step stacks it."""
        config = self.model.config
        depths = {"encoder": config.num_encoder_layers, "decoder": config.num_decoder_layers}
        return weights | {name: stack_layers(weights[name], depths[name]) for name in depths.keys() & weights.keys()}

    def _key(self, purpose: int) -> jax.Array:
        # Dropout folds the step into the same seed, so these count down from the other end.
        return jax.random.fold_in(jax.random.key(self.seed), jax.numpy.uint32(2**32 - 1 - purpose))


def checkpoint_parts(state: TrainState, best: dict | None) -> dict[str, Any]:
    parts = {name: getattr(state, name) for name in _TREES} | {"best": best}
    return {name: tree for name, tree in parts.items() if tree is not None}


def restore(checkpoint: Checkpoint, like: TrainState) -> tuple[TrainState, dict | None]:
    """The state and the best weights so far, on the devices of `like`."""
    parts, new = checkpoint_parts(like, like.params if checkpoint.has("best") else None), {}
    if like.loss_scale and not checkpoint.has("loss_scale"):  # The run has changed to float16.
        new["loss_scale"] = jax.device_put(LossScale.create(), parts.pop("loss_scale").scale.sharding)
    trees = checkpoint.read_trees(parts) | new
    best = trees.pop("best", None)
    return like.replace(step=jax.device_put(jax.numpy.int32(checkpoint.step), like.step.sharding), **trees), best


def model_variables(state: TrainState, best: dict | None, progress: Progress) -> dict:
    return {"params": combine(best, state.frozen)} if best and progress.best_is_model else state.variables


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Run:
    """What `train` and `restore_run` return.

    Attributes:
        step: How many batches it has trained on.
        model, variables, tokenizer: As `load` gives them: the best weights by validation, else the last.
        state: The `TrainState` at `step`, on the devices. Its layers are scanned if the run's were.
        optimizer: The run's, with its schedule, which `state` goes on from. It refuses once a linear one has ended.
        scores: The validation record of `variables`, if this call made it.
        samples: With those scores, a few sources, each with its translation and its reference.
    """

    step: int
    model: Any
    variables: dict
    tokenizer: Any
    state: TrainState
    optimizer: optax.GradientTransformation
    scores: dict[str, Any]
    samples: Sequence[tuple[str, str, str]]

    def __repr__(self) -> str:
        return f"Run(step={self.step}, model={type(self.model).__name__}, scores={self.scores})"


def make_run(
    bundle: Bundle, maker: StateMaker, state: TrainState, best: dict | None, progress: Progress, report: Report | None
) -> Run:
    # A copy, because a step of the user's will use the state's memory up.
    variables = unstack_layers(jax.tree.map(jax.numpy.copy, model_variables(state, best, progress)))
    tokenizer = copy.copy(bundle.tokenizer)
    if tokenizer:
        tokenizer.decoding = bundle.decoding
    has_ended = maker.training.schedule == "linear" and progress.step >= maker.training.max_steps
    return Run(
        step=progress.step,
        model=with_fields(bundle.model, scan_layers=bool(maker.training.scan_layers)),
        variables=variables,
        tokenizer=tokenizer,
        state=state,
        optimizer=maker.optimizer._replace(update=_refuse_update) if has_ended else maker.optimizer,
        scores=report.record if report else {},
        samples=report.samples if report else (),
    )


def _refuse_update(*_: Any, **__: Any) -> NoReturn:
    raise InputError(
        "the run's linear schedule has ended at a learning rate of 0, so its optimizer would change nothing; "
        "use one of your own with TrainState.create, or restore an earlier step"
    )


def restore_run(
    path: PathLike, *, step: int | None = None, mesh: Mesh | None = None, rules: sharding.Rules | None = None
) -> Run:
    """A run's whole state, for your own loop to go on from. It writes nothing.

    Args:
        path: A run, or its checkpoints.
        step: A checkpoint to take in place of the last. `variables` are then that step's too.
        mesh: The devices to split the state over, whichever the run had. Unset, those of `jax.set_mesh`, or one.
        rules: How to split it, as in `shardings`.
    """
    if rules is not None and mesh is None:
        raise InputError("rules say how to split the state over a mesh, so pass mesh too")
    checkpoint = Checkpoint(checkpoints_of(path), step)
    record = read_record(checkpoint)
    config, bundle = validated(record["config"]), bundle_of(record, str(checkpoint.path))
    optimizer = make_optimizer(config.training, bundle.model.config.d_model)
    mesh = mesh or context_mesh() or mesh_over(jax.local_devices()[:1])
    rules = sharding.SHARDING_RULES if rules is None else rules
    maker = StateMaker(bundle.model, config.training, config.seed, optimizer, mesh, rules, checkpoint.has("loss_scale"))
    state, best = restore(checkpoint, maker.abstract())
    return make_run(bundle, maker, state, best if step is None else None, Progress(**record["progress"]), None)
