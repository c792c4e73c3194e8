"""`Run`: a training run at one step, with all that a custom loop needs to continue it."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jax
import optax
from jax.sharding import Mesh

from transformer_jax.checkpoints import run_folder
from transformer_jax.checkpoints.description import Bundle
from transformer_jax.checkpoints.store import Checkpoint
from transformer_jax.config import resuming
from transformer_jax.config.loading import settings_of, stored_settings, validated
from transformer_jax.config.schema import RunConfig
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import InputError
from transformer_jax.files import PathLike
from transformer_jax.model.base import Model
from transformer_jax.ops.layer_stack import unstack_layers
from transformer_jax.progress import log
from transformer_jax.runtime import sharding
from transformer_jax.runtime.mesh import context_mesh, mesh_for_arrays, mesh_from_devices
from transformer_jax.tasks.task import Task
from transformer_jax.training.compiled_step import CompiledStep
from transformer_jax.training.loss import Metrics
from transformer_jax.training.setup import make_task, open_loader
from transformer_jax.training.state import Progress, TrainState, model_variables, read_state
from transformer_jax.training.step_factory import StepFactory
from transformer_jax.training.validation import Report


class _Continuation:
    """What `Run.train_step` and `Run.batches` need. The task is built lazily, so restoring needs no task or data."""

    def __init__(
        self, factory: StepFactory, record: dict, progress: Progress, task: Task | None, bundle: Bundle
    ) -> None:
        self.factory, self.record, self.progress, self._task = factory, record, progress, task
        self._pretrained = bundle._replace(variables={}) if factory.config.training.init_from else None
        training = factory.config.training
        has_ended = progress.step >= training.max_steps and not any(
            map(factory.schedule.rate_after, (progress.step, progress.step + 1))  # A cyclic one rises again.
        )

        def refuse_update(*_: Any, **__: Any) -> NoReturn:
            raise InputError(
                f"the run's {training.schedule} schedule has ended at a learning rate of 0, so its optimizer would "
                "change nothing; restore an earlier step, override training.max_steps, or make another optimizer"
            )

        self.optimizer = factory.optimizer._replace(update=refuse_update) if has_ended else factory.optimizer

    @functools.cached_property
    def task(self) -> Task:
        task = self._task or make_task(self.factory.config)
        task.pretrained = self._pretrained
        return task

    @functools.cached_property
    def step(self) -> CompiledStep:
        with jax.ensure_compile_time_eval():  # The first call may come from inside the user's `jit`.
            task, (teacher, _) = self.task, self.factory.place_teacher(self.task, self.record)
        return self.factory.compiled_step(task, teacher, self.optimizer)


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Run:
    """What `train` and `restore_run` return.

    Attributes:
        step: How many batches the run has trained on.
        config: Its complete config, whose keys are attributes, as in `config.training.max_steps`.
        model: The model with the run's dtype, attention back end and rematerialization.
        variables, tokenizer: As `load` gives them. The weights are the best by validation, or else the latest.
        state: The `TrainState` at `step`, on the devices. Its layers are scanned if the run's were.
        optimizer: The run's optimizer with its schedule. It refuses to update once the schedule has decayed to zero.
        scores: The validation metrics of `variables`. Empty for a restored or already finished run.
        samples: A few `(source, translation, reference)` texts from that validation.
    """

    step: int
    config: RunConfig
    model: Model
    variables: dict
    tokenizer: Any
    state: TrainState
    optimizer: optax.GradientTransformation
    scores: dict[str, Any]
    samples: Sequence[tuple[str, str, str]]
    _continuation: _Continuation

    def train_step(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        """Exactly the step that `train` would take: with the run's loss, teacher, seed, precision and weight EMA.

        Like a step of `make_train_step`, it donates the buffers of `state`, and it can be called under `jit`. It takes
        any batch, but the dropout masks are those of `train` only if `batches` has split it into micro-batches.
        """
        return self._continuation.step(state, batch)

    def batches(self, batches: Iterable | None = None) -> Iterator[Any]:
        """The batches that `train` would take next: prefetched, on the devices, and as `MicroBatches` if it split them.

        On a CPU it usually does. For a run that was trained on `batches`, pass them again. A text task may write its
        token cache.
        """
        run = self._continuation
        if batches is None:
            fingerprints = json.loads(json.dumps(run.task.fingerprints()))
            resuming.require_same_data(run.record["corpora"], fingerprints, self.config.output_dir)
        if "notice" in run.record:
            log.warning("%s", run.record["notice"])
        loader = open_loader(run.task, self.tokenizer, batches, run.progress, mesh_for_arrays(run.factory.mesh))

        def stream() -> Iterator[Any]:
            with contextlib.closing(loader.stream()) as loaded_batches:
                yield from (loaded.batch for loaded in loaded_batches)

        return stream()

    def __repr__(self) -> str:
        return f"Run(step={self.step}, model={type(self.model).__name__}, scores={self.scores})"


def make_run(
    factory: StepFactory,
    record: dict,
    bundle: Bundle,
    state: TrainState,
    best: dict | None,
    progress: Progress,
    task: Task | None,
    report: Report | None = None,
) -> Run:
    continuation = _Continuation(factory, record, progress, task, bundle)
    tokenizer: Tokenizer | None = bundle.tokenizer and bundle.tokenizer.replace(decoding=bundle.decoding)
    return Run(
        step=progress.step,
        config=factory.config,
        model=factory.model,
        # A copy, because the user's next step will donate the state's buffers.
        variables=unstack_layers(jax.tree.map(jax.numpy.copy, model_variables(state, best, progress))),
        tokenizer=tokenizer,
        state=state,
        optimizer=continuation.optimizer,
        scores=report.metrics if report else {},
        samples=report.samples if report else (),
        _continuation=continuation,
    )


def read_run(
    checkpoint: Checkpoint,
    record: dict,
    config: RunConfig,
    bundle: Bundle,
    mesh: Mesh,
    rules: sharding.Rules,
    *,
    task: Task | None = None,
    takes_best: bool = True,
) -> Run:
    progress, lengths = Progress(**record["progress"]), [tuple(pair) for pair in record["row_lengths"]]
    try:
        factory = StepFactory(config, bundle.model, mesh, rules, lengths, progress.overflowed)
    except InputError as error:  # A run that asked for a GPU's kernel must still open on a CPU.
        config = validated(
            settings_of(config.model_dump(), {"training.precision": "auto", "training.attention": "auto"})
        )
        factory = StepFactory(config, bundle.model, mesh, rules, lengths, progress.overflowed)
        log.warning("%s, so the restored model runs with %s", error, factory.description)
    state, best = read_state(checkpoint, factory.state_maker.abstract())
    return make_run(factory, record, bundle, state, best if takes_best else None, progress, task)


def restore_run(
    path: PathLike,
    *,
    step: int | None = None,
    mesh: Mesh | None = None,
    rules: sharding.Rules | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Run:
    """A run's whole state, to continue in a custom loop. It writes nothing.

    Args:
        path: A run, or its checkpoints.
        step: A checkpoint to take in place of the latest. `variables` are then that step's too.
        mesh: The devices to shard the state over, which may differ from those that the run trained on. If unset, the
            mesh of `jax.set_mesh`, or one device.
        rules: How to shard it, as in `shardings`.
        overrides: Values for those dotted keys that may change when a run resumes, such as `data.dir`.
    """
    if rules is not None and mesh is None:
        raise InputError("rules say how to shard the state over a mesh, so pass mesh too")
    checkpoint = Checkpoint(run_folder.checkpoint_dir_of(path), step)
    record = run_folder.read_record(checkpoint)
    settings = settings_of(stored_settings(os.fspath(path), record), overrides)
    config = validated(settings)
    if overrides:
        resuming.require_same_settings(record["config"], config.model_dump(mode="json", include=set(settings)))
    bundle = run_folder.bundle_of(record, str(checkpoint.path))
    bundle = bundle._replace(model=bundle.model.clone(config=config.architecture()), decoding=config.decoding_options)
    mesh = mesh or context_mesh() or mesh_from_devices(jax.local_devices()[:1])
    rules = sharding.SHARDING_RULES if rules is None else rules
    return read_run(checkpoint, record, config, bundle, mesh, rules, takes_best=step is None)
