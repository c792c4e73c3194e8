"""How long a run will take, from a few real steps and a small validation."""

import contextlib
import dataclasses
import math
import statistics
import time
from typing import NamedTuple

from transformer_jax.data.readers.corpus import Corpus
from transformer_jax.data.selection import even_sample
from transformer_jax.training.assembly import Assembly
from transformer_jax.training.start import Blueprint
from transformer_jax.training.validation import Validator

_FEWEST_STEPS, _MOST_STEPS, _ENOUGH_SECONDS = 3, 50, 15
_VALIDATION_PAIRS = 128


class Trial(NamedTuple):
    """`loss` is that of the last step."""

    steps: int
    seconds_a_step: float
    tokens_a_step: float
    loss: float


def try_steps(blueprint: Blueprint, parts: Assembly) -> Trial:
    """Changes `parts.state`. The first step is not timed, because it pays for touching memory."""
    times: list[float] = []
    tokens: list[int] = []
    with contextlib.closing(parts.feed.stream(blueprint.progress.position)) as deliveries:
        while len(times) <= _FEWEST_STEPS or (len(times) <= _MOST_STEPS and times[-1] - times[0] < _ENOUGH_SECONDS):
            delivery = next(deliveries)
            parts.state, metrics = parts.step(parts.state, delivery.batch)
            loss = float(metrics["loss"])
            times.append(time.perf_counter())
            tokens.append(delivery.target_tokens)
    return Trial(len(times) - 1, (times[-1] - times[0]) / (len(times) - 1), statistics.mean(tokens), loss)


def validation_seconds(blueprint: Blueprint, parts: Assembly, valid: Corpus) -> float:
    """For all the validations that the run has left."""
    config, bundle, sample = blueprint.config, blueprint.bundle, even_sample([valid], _VALIDATION_PAIRS)
    assert bundle.tokenizer
    # An untrained model would stop at once or never, so its outputs are held to the references' mean length.
    length = round(statistics.mean(map(len, bundle.tokenizer.encode_all((pair[1] for pair in sample), target=True))))
    held = bundle._replace(decoding=dataclasses.replace(bundle.decoding, min_length=length, max_length=length))
    validator, variables = Validator(sample, held, parts.feed, config.validation), parts.state.variables

    def seconds(translate: bool) -> float:
        start = time.perf_counter()
        validator(variables, translate=translate)
        return time.perf_counter() - start

    first, translating, scoring = seconds(True), seconds(True), seconds(False)
    every = config.validation.every_steps
    count = math.ceil(config.training.max_steps / every) - blueprint.progress.step // every
    total = translating + (count - 1) * (translating if config.validation.metric == "bleu" else scoring)
    return max(0, first - translating) + total * valid.size / len(sample)
