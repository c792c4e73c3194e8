"""How long a run will take, from a few real steps and a small validation."""

import contextlib
import copy
import dataclasses
import math
import statistics
import time
import timeit
from collections.abc import Callable
from typing import NamedTuple

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.data.readers.corpus import Corpus
from transformer_jax.data.selection import even_sample
from transformer_jax.errors import InputError
from transformer_jax.tasks.languages import tokenizer_for
from transformer_jax.tasks.loss import count, has_tokens
from transformer_jax.tasks.translation import TranslationTask
from transformer_jax.training.trainer import Trainer

_FEWEST_STEPS, _MOST_STEPS, _ENOUGH_SECONDS = 3, 50, 15
_VALIDATION_PAIRS, _VALIDATION_BATCHES = 128, 2


class Trial(NamedTuple):
    """`loss` is that of the last step."""

    steps: int
    seconds_a_step: float
    tokens_a_step: float
    unit: str
    loss: float


def try_steps(trainer: Trainer) -> Trial:
    """Changes the trainer's state. The first step is not timed, because it pays for touching memory."""
    times: list[float] = []
    tokens: list[int] = []
    with contextlib.closing(trainer.feed.stream(trainer.progress.position)) as stream:
        for loaded in stream:
            trainer.state, metrics = trainer.step(trainer.state, loaded.batch)
            loss = float(metrics["loss"])
            times.append(time.perf_counter())
            tokens.append(int(count(loaded.batch)))
            if len(times) > _FEWEST_STEPS and (len(times) > _MOST_STEPS or times[-1] - times[0] >= _ENOUGH_SECONDS):
                break
    if len(times) < 2:
        raise InputError(f"the task gives only {len(times)} batch(es)")
    unit = "target tokens" if has_tokens(loaded.batch) else "rows"
    return Trial(len(times) - 1, (times[-1] - times[0]) / (len(times) - 1), statistics.mean(tokens), unit, loss)


def validation_seconds(trainer: Trainer) -> float:
    """For all the validations that the run has left."""
    assert trainer.validator
    config, task, variables = trainer.config, trainer.start.task, trainer.state.variables
    validator = copy.copy(trainer.validator)
    validator.sets = {name: batches[:_VALIDATION_BATCHES] for name, batches in validator.sets.items()}
    whole, part = (sum(map(len, own.sets.values())) for own in (trainer.validator, validator))
    compiling, once = _first_and_later(lambda: validator.losses(variables))
    every = config.validation.every_steps
    left = math.ceil(config.training.max_steps / every) - trainer.progress.step // every
    total = compiling + left * once * whole / part
    if isinstance(task, TranslationTask):
        for name, corpus in task.text_corpora.valid.items():
            compiling, once = _translating(task, validator.bundle._replace(variables=variables), name, corpus)
            total += compiling + (left if validator.needs_slow_scores else 1) * once
    return total


def _translating(task: TranslationTask, bundle: Bundle, name: str, corpus: Corpus) -> tuple[float, float]:
    assert bundle.tokenizer
    sample, tokenizer = even_sample([corpus], _VALIDATION_PAIRS), tokenizer_for(corpus, bundle.tokenizer)
    # An untrained model would stop at once or never, so its outputs are held to the references' mean length.
    length = round(statistics.mean(map(len, tokenizer.encode_all((pair[1] for pair in sample), target=True))))
    held = dataclasses.replace(bundle.decoding, min_length=length, max_length=length)
    compiling, once = _first_and_later(lambda: task.translate(bundle._replace(decoding=held), name, sample))
    return compiling, once * corpus.size / len(sample)


def _first_and_later(work: Callable[[], object]) -> tuple[float, float]:
    """The seconds that only the first call takes, and those that each takes."""
    first, later = timeit.repeat(work, number=1, repeat=2)
    return max(0, first - later), later
