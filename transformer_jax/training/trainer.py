"""From a config to a trained model: steps, and at their intervals records, validations and checkpoints."""

import contextlib
import dataclasses
import hashlib
import json
import math
import signal
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from transformer_jax import registry
from transformer_jax.checkpoints import ownership, run_folder
from transformer_jax.checkpoints.run_checkpoints import from_newest_sound, read_record
from transformer_jax.checkpoints.run_layout import MODEL, RECORD
from transformer_jax.checkpoints.shapes import count_weights
from transformer_jax.checkpoints.store import CheckpointWriter
from transformer_jax.config.loading import settings_of, validated
from transformer_jax.config.schema import RunConfig
from transformer_jax.errors import InputError
from transformer_jax.files import PathLike
from transformer_jax.progress import log, progress_bar
from transformer_jax.runtime import hosts, memory
from transformer_jax.runtime.axis_types import no_context_mesh
from transformer_jax.runtime.compiling import CompiledStep, no_cache_across_gpu_processes
from transformer_jax.runtime.devices import peak_flops
from transformer_jax.runtime.mesh import make_mesh
from transformer_jax.runtime.precision import is_float16
from transformer_jax.runtime.profiling import profiler
from transformer_jax.tasks.feed import Feed, IteratorFeed, Loaded
from transformer_jax.tasks.loss import has_tokens
from transformer_jax.tasks.task import Report, Task
from transformer_jax.training.callbacks import Callback, Callbacks, Meter, RecordFiles
from transformer_jax.training.idle_keys import warn_of_idle_keys
from transformer_jax.training.optimizer import learning_rate, make_optimizer
from transformer_jax.training.save_schedule import SaveSchedule
from transformer_jax.training.start import Given, Start, find_start, fit_to_device, is_finished
from transformer_jax.training.state import Run, StateMaker, checkpoint_parts, make_run, model_variables, restore
from transformer_jax.training.step import make_train_step
from transformer_jax.training.validation import Validator

_MOST_SKIPS_IN_A_ROW = 10
_MODEL_IS_BEHIND = "model_is_behind"  # In the record of a step whose model could not be written.


@no_context_mesh()
def train(
    config: Mapping[str, Any] | PathLike,
    *,
    overrides: Mapping[str, Any] | None = None,
    callbacks: Sequence[Callback] = (),
    batches: Iterable | None = None,
    valid_batches: Iterable | None = None,
    tokenizer: Any = None,
) -> Run:
    """Does what the `train` command does, and returns the `Run`. Call it again to resume.

    On the main thread, Ctrl-C and SIGTERM save the run, and then raise `KeyboardInterrupt` and `SystemExit`.

    Args:
        config: A dict of config keys; or a YAML file, a run or its checkpoints.
        overrides: Values for dotted keys, such as `{"training.max_steps": 100}`.
        callbacks: Each gets every record of `metrics.jsonl` as a dict, on the first host. One that returns `True`
            ends the run at that step; one that raises does so too, and its exception follows the last save.
        batches: Trees of arrays to train on, in place of the task's. The run ends if they do. An iterator's
            position is saved if it has `get_state` and `set_state`.
        valid_batches: The same to validate on, once through.
        tokenizer: One to use and to save, in place of learning one.
    """
    own = list(callbacks) if isinstance(callbacks, Iterable) else None
    if own is None or not all(map(callable, own)):
        raise InputError("callbacks must be a list of functions, such as [print]")
    asked, given = validated(settings_of(config, overrides)), Given(batches, valid_batches, tokenizer)
    mesh = make_mesh(**asked.mesh.model_dump())
    with no_cache_across_gpu_processes(), hosts.StopRequests(mesh) as stop:
        if jax.process_count() > 1:
            stop.listen()  # One process that died while they start would leave the others waiting.
        with run_folder.claimed(asked.folder, asked.checkpoint_dir), memory.explained_failures():
            # Arrays are read only once, after compiling, so damage in them means preparing again.
            prepared, faults = from_newest_sound(asked.checkpoint_dir, lambda step: _prepare(asked, given, mesh, step))
            run_folder.set_aside_steps(asked.checkpoint_dir, faults)
            return prepared if isinstance(prepared, Run) else prepared.run(own, stop)


