"""The training loop: steps, and at their intervals records, validations and checkpoints."""

import contextlib
import dataclasses
import math
import time
from typing import Any

import jax

from transformer_jax.checkpoints import model_folder
from transformer_jax.checkpoints.run_checkpoints import RECORD
from transformer_jax.checkpoints.store import CheckpointWriter
from transformer_jax.config.schema import RunConfig
from transformer_jax.errors import InputError
from transformer_jax.model.variants.lora import combine
from transformer_jax.progress import log, progress_bar
from transformer_jax.runtime import hosts
from transformer_jax.runtime.profiling import profiler
from transformer_jax.tasks.feeds import Delivery
from transformer_jax.training.assembly import Assembly
from transformer_jax.training.callbacks import MetricsLog
from transformer_jax.training.meter import Meter
from transformer_jax.training.optimizer import learning_rate
from transformer_jax.training.run_folder import MODEL
from transformer_jax.training.start import Blueprint
from transformer_jax.training.state import Progress, checkpoint_parts
from transformer_jax.training.validation import Report, Validator

_MOST_SKIPS_IN_A_ROW = 10


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`report` is the validation of the run's model; `signal` is the one that interrupted the run."""

    step: int
    report: Report | None = None
    signal: int | None = None


def is_finished(config: RunConfig, progress: Progress) -> bool:
    return progress.step >= config.training.max_steps or progress.stale >= (config.validation.patience or math.inf)


