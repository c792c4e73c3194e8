"""From a config to a trained model: the loop of steps, logging, validation and checkpoints."""

import contextlib
import dataclasses
import math
import signal
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from transformer_jax.checkpoints import run_folder
from transformer_jax.checkpoints.run_layout import MODEL, RECORD
from transformer_jax.checkpoints.shapes import count_weights
from transformer_jax.checkpoints.store import CheckpointWriter
from transformer_jax.config import ignored, resuming
from transformer_jax.config.loading import settings_of, validated
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import InputError
from transformer_jax.files import PathLike
from transformer_jax.model.transformer import Transformer
from transformer_jax.model.variants.decoder_only import LanguageModel
from transformer_jax.progress import log, progress_bar
from transformer_jax.runtime import hosts, memory, sharding
from transformer_jax.runtime.allocator import ask_for_huge_pages
from transformer_jax.runtime.compiling import no_cache_across_gpu_processes
from transformer_jax.runtime.devices import peak_flops
from transformer_jax.runtime.mesh import auto_mesh, make_mesh, no_context_mesh
from transformer_jax.runtime.precision import with_fields, without_float16
from transformer_jax.runtime.profiling import profiler
from transformer_jax.tasks.teacher import Teacher
from transformer_jax.training.compiled_step import batch_signature
from transformer_jax.training.flops import matmul_flops, transformer_flops
from transformer_jax.training.loader import LoadedBatch, can_split
from transformer_jax.training.loss import (
    has_tokens,
    micro_batch_shape,
    num_micro_batches,
    segments_of,
)
from transformer_jax.training.metrics import Callback, Meter, MetricsFiles, MetricsLogger
from transformer_jax.training.micro_batch_size import compile_to_fit
from transformer_jax.training.run import Run, make_run, read_run
from transformer_jax.training.save_timer import SaveTimer
from transformer_jax.training.setup import Inputs, RunSetup, is_finished, prepare_run
from transformer_jax.training.state import checkpoint_parts, model_variables, read_state
from transformer_jax.training.step_factory import StepFactory
from transformer_jax.training.validation import Report, Validator, format_metrics

_MAX_SKIPS_IN_A_ROW = 10
_MODEL_IS_BEHIND = "model_is_behind"  # Marks a checkpoint for which `model/` could not be updated.


@no_context_mesh()
def train(
    config: Mapping[str, Any] | PathLike,
    *,
    overrides: Mapping[str, Any] | None = None,
    callbacks: Sequence[Callback] = (),
    batches: Iterable | None = None,
    valid_batches: Iterable | None = None,
    tokenizer: Tokenizer | None = None,
    mesh: Mesh | None = None,
    rules: sharding.Rules | None = None,
) -> Run:
    """Does what the `train` command does, and returns the `Run`. Call it again to resume.

    On the main thread, Ctrl-C and SIGTERM save the run, and then raise `KeyboardInterrupt` and `SystemExit`.

    Args:
        config: A dict of config keys; or a YAML file, a run or its checkpoints.
        overrides: Values for dotted keys, such as `{"training.max_steps": 100}`.
        callbacks: Each gets every line of `metrics.jsonl` as a dict, on the first host. If one returns `True`, the run
            ends at that step. If one raises, the run is saved and the exception is re-raised.
        batches: Batches to train on in place of the task's; see `Task.batches`. The run ends when they run out.
        valid_batches: Batches to validate on, as `Task.valid_batches` describes them.
        tokenizer: A tokenizer to use and to save, in place of learning one.
        mesh: The devices to train on, with any axis names, in place of the config's `mesh` section.
        rules: How to shard the weights and the optimizer state, as in `shardings`.
    """
    if not isinstance(callbacks, Iterable) or not all(map(callable, callbacks := list(callbacks))):
        raise InputError("callbacks must be a list of functions, such as [print]")
    user, inputs = validated(settings_of(config, overrides)), Inputs(batches, valid_batches, tokenizer)
    if mesh is not None:
        ignored.refuse_keys(user, ["mesh"], "train was given a mesh")
    mesh = make_mesh(**user.mesh.model_dump()) if mesh is None else auto_mesh(mesh)
    rules = sharding.SHARDING_RULES if rules is None else rules
    sharding.check_rules(rules, mesh)

    def prepare(step: int | None) -> Trainer | Run:
        setup, weights = prepare_run(user, inputs, step)
        if is_finished(setup.config, setup.progress):
            return _finished_run(setup, mesh, rules)
        run_folder.refuse_taken_step_numbers(user.checkpoint_dir, setup.progress.step, setup.config.training.max_steps)
        return Trainer(setup, weights, mesh, rules)

    with no_cache_across_gpu_processes(), hosts.StopRequests(mesh) as stop:
        if jax.process_count() > 1:
            stop.listen()  # A process that is killed during startup would leave the others waiting.
        with run_folder.lock_run(user.folder, user.checkpoint_dir), memory.explain_runtime_errors():
            # A corrupt checkpoint shows only when its arrays are read, after compiling. Then retry from an earlier one.
            prepared, damaged = run_folder.from_latest_intact_step(user.checkpoint_dir, prepare)
            run_folder.set_aside_steps(user.checkpoint_dir, damaged)
            return prepared if isinstance(prepared, Run) else prepared.run(callbacks, stop)