def _prepare(asked: RunConfig, given: Given, mesh: Mesh, step: int | None) -> "Trainer | Run":
    """A trainer that goes on from `step`; or the run, if it is finished there."""
    start, weights = find_start(asked, given, step)
    warn_of_idle_keys(asked, start, given)
    if start.is_finished:
        return _finished_run(start, mesh)
    run_folder.refuse_taken_step_numbers(asked.checkpoint_dir, start.progress.step, start.config.training.max_steps)
    return Trainer(start, weights, open_feed(start, given, mesh, asked.folder / "cache"), given, mesh)


def open_feed(start: Start, given: Given, mesh: Mesh, cache_dir: Path) -> Feed:
    """`cache_dir` serves if the config names none."""
    record = start.record()
    shared = [record["description"], record["corpora"], *(record["config"][name] for name in ("seed", "training"))]
    hosts.require_agreement(hashlib.sha256(json.dumps(shared).encode()).hexdigest(), "config, text or tokenizer")
    if given.batches is not None:
        return IteratorFeed(given.batches, mesh)
    named = start.config.data.cache_dir
    return start.task.open_feed(
        start.bundle, mesh, start.progress.step, Path(named).expanduser() if named else cache_dir
    )


class Trainer:
    """Making one compiles the step and puts the state on the devices, and writes nothing. `run` trains.

    Attributes:
        best: The best weights so far.
        summary: A line for the model, and one for each shape of the batches.
    """

    def __init__(self, start: Start, weights: dict | None, feed: Feed, given: Given, mesh: Mesh) -> None:
        self.start, self.config, self.progress = start, start.config, dataclasses.replace(start.progress)
        self.mesh, self.feed, checkpoint = mesh, feed, start.checkpoint
        self._record = start.record()
        self._compile(_share_of_memory(start, is_new=not checkpoint))
        like = self.step.like
        self.state, self.best = restore(checkpoint, like) if checkpoint else (self.maker.fresh(like, weights), None)
        if self.progress.best_step is None:
            self.best = None

        start.task.require_usable(start.bundle._replace(variables=self.state.variables))
        self.validator = self._validator(given)
        self._skips_in_a_row, self._note, self._model_step = 0, "", -1
        self._saved_step, self._validated_step = self.progress.step, self.progress.step
        self._report: Report | None = None
        self._feed_failure: Exception | None = None

    def _compile(self, share_of_memory: float | None) -> None:
        """Chooses how the model runs, compiles its step, and sizes the micro-batches."""
        start, mesh, training = self.start, self.mesh, self.config.training
        model, how = fit_to_device(start.bundle.model, training, mesh, self.feed.lengths, self.progress.overflowed)
        self.maker = _state_maker(start, mesh, loss_scale=is_float16(model))
        axes = ", ".join(f"{axis} {size}" for axis, size in mesh.shape.items())
        devices = f"{mesh.size} x {jax.devices()[0].device_kind} ({axes})"
        self.summary = {"Model": f"{count_weights(model):,} parameters on {devices}; {how}"}
        log.info("Model: %s", self.summary["Model"])

        like = self.maker.abstract()
        if training.scan_layers:  # The state and the best weights are copied into the other form to be saved.
            needed = 2 * memory.bytes_on_a_device((like, like.params))
            memory.check_memory(needed, "saving scanned layers", "set training.scan_layers=false, or raise mesh.fsdp")
        step = make_train_step(
            model,
            self.maker.optimizer,
            label_smoothing=training.label_smoothing,
            seed=start.config.seed,
            average_decay=training.average_decay or 0.0,
            balance_weight=training.balance_weight,
            mesh=mesh,
            loss=registry.look_up("loss", training.loss) if training.loss else start.task.loss,
        )
        log.info("Compiling the step")
        with progress_bar("Compiling", None):
            self.step = CompiledStep(step, model, like)
            self.feed = self.feed.compiled_for(self.step, share_of_memory)
        self._record["config"]["training"]["micro_batch_tokens"] = self.feed.micro_batch_tokens
        for name, text in self.feed.summary().items():
            self.summary[name] = text
            log.info("%s: %s", name, text)

    def _validator(self, given: Given) -> Validator | None:
        start, batches = self.start, given.valid_batches
        if batches is None:
            batches = start.task.validation_set(start.bundle, self.mesh, self.feed.slots_in_a_micro_batch)
        if batches is None:
            if self.config.validation.patience:
                raise InputError("validation.patience needs data.valid or data.split.valid, or validation batches")
            if type(start.task).scores is not Task.scores:
                raise InputError(f"the task {self.config.task} has scores, which need valid_batches too")
            return None
        validator = Validator(start.task, start.bundle, batches, self.mesh, self.config.validation)
        validator.require_the_metric(self.state.variables)
        end = "lowest" if validator.mode == "min" else "highest"
        log.info("The model will be the weights with the %s valid_%s", end, validator.metric)
        return validator

    def run(self, callbacks: Sequence[Callback], stop: hosts.StopRequests) -> Run:
        config, progress = self.config, self.progress
        if self.start.checkpoint:
            log.info("Resuming from step %d", progress.step)
        if config.training.warmup_steps > config.training.max_steps:
            log.info("The run ends before its warm-up does, so the learning rate will not reach its peak")
        hosts.on_the_leader(lambda: run_folder.write_setup(config.folder, self._record["config"], self.start.files()))
        self._inherited = ownership.claim(config.folder, config.checkpoint_dir, self.start.saved_by)
        with contextlib.ExitStack() as stack:
            self._callbacks, self._has_callbacks = Callbacks(None, callbacks), hosts.leader_says(bool(callbacks))

            def open_files() -> None:
                self._callbacks.files = RecordFiles(config.folder, progress.step)
                stack.enter_context(self._callbacks.files)

            hosts.on_the_leader(open_files)
            # It closes before the records, whose failure must not hide that of the last checkpoint.
            self._writer = stack.enter_context(CheckpointWriter(config.checkpoint_dir, config.checkpoint.keep))
            peak = peak_flops(jax.local_devices()[0], config.training.peak_tflops)
            self._meter = Meter(peak and peak * self.mesh.size)
            self._schedule = SaveSchedule(config.checkpoint, self.mesh)
            stop.listen()
            received = self._take_steps(stop)
        if received:
            log.info("Saved step %d. The same command resumes from there.", progress.step)
            raise KeyboardInterrupt if received == signal.SIGINT else SystemExit(128 + received)
        if failure := self._feed_failure or self._callbacks.failure:
            raise failure
        log.info("The model is in %s", config.folder / MODEL)
        return make_run(self.start.bundle, self.maker, self.state, self.best, progress, self._report)

    def _take_steps(self, stop: hosts.StopRequests) -> int | None:
        """Until the run ends or a signal comes, which it returns."""
        config, progress, unread = self.config, self.progress, None
        # Such a step is done when it returns. Read later, it would be timed with the next.
        is_synchronous = jax.default_backend() == "cpu" and not jax.config.values["jax_cpu_enable_async_dispatch"]
        with (
            progress_bar("Training", config.training.max_steps, progress.step) as show,
            contextlib.closing(self._batches()) as stream,
            profiler(config.folder / "profile", config.training.profile_step) as before_update,
        ):
            for loaded in self._until_a_failure(stream):
                self._loaded: Loaded = loaded
                before_update(progress.step + 1, self.state)
                with self._meter.paused():
                    self.step.program_for(loaded.batch)
                self.state, metrics = self.step(self.state, loaded.batch)
                progress.step += 1
                # The last step's metrics are read only now, so the devices always have work queued.
                if unread:
                    self._read(*unread)
                unread = (progress.step, metrics, loaded)
                show(progress.step, self._note)

                received = stop.signal()
                calls_back = self._has_callbacks and progress.step % config.training.log_every == 0
                validates = self.validator and progress.step % config.validation.every_steps == 0
                saves = self._schedule.is_due(progress.step)
                pauses = received or calls_back or validates or saves or self._needs_float32
                if is_synchronous or pauses or is_finished(config, progress):
                    self._read(*unread)
                    unread = None
                    with self._meter.paused():
                        if validates:
                            self._validate_on_schedule()
                            saves |= any(step == progress.step for step, _ in progress.ranking)
                        if is_finished(config, progress) or self._is_asked_to_stop():
                            self._finish()
                            return None
                        if saves or received or self._needs_float32:
                            self._save()
                        if received:
                            return received
                        if self._needs_float32:
                            log.warning(
                                "no loss scale makes that step finite in float16, so the run continues in float32"
                            )
                            self.state = self.state.replace(loss_scale=None)
                            self._compile(_share_of_memory(self.start, is_new=True))
        if progress.step == self.start.progress.step:
            raise InputError(f"there is no batch for step {progress.step + 1}: the iterator is empty or used up")
        if unread:
            self._read(*unread)
        if self._meter.has_steps:
            self._log_training(progress.step, self._loaded)
        if not self._feed_failure:
            log.warning("the batches have ended at step %d, before training.max_steps", progress.step)
        self._finish()
        return None

    @property
    def _needs_float32(self) -> bool:
        return self.progress.overflowed and self.maker.loss_scale

    def _batches(self) -> Generator[Loaded, None, None]:
        """The feed's. If smaller micro-batches replace the feed, the new one goes on from the same position."""
        feed, position = None, self.progress.position
        while feed is not self.feed:
            feed = self.feed
            with contextlib.closing(feed.stream(position)) as stream:
                for loaded in stream:
                    yield loaded
                    if feed is not self.feed:
                        position = feed.to_save(loaded.position)
                        break

    def _until_a_failure(self, stream: Iterator[Loaded]) -> Iterator[Loaded]:
        """That is kept, to be raised once the steps before it are saved. One host of several cannot save alone."""
        try:
            yield from stream
        except Exception as error:
            if jax.process_count() > 1 or self.progress.step == self.start.progress.step:
                raise
            self._feed_failure = error

    def _is_asked_to_stop(self) -> bool:
        return self._has_callbacks and hosts.leader_says(self._callbacks.asked_to_stop)

    def _read(self, step: int, metrics: dict, loaded: Loaded) -> None:
        training = self.config.training
        skipped = self._meter.add(metrics, loaded.flops)
        self.progress.skipped += skipped
        self.progress.overflowed |= skipped and self.maker.loss_scale
        self._skips_in_a_row = self._skips_in_a_row + 1 if skipped else 0
        if self._skips_in_a_row >= _MOST_SKIPS_IN_A_ROW or (step == training.max_steps and self._skips_in_a_row > 1):
            ids = "check that no id in the batches is past the vocabulary, " * isinstance(self.feed, IteratorFeed)
            raise InputError(
                f"the loss or the update was NaN or infinite in {self._skips_in_a_row} steps in a row, "
                f"up to step {step}, and those were skipped; {ids}lower training.learning_rate, "
                "raise training.warmup_steps, set training.clip_norm, or try training.precision=float32"
            )
        if skipped:
            log.warning("step %d: the loss or the update is not finite, so it is skipped", step)
        if step % training.log_every == 0 or step == training.max_steps:
            self._log_training(step, loaded)

    def _log_training(self, step: int, loaded: Loaded) -> None:
        training, unit = self.config.training, "tokens" if has_tokens(loaded.batch) else "rows"
        record, seconds = self._meter.record(unit)
        rate = learning_rate(training, self.start.bundle.model.config.d_model, max(1, step - self.progress.skipped))
        record |= {"learning_rate": float(rate)} | ({} if loaded.epoch is None else {"epoch": loaded.epoch})
        self._note = f"loss {record['loss']:.3f}, {record[f'{unit}_per_second']:,.0f} {unit}/s"
        minutes = (training.max_steps - step) * seconds / 60
        log.info("step %d of %d: %s, about %.0f min left", step, training.max_steps, self._note, minutes)
        self._callbacks(step, record)

    def _validate(self, *, last: bool) -> tuple[Report, bool]:
        """The latest weights' report, and whether they beat the best."""
        assert self.validator
        progress, report = self.progress, self.validator(self.state.variables, slow=last)
        self._callbacks(progress.step, report.record)
        self._validated_step = progress.step
        log.info("step %d: validation %s", progress.step, report.describe())
        score = self.validator.score(report)
        return report, math.isfinite(score) and (progress.best_score is None or score > progress.best_score)

    def _validate_on_schedule(self) -> None:
        assert self.validator
        progress = self.progress
        report, improved = self._validate(last=progress.step == self.config.training.max_steps)
        progress.stale = 0 if improved else progress.stale + 1
        if math.isfinite(score := self.validator.score(report)):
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
            # This one leaves the best and the patience alone, so a run that goes on equals one that never stopped.
            report, latest_wins = self._validate(last=True)
            self._report = report if latest_wins else self._report
        if latest_wins or self._saved_step != progress.step:  # Batches may end just after a save.
            self._save(latest_wins)
        if self.validator and (self._report is None or self._report.lacks_slow_scores):
            self._report = self.validator(model_variables(self.state, self.best, progress), slow=True)

    def _save(self, latest_wins: bool = False) -> None:
        progress, has_checkpoint = self.progress, self._saved_step > 0
        progress.best_is_model = self.best is not None and not latest_wins
        progress.position = self.feed.to_save(self._loaded.position)
        record = self._record | {"progress": dataclasses.asdict(progress)}
        parts = checkpoint_parts(self.state, self.best)
        also_keep = [*self._inherited, *(step for step, _ in progress.ranking)]
        # The model folder never exists without a checkpoint, and is older than the latest only if that says so.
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
        self._schedule.restart()

    def _save_model(self) -> None:
        step = self.progress.best_step if self.progress.best_is_model else self.progress.step
        if step != self._model_step or not run_folder.has_model_files(self.config.folder):
            variables = model_variables(self.state, self.best, self.progress)
            run_folder.save_model(self.config.folder, self.start.bundle._replace(variables=variables))
            self._model_step = step or 0