class Loop:
    """`record` is the part of each checkpoint's record that never changes."""

    def __init__(
        self,
        blueprint: Blueprint,
        parts: Assembly,
        record: dict,
        validator: Validator | None,
        meter: Meter,
        metrics_log: MetricsLog | None,
        writer: CheckpointWriter,
    ) -> None:
        self.config, self.bundle, self.progress = blueprint.config, blueprint.bundle, blueprint.progress
        self.parts, self.record, self.validator = parts, record, validator
        self.meter, self.metrics_log, self.writer = meter, metrics_log, writer
        self._skips_in_a_row, self._note, self._model_step = 0, "", -1
        self._has_checkpoint = self.progress.step > 0
        self._report: Report | None = None

    def run(self, stop: hosts.StopRequests) -> Outcome:
        config, progress = self.config, self.progress
        unread = None
        stop.listen()
        with (
            progress_bar("Training", config.training.max_steps, progress.step) as show,
            contextlib.closing(self.parts.feed.stream(progress.position)) as deliveries,
            profiler(config.folder / "profile", config.training.profile_step) as before_update,
        ):
            while True:
                before_update(progress.step + 1, self.parts.state)
                delivery = next(deliveries)
                self.parts.state, metrics = self.parts.step(self.parts.state, delivery.batch)
                progress.step, progress.position = progress.step + 1, delivery.after
                # The last step's metrics are read only now, so the devices always have work queued.
                if unread:
                    self._read(*unread)
                unread = (progress.step, metrics, delivery)
                show(progress.step, self._note)

                signal = stop.signal()
                validates = self.validator and progress.step % config.validation.every_steps == 0
                saves = progress.step % config.checkpoint.every_steps == 0
                if signal or validates or saves or is_finished(config, progress):
                    self._read(*unread)
                    unread, paused = None, time.perf_counter()
                    if validates:
                        self._validate_on_schedule()
                    if is_finished(config, progress):
                        return self._finish()
                    if saves or signal:
                        self._save()
                    if signal:
                        return Outcome(progress.step, signal=signal)
                    self.meter.discount(time.perf_counter() - paused)

    def _read(self, step: int, metrics: dict, delivery: Delivery) -> None:
        training = self.config.training
        skipped = self.meter.add(metrics, delivery.source_tokens, delivery.target_tokens)
        self.progress.skipped += skipped
        self._skips_in_a_row = self._skips_in_a_row + 1 if skipped else 0
        if self._skips_in_a_row >= _MOST_SKIPS_IN_A_ROW or (step == training.max_steps and self._skips_in_a_row > 1):
            raise InputError(
                f"the loss or the update was NaN or infinite in {self._skips_in_a_row} steps in a row, "
                f"up to step {step}, and those were skipped; lower training.learning_rate, "
                "raise training.warmup_steps, set training.clip_norm, or try training.precision=float32"
            )
        if skipped:
            log.warning("step %d: the loss or the update is not finite, so it is skipped", step)
        if step % training.log_every == 0 or step == training.max_steps:
            rate = learning_rate(training, self.bundle.model.config.d_model, max(1, step - self.progress.skipped))
            record = self.meter.record() | {"learning_rate": float(rate), "epoch": delivery.after.epoch}
            self._note = f"loss {record['loss']:.3f}, {record['tokens_per_second']:,.0f} tokens/s"
            minutes = (training.max_steps - step) * delivery.target_tokens / record["tokens_per_second"] / 60
            log.info("step %d of %d: %s, about %.0f min left", step, training.max_steps, self._note, minutes)
            self._log(step, record)

    def _log(self, step: int, record: dict[str, Any]) -> None:
        if self.metrics_log:
            self.metrics_log.write({"step": step, "time": time.time(), **record})

    def _validate(self, *, last: bool) -> tuple[Report, bool]:
        """The latest weights' report, and whether they beat the best."""
        assert self.validator
        by_bleu, progress = self.config.validation.metric == "bleu", self.progress
        report = self.validator(self.parts.state.variables, translate=by_bleu or last)
        self._log(progress.step, report.record)
        bleu = f", BLEU {report.record['valid_bleu']:.2f}" if "valid_bleu" in report.record else ""
        log.info("step %d: validation loss %.3f%s", progress.step, report.record["valid_loss"], bleu)
        score = self._score(report)
        return report, math.isfinite(score) and (progress.best_score is None or score > progress.best_score)

    def _score(self, report: Report) -> float:
        return report.record["valid_bleu"] if self.config.validation.metric == "bleu" else -report.record["valid_loss"]

    def _validate_on_schedule(self) -> None:
        progress = self.progress
        report, improved = self._validate(last=progress.step == self.config.training.max_steps)
        progress.stale = 0 if improved else progress.stale + 1
        if improved:
            progress.best_score, progress.best_step, self._report = self._score(report), progress.step, report
            self.parts.best = jax.tree.map(jax.numpy.copy, self.parts.state.average or self.parts.state.params)

    def _finish(self) -> Outcome:
        progress, latest_wins = self.progress, False
        if progress.step < self.config.training.max_steps:
            log.info("Stopping early: the best of the validations is still that of step %s", progress.best_step)
        elif self.validator and progress.step % self.config.validation.every_steps:
            # This one leaves the best and the patience alone, so a run that goes on equals one that never stopped.
            report, latest_wins = self._validate(last=True)
            self._report = report if latest_wins else self._report
        self._save(latest_wins)
        if self.validator and not (self._report and self._report.samples):
            self._report = self.validator(self._model_variables(), translate=True)
        return Outcome(progress.step, self._report)

    def _model_variables(self) -> dict:
        if self.parts.best and self.progress.best_is_model:
            return {"params": combine(self.parts.best, self.parts.state.frozen)}
        return self.parts.state.variables

    def _save(self, latest_wins: bool = False) -> None:
        progress = self.progress
        progress.best_is_model = self.parts.best is not None and not latest_wins
        saved = dataclasses.asdict(progress) | {"position": list(progress.position)}
        parts = checkpoint_parts(self.parts.state, self.parts.best) | {RECORD: self.record | {"progress": saved}}
        # The model folder is never older than the latest checkpoint, and never exists without one.
        if self._has_checkpoint:
            self._save_model()
        self.writer.save(progress.step, parts)
        if not self._has_checkpoint:
            self.writer.wait()
            self._save_model()
        self._has_checkpoint = True

    def _save_model(self) -> None:
        step = self.progress.best_step if self.progress.best_is_model else self.progress.step
        if step != self._model_step:
            model_folder.save(self.config.folder / MODEL, *self.bundle._replace(variables=self._model_variables()))
            self._model_step = step or 0
