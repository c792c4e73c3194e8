"""The report of `check CONFIG`: what a run would train on, and how long it would take. It writes nothing there."""

import contextlib
import datetime
import itertools
import math
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from typing import NamedTuple

from transformer_jax.checkpoints import run_folder
from transformer_jax.config.schema import RunConfig
from transformer_jax.errors import InputError
from transformer_jax.findings import Finding
from transformer_jax.runtime.memory import bytes_available, explain_runtime_errors
from transformer_jax.runtime.mesh import make_mesh
from transformer_jax.runtime.sharding import SHARDING_RULES
from transformer_jax.training.loss import count, has_tokens
from transformer_jax.training.setup import is_finished, prepare_run
from transformer_jax.training.trainer import Trainer

_MIN_STEPS, _MAX_STEPS, _ENOUGH_SECONDS = 3, 50, 15
_VALIDATION_BATCHES = 2


class _Trial(NamedTuple):
    """A few real steps. `loss` is that of the last."""

    steps: int
    seconds_per_step: float
    tokens_per_step: float
    unit: str
    loss: float


def preflight(config: RunConfig) -> Iterator[Finding]:
    """Prepares the run as `train` would. What `train` would refuse is refused here too."""
    started, mesh = time.perf_counter(), make_mesh(**config.mesh.model_dump())
    run_folder.require_usable(config.folder)
    with tempfile.TemporaryDirectory() as cache, explain_runtime_errors():
        setup, weights = prepare_run(config, defaults={"data.cache_dir": cache})
        yield from itertools.starmap(Finding, setup.task.report(setup.bundle.tokenizer))
        trainer = Trainer(setup, weights, mesh, SHARDING_RULES)
        startup_seconds = time.perf_counter() - started
        trial = None if is_finished(trainer.config, trainer.progress) else _try_steps(trainer)
        yield from itertools.starmap(Finding, trainer.summary.items())
        if trial:
            yield from (_memory(trainer), *_schedule_and_speed(trainer, trial), _time(trainer, trial, startup_seconds))
        else:
            yield Finding("Schedule", f"the run is finished, at step {trainer.progress.step}")


def _try_steps(trainer: Trainer) -> _Trial:
    """Changes the trainer's state. The first step is not timed, because it pays for touching memory."""
    seconds: list[float] = []
    tokens: list[int] = []
    with contextlib.closing(trainer.loader.stream(1 + _MAX_STEPS)) as stream:
        started = time.perf_counter()
        for loaded in stream:
            waited = time.perf_counter() - started
            batch, started = trainer.compiled_for(loaded).batch, time.perf_counter()
            trainer.state, metrics = trainer.step(trainer.state, batch)
            loss = float(metrics["loss"])
            seconds.append(waited + time.perf_counter() - started)
            tokens.append(int(count(batch)))
            if len(seconds) > _MIN_STEPS and sum(seconds[1:]) >= _ENOUGH_SECONDS:
                break
            started = time.perf_counter()
    if len(seconds) < 2:
        raise InputError(f"the task gives only {len(seconds)} batch(es)")
    unit = "target tokens" if has_tokens(batch) else "rows"
    return _Trial(len(seconds) - 1, statistics.mean(seconds[1:]), statistics.mean(tokens), unit, loss)


def _memory(trainer: Trainer) -> Finding:
    needed, available = trainer.step.bytes_needed, bytes_available()
    text = f"a step takes {needed / 1e9:.2f} GB on each device" + (f", of {available / 1e9:.1f}" if available else "")
    problem = "little memory is left to validate and save; lower training.micro_batch_tokens"
    return Finding("Memory", text, problem if available and needed > 0.8 * available else None)


def _schedule_and_speed(trainer: Trainer, trial: _Trial) -> Iterator[Finding]:
    training, done = trainer.config.training, trainer.progress.step
    text = f"{training.max_steps:,} steps of {training.optimizer}" + f"; {done:,} are done" * bool(done)
    problem = "the run ends before its warm-up does; lower training.warmup_steps"
    yield Finding("Schedule", text, problem if training.warmup_steps > training.max_steps else None)
    text = f"{trial.tokens_per_step / trial.seconds_per_step:,.0f} {trial.unit} a second, over {trial.steps} real steps"
    problem = "the loss is not finite; lower the learning rate"
    yield Finding("Speed", text, None if math.isfinite(trial.loss) else problem)


def _time(trainer: Trainer, trial: _Trial, startup_seconds: float) -> Finding:
    steps_left = trainer.config.training.max_steps - trainer.progress.step
    seconds = {"to start": startup_seconds, "to train": steps_left * trial.seconds_per_step}
    if trainer.validator:
        seconds["to validate"] = _validation_seconds(trainer)
    parts = ", ".join(f"{_clock(value)} {purpose}" for purpose, value in seconds.items())
    return Finding("Time", f"about {_clock(sum(seconds.values()))} ({parts})")


def _validation_seconds(trainer: Trainer) -> float:
    """For all the validations that the run has left, from a sample of one."""
    validator = trainer.validator
    assert validator
    config, setup, variables, step = trainer.config, trainer.setup, trainer.state.variables, trainer.progress.step
    left = math.ceil(config.training.max_steps / config.validation.every_steps) - step // config.validation.every_steps

    def sample_of_losses() -> float:
        sample = {name: batches[:_VALIDATION_BATCHES] for name, batches in validator.sets.items()}
        validator.loss_metrics(variables, step, trainer.loader.micro_batch_size, sample)
        return sum(map(len, sample.values())) / sum(map(len, validator.sets.values()))

    def sample_of_scores() -> float:
        return setup.task.scoring_sample(validator.model, variables, setup.bundle.tokenizer)

    return _forecast(sample_of_losses, left) + _forecast(sample_of_scores, left if validator.always_scores else 1)


def _forecast(sample: Callable[[], float], repeats: int) -> float:
    """`sample` does a part of the work, and returns which fraction. Only its first call compiles."""
    fractions: list[float] = []
    first, later = timeit.repeat(lambda: fractions.append(sample()), number=1, repeat=2)
    return max(0, first - later) + repeats * later / fractions[-1]


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