def _state_maker(start: Start, mesh: Mesh, loss_scale: bool) -> StateMaker:
    config, model = start.config, start.bundle.model
    optimizer = make_optimizer(config.training, model.config.d_model)
    return StateMaker(model, config.training, config.seed, optimizer, mesh, loss_scale=loss_scale)


def _share_of_memory(start: Start, is_new: bool) -> float | None:
    """A size that is given stands. One that a run has trained with stands if it can, for dropout follows it."""
    if start.micro_batch_is_given:
        return None
    # A new run leaves room for the best weights, validation and saving; on a CPU, for the corpus and the system too.
    return 1.0 if not is_new else 0.5 if jax.default_backend() == "cpu" else 0.75


def _finished_run(start: Start, mesh: Mesh) -> Run:
    assert start.checkpoint
    config, step = start.config, start.progress.step
    maker = _state_maker(start, mesh, start.checkpoint.has("loss_scale"))
    key = "training.max_steps" if step >= config.training.max_steps else "validation.patience"
    run = make_run(start.bundle, maker, *restore(start.checkpoint, maker.abstract()), start.progress, None)
    log.info("%s is already finished, at step %d; raise %s to go on", config.output_dir, step, key)
    if not hosts.on_the_leader(lambda: run_folder.has_whole_setup(config.folder, start.tokenizer_files)):
        hosts.on_the_leader(lambda: run_folder.write_setup(config.folder, start.record()["config"], start.files()))
    ownership.claim(config.folder, config.checkpoint_dir, start.saved_by)
    run_folder.set_aside_a_damaged_model(config.folder)
    if not run_folder.has_model_files(config.folder) or read_record(start.checkpoint).get(_MODEL_IS_BEHIND):
        run_folder.save_model(config.folder, start.bundle._replace(variables=run.variables))
    return run