class Trainer:
    """The training loop. The constructor compiles the step and shards the state, and writes nothing. `run` trains.

    Attributes:
        best: The best weights so far.
        summary: A line about the model, and one about each batch shape.
    """

    def __init__(self, setup: RunSetup, weights: dict | None, mesh: Mesh, rules: sharding.Rules) -> None:
        self.setup, self.config, self.progress = setup, setup.config, dataclasses.replace(setup.progress)
        self.mesh, self.rules, task = mesh, rules, setup.task
        self.loader, validation_sets = setup.open_data(mesh)
        self.factory = self._make_factory()
        self.teacher, self._teacher_hash = self.factory.place_teacher(task, setup.stored)
        if rules is not sharding.SHARDING_RULES:
            sharding.require_rules_match(rules, self.factory.state_maker.abstract(), self.teacher)
        self._compile(is_new=not setup.checkpoint)

        if setup.checkpoint:
            self.state, best = read_state(setup.checkpoint, self.step.like)
        else:
            self.state, best = self.factory.state_maker.initialize(self.step.like, weights), None
        self.best = None if self.progress.best_step is None else best
        task.check_model(setup.bundle.model, self.state.variables)
        self.validator = self._make_validator(validation_sets)

        self._saved_step = self._validated_step = self.progress.step
        self._skips_in_a_row, self._status, self._model_step = 0, "", -1
        self._report: Report | None = None
        self._data_failure: Exception | None = None

    # Compiling.

    def _make_factory(self) -> StepFactory:
        model, lengths = self.setup.bundle.model, self.loader.row_lengths
        return StepFactory(self.config, model, self.mesh, self.rules, lengths, self.progress.overflowed)

    def _compile(self, is_new: bool) -> None:
        """Makes the step, and compiles it for the batch shapes that are known ahead."""
        axes = ", ".join(f"{axis} {size}" for axis, size in self.mesh.shape.items())
        devices = f"{self.mesh.size} x {jax.devices()[0].device_kind} ({axes})"
        parameters = count_weights(self.factory.model)
        self.summary = {"Model": f"{parameters:,} parameters on {devices}; {self.factory.description}"}
        if isinstance(self.teacher, Teacher):
            self.summary["Model"] += f"; a teacher of {count_weights(self.teacher.model):,} parameters"
        log.info("Model: %s", self.summary["Model"])

        self.step = self.factory.compiled_step(self.setup.task, self.teacher)
        if self.config.training.scan_layers:  # The state and the best weights are unstacked into copies to be saved.
            needed = 2 * memory.bytes_per_device((self.step.like, self.step.like.params))
            memory.check_memory(needed, "saving scanned layers", "set training.scan_layers=false, or raise mesh.fsdp")
        # A new run leaves room for the best weights, validation and saving; on a CPU, also for the data and the system.
        # A resumed run keeps its micro-batches if they fit at all, because its dropout masks depend on them.
        self._memory_fraction = 1.0 if not is_new else 0.5 if jax.default_backend() == "cpu" else 0.75
        self._traced_flops: dict[tuple, float] = {}
        if self.loader.example_batches:
            self._compile_for(self.loader.example_batches)

    def _compile_for(self, sources: Sequence[Any]) -> None:
        """Compiles the step for these batches, with smaller micro-batches until all fit in memory."""
        is_first, is_given = len(self.summary) == 1, bool(self.setup.user.training.micro_batch_tokens)
        if is_given and not self.setup.stored and not all(map(can_split, sources)):
            raise InputError(
                "training.micro_batch_tokens needs batches in which every array is a scalar or has the rows on its "
                "first axis"
            )
        log.info("Compiling the step")
        with progress_bar("Compiling", None):
            compiled = compile_to_fit(self.step, self.loader, sources, self._memory_fraction, may_shrink=not is_given)
        for batch, program in reversed(compiled):
            self.step.add(batch, program)
            name = "Batches" if is_first and len(sources) == 1 else f"Batches {len(self.summary)}"
            self.summary[name] = _describe_batch(batch)
            log.info("%s: %s", name, self.summary[name])
            if not (has_tokens(batch) and isinstance(self.factory.model, Transformer | LanguageModel)):
                self._traced_flops[batch_signature(batch)] = self._trace_flops(batch)
        if is_first and jax.default_backend() == "cpu":
            # The heap fragments between steps, so it needs several times one step's memory.
            ask_for_huge_pages(3 * self.step.bytes_needed)
        if is_first and not self.factory.schedule.is_used:
            log.warning(
                "the optimizer %s does not use the run's schedule, so training.learning_rate, training.warmup_steps "
                "and training.schedule have no effect, and no learning rate is logged",
                self.config.training.optimizer,
            )

    def _trace_flops(self, batch: Any) -> float:
        """The matmul FLOPs of the forward and backward pass, excluding rematerialization and the optimizer."""
        model = with_fields(without_float16(self.factory.model), remat=False, attention_backend="plain")
        optimizer, state = optax.identity(), self.step.like.replace(opt_state=optax.EmptyState(), loss_scale=None)
        step = self.factory.make_step(self.setup.task, model, optimizer)
        return matmul_flops(jax.make_jaxpr(step)(state, batch, self.teacher).jaxpr)

    def _make_validator(self, sets: dict[str, list]) -> Validator | None:
        task, bundle = self.setup.task, self.setup.bundle._replace(variables=self.state.variables)
        if not sets:
            if self.config.validation.patience:
                raise InputError("validation.patience needs data.valid or data.split.valid, or validation batches")
            if task.scores(bundle.model, bundle.variables, bundle.tokenizer):
                raise InputError(f"the task {self.config.task} has scores, which need valid_batches too")
            return None
        validator = Validator(task, bundle, sets, self.mesh, self.rules, self.teacher)
        end = "lowest" if validator.mode == "min" else "highest"
        log.info("The model will be the weights with the %s valid_%s", end, validator.metric)
        return validator

    # The loop.

    def run(self, callbacks: Sequence[Callback], stop: hosts.StopRequests) -> Run:
        config, setup, progress = self.config, self.setup, self.progress
        if setup.stored:
            _log_resuming(setup)
        if config.training.warmup_steps > config.training.max_steps:
            log.info("The run ends before its warm-up does, so the learning rate will not reach its peak")
        hosts.run_on_leader(lambda: run_folder.write_setup(config.folder, self._record["config"], setup.files()))
        saved_by = setup.stored and setup.stored["folder"]
        self._inherited_steps = run_folder.claim_checkpoints(config.folder, config.checkpoint_dir, saved_by or None)
        with contextlib.ExitStack() as stack:
            self._logger, self._has_callbacks = MetricsLogger(callbacks), hosts.broadcast_flag(bool(callbacks))

            def open_files() -> None:
                self._logger.files = stack.enter_context(MetricsFiles(config.folder, progress.step))

            hosts.run_on_leader(open_files)
            # It closes before the metrics files, whose failure must not hide a failure of the last checkpoint.
            self._writer = stack.enter_context(CheckpointWriter(config.checkpoint_dir, config.checkpoint.keep))
            peak = peak_flops(jax.local_devices()[0], config.training.peak_tflops)
            self._meter = Meter(peak and peak * self.mesh.size)
            self._save_timer = SaveTimer(config.checkpoint, self.mesh)
            stop.listen()
            received_signal = self._loop(stop)
        if received_signal:
            log.info("Saved step %d. The same command resumes from there.", progress.step)
            raise KeyboardInterrupt if received_signal == signal.SIGINT else SystemExit(128 + received_signal)
        if failure := self._data_failure or self._logger.failure:
            raise failure
        log.info("The model is in %s", config.folder / MODEL)
        setup.task.config = self.factory.config = validated(self._record["config"])
        return make_run(
            self.factory, self._record, setup.bundle, self.state, self.best, progress, setup.task, self._report
        )

    def compiled_for(self, loaded: LoadedBatch) -> LoadedBatch:
        """Compiles the step if the batch has a new shape. The result may be split into smaller micro-batches."""
        if not self.step.has_program_for(loaded.batch):
            self._compile_for([loaded.source])
        return self.loader.refresh(loaded)

    def _loop(self, stop: hosts.StopRequests) -> int | None:
        """Trains until the run ends or a signal comes, and returns the signal."""
        config, progress, pending = self.config, self.progress, None
        # Without async dispatch, read a step's metrics at once, or its time would be counted with the next step's.
        is_synchronous = jax.default_backend() == "cpu" and not jax.config.values["jax_cpu_enable_async_dispatch"]
        with (
            progress_bar("Training", config.training.max_steps, progress.step) as show,
            contextlib.closing(self.loader.stream(config.training.max_steps - progress.step)) as stream,
            profiler(config.folder / "profile", config.training.profile_step) as before_step,
        ):
            for loaded in self._defer_data_errors(stream):
                before_step(progress.step + 1, self.state)
                with self._meter.paused():
                    self._latest = loaded = self.compiled_for(loaded)
                self.state, metrics = self.step(self.state, loaded.batch)
                progress.step += 1
                # The previous step's metrics are read only now, so that the devices always have work queued.
                if pending:
                    self._read_metrics(*pending)
                pending = (progress.step, metrics, loaded)
                show(progress.step, self._status)

                received_signal = stop.signal()
                calls_back = self._has_callbacks and progress.step % config.training.log_every == 0
                validates = self.validator and progress.step % config.validation.every_steps == 0
                saves = self._save_timer.is_due(progress.step)
                pauses = received_signal or calls_back or validates or saves or self._needs_float32
                if not (is_synchronous or pauses or is_finished(config, progress)):
                    continue
                self._read_metrics(*pending)
                pending = None
                with self._meter.paused():
                    if validates:
                        self._validate_on_schedule()
                        saves |= any(step == progress.step for step, _ in progress.ranking)
                    if is_finished(config, progress) or self._is_asked_to_stop():
                        self._finish()
                        return None
                    if saves or received_signal or self._needs_float32:
                        self._save()
                    if received_signal:
                        return received_signal
                    if self._needs_float32:
                        self._switch_to_float32()

        if progress.step == self.setup.progress.step:
            raise InputError(f"there is no batch for step {progress.step + 1}: the iterator is empty or exhausted")
        if pending:
            self._read_metrics(*pending)
        if self._meter.has_steps:
            self._log_training(progress.step, self._latest)
        if not self._data_failure:
            log.warning("the batches have ended at step %d, before training.max_steps", progress.step)
        self._finish()
        return None

    def _defer_data_errors(self, stream: Iterator[LoadedBatch]) -> Iterator[LoadedBatch]:
        """Defers a data error until the run is saved. With several hosts it raises at once: saving needs them all."""
        try:
            yield from stream
        except Exception as error:
            if jax.process_count() > 1 or self.progress.step == self.setup.progress.step:
                raise
            self._data_failure = error

    def _is_asked_to_stop(self) -> bool:
        return self._has_callbacks and hosts.broadcast_flag(self._logger.asked_to_stop)

    @property
    def _needs_float32(self) -> bool:
        return self.progress.overflowed and self.factory.state_maker.loss_scale

    def _switch_to_float32(self) -> None:
        log.warning("no loss scale makes that step finite in float16, so the run continues in float32")
        self.state, self.factory = self.state.replace(loss_scale=None), self._make_factory()
        self.teacher, _ = self.factory.place_teacher(self.setup.task, self._record)
        self._compile(is_new=True)

    # Logging.

    def _read_metrics(self, step: int, metrics: dict, loaded: LoadedBatch) -> None:
        """Waits for that step."""
        training, metrics = self.config.training, jax.device_get(metrics)
        skipped, tokens = bool(metrics["skipped"]), int(metrics["tokens"])
        flops = self._traced_flops.get(batch_signature(loaded.batch)) if self._traced_flops else None
        if flops is None:
            flops = transformer_flops(self.factory.model.config, loaded.source_ratio * tokens, tokens)
            if isinstance(self.teacher, Teacher):  # A forward pass is a third of a training step.
                flops += transformer_flops(self.teacher.model.config, loaded.source_ratio * tokens, tokens) / 3
        self._meter.add(metrics, flops)
        self.progress.skipped += skipped
        self.progress.overflowed |= skipped and self.factory.state_maker.loss_scale
        self._skips_in_a_row = self._skips_in_a_row + 1 if skipped else 0
        if self._skips_in_a_row >= _MAX_SKIPS_IN_A_ROW or (step == training.max_steps and self._skips_in_a_row > 1):
            raise InputError(
                f"the loss or the update was NaN or infinite in {self._skips_in_a_row} steps in a row, up to step "
                f"{step}, and those were skipped; lower training.learning_rate, raise training.warmup_steps, set "
                "training.clip_norm, or try training.precision=float32. If you made the batches, check that "
                "no id is past the vocabulary"
            )
        if skipped:
            log.warning("step %d: the loss or the update is not finite, so it is skipped", step)
        if step % training.log_every == 0 or step == training.max_steps:
            self._log_training(step, loaded)

    def _log_training(self, step: int, loaded: LoadedBatch) -> None:
        max_steps, unit = self.config.training.max_steps, "tokens" if has_tokens(loaded.batch) else "rows"
        metrics, seconds_per_step = self._meter.take_means(unit)
        if self.factory.schedule.is_used:
            metrics["learning_rate"] = self.factory.schedule.rate_after(max(0, step - 1 - self.progress.skipped))
        if loaded.epoch is not None:
            metrics["epoch"] = loaded.epoch
        self._status = f"loss {metrics['loss']:.3f}, {metrics[f'{unit}_per_second']:,.0f} {unit}/s"
        minutes = (max_steps - step) * seconds_per_step / 60
        log.info("step %d of %d: %s, about %.0f min left", step, max_steps, self._status, minutes)
        self._logger(step, metrics)

    # Validation.

    def _validate(self, *, is_last: bool) -> tuple[Report, float, bool]:
        """The latest weights' report and score, and whether they beat the best."""
        assert self.validator
        progress = self.progress
        report = self.validator(self.state.variables, progress.step, self.loader.micro_batch_size, is_last=is_last)
        self._logger(progress.step, report.metrics)
        self._validated_step = progress.step
        log.info("step %d: validation %s", progress.step, format_metrics(report.metrics))
        score = self.validator.score(report)
        return report, score, math.isfinite(score) and (progress.best_score is None or score > progress.best_score)

    def _validate_on_schedule(self) -> None:
        progress = self.progress
        report, score, improved = self._validate(is_last=progress.step == self.config.training.max_steps)
        progress.stale = 0 if improved else progress.stale + 1
        if math.isfinite(score):
            ranking = sorted([*progress.ranking, [progress.step, score]], key=lambda entry: -entry[1])
            progress.ranking = ranking[: self.config.checkpoint.keep_best]
        if improved:
            progress.best_score, progress.best_step, self._report = score, progress.step, report
            self.best = jax.tree.map(jax.numpy.copy, self.state.average or self.state.params)

    def _finish(self) -> None:
        progress, latest_wins = self.progress, False
        if progress.stale >= (self.config.validation.patience or math.inf):
            log.info("Stopping early: the best of the validations is still that of step %s", progress.best_step)
        if self.validator and self._validated_step != progress.step:
            # This extra validation updates neither the best weights nor the patience, so that resuming stays exact.
            report, _, latest_wins = self._validate(is_last=True)
            self._report = report if latest_wins else self._report
        if latest_wins or self._saved_step != progress.step:  # The batches may end just after a save.
            self._save(latest_wins)
        if self.validator and not (self._report and self._report.has_scores):
            variables, step = model_variables(self.state, self.best, progress), self._step_of_model
            self._report = self.validator(variables, step, self.loader.micro_batch_size, is_last=True)

    # Saving.

    @property
    def _record(self) -> dict:
        """The checkpoint metadata, with the teacher's hash, and the micro-batch size and row lengths as compiled."""
        settings = self.setup.record["config"]
        training = settings["training"] | {"micro_batch_tokens": self.loader.micro_batch_size}
        record = {"config": settings | {"training": training}, "row_lengths": self.loader.row_lengths}
        return self.setup.record | record | {"teacher": self._teacher_hash}

    @property
    def _step_of_model(self) -> int:
        return (self.progress.best_is_model and self.progress.best_step) or self.progress.step

    def _save(self, latest_wins: bool = False) -> None:
        progress, has_checkpoint = self.progress, self._saved_step > 0
        progress.best_is_model = self.best is not None and not latest_wins
        progress.position = self.loader.position_after(self._latest)
        record = self._record | {"progress": dataclasses.asdict(progress)}
        parts = checkpoint_parts(self.state, self.best)
        also_keep = [*self._inherited_steps, *(step for step, _ in progress.ranking)]
        # Write `model/` before each checkpoint but the first. If that fails, the checkpoint marks `model/` as stale.
        try:
            if has_checkpoint:
                self._save_model()
        except OSError:
            self._writer.save(progress.step, parts | {RECORD: record | {_MODEL_IS_BEHIND: True}}, also_keep)
            self._writer.wait()
            raise
        self._writer.save(progress.step, parts | {RECORD: record}, also_keep)
        if not has_checkpoint:
            self._writer.wait()
            self._save_model()
        self._saved_step = progress.step
        self._save_timer.restart()

    def _save_model(self) -> None:
        if self._step_of_model != self._model_step or not run_folder.has_model_files(self.config.folder):
            variables = model_variables(self.state, self.best, self.progress)
            run_folder.save_model(self.config.folder, self.setup.bundle._replace(variables=variables))
            self._model_step = self._step_of_model


def _describe_batch(batch: Any) -> str:
    parts, (rows, length) = num_micro_batches(batch), micro_batch_shape(batch)
    source = "" if segments_of(batch, "src") is None else f"{segments_of(batch, 'src').shape[-1]} source and "
    positions = f" of {source}{length} target positions" if has_tokens(batch) else ""
    return f"{parts * rows} rows{positions}, in {parts} micro-batch(es)"


def _log_resuming(setup: RunSetup) -> None:
    assert setup.stored
    log.info("Resuming from step %d", setup.progress.step)
    if "notice" in setup.stored:
        log.warning("%s", setup.stored["notice"])
    for key, (before, now) in resuming.changed_settings(setup.stored["config"], setup.record["config"]).items():
        changes_the_objective = key == "training.loss" or key.startswith("extra.")
        (log.warning if changes_the_objective else log.info)("%s was %s, and is %s from now on", key, before, now)


def _finished_run(setup: RunSetup, mesh: Mesh, rules: sharding.Rules) -> Run:
    """The run as it is stored. Any of its files that are missing or damaged are written again."""
    assert setup.checkpoint and setup.stored
    config, stored, folder = setup.config, setup.stored, setup.config.folder
    changed = resuming.changed_settings(stored["config"], setup.record["config"]).keys() - {
        "training.micro_batch_tokens"
    }
    ignored.warn_of_no_effect(sorted(changed), "the run is finished")
    run = read_run(setup.checkpoint, stored, config, setup.bundle, mesh, rules, task=setup.task)
    key = "training.max_steps" if run.step >= config.training.max_steps else "validation.patience"
    log.info("%s is already finished, at step %d; raise %s to continue", config.output_dir, run.step, key)
    if not hosts.run_on_leader(lambda: run_folder.has_intact_setup(folder, setup.tokenizer_files)):
        hosts.run_on_leader(lambda: run_folder.write_setup(folder, setup.record["config"], setup.files()))
    run_folder.claim_checkpoints(folder, config.checkpoint_dir, stored["folder"])
    run_folder.set_aside_a_damaged_model(folder)
    if not run_folder.has_model_files(folder) or stored.get(_MODEL_IS_BEHIND):
        run_folder.save_model(folder, setup.bundle._replace(variables=run.variables))
    return run
