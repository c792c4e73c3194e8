"""The report of `check CONFIG`: what a run would train on, and what it would take. It leaves the run folder alone."""

import datetime
import itertools
import math
import tempfile
import time
from collections.abc import Iterator

import numpy as np

from transformer_jax.config.schema import RunConfig
from transformer_jax.data.batching.encoded import Trainable
from transformer_jax.data.diagnosis import UNEVEN_RATIO, Alignment, count_overlap, piece_fit
from transformer_jax.data.readers.corpus import Corpus
from transformer_jax.data.selection import even_sample
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.diagnostics import forecast
from transformer_jax.findings import Finding
from transformer_jax.runtime.memory import bytes_available, explained_failures
from transformer_jax.runtime.mesh import make_mesh
from transformer_jax.tasks.corpora import Inputs
from transformer_jax.training import run_folder
from transformer_jax.training.assembly import Assembly, assemble
from transformer_jax.training.start import Blueprint
from transformer_jax.training.trainer import is_finished

_SIDES = ("source", "target")
_BATCHES_TO_COUNT = 200


def preflight(config: RunConfig) -> Iterator[Finding]:
    """Prepares the run as `train` would. What `train` would refuse is refused here too."""
    started = time.perf_counter()
    mesh, inputs = make_mesh(**config.mesh.model_dump()), Inputs.open(config.data)
    run_folder.require_usable(config.folder)
    with tempfile.TemporaryDirectory() as cache, explained_failures():
        blueprint = Blueprint.draw(config, inputs)
        tokenizer, model = blueprint.bundle.tokenizer, blueprint.bundle.model.config
        assert tokenizer
        data = config.data.model_copy(update={"cache_dir": config.data.cache_dir or cache})
        corpora = inputs.encode(blueprint.config.model_copy(update={"data": data}), tokenizer, model)
        reading = time.perf_counter() - started
        for corpus, trainable in zip(inputs.train, corpora, strict=True):
            yield from (_pairs(corpus, trainable), _lengths(trainable), _alignment(corpus))
        yield from _selection(config, inputs)
        yield from _pieces(inputs, tokenizer)

        started = time.perf_counter()
        parts = assemble(blueprint, corpora, mesh)
        starting = reading + time.perf_counter() - started
        yield from itertools.starmap(Finding, parts.summary.items())
        yield from (_packing(parts), _memory(parts))
        yield from _schedule(blueprint, parts, corpora, inputs.valid, starting)


def _pairs(corpus: Corpus, trainable: Trainable) -> Finding:
    many = len(trainable.kept) < 0.95 * corpus.size
    problem = "over 5% of the pairs are dropped; look at the file, data.max_length and data.max_length_ratio"
    return Finding("Pairs", f"{corpus.name}: {trainable}", problem if many else None)


def _lengths(trainable: Trainable) -> Finding:
    def spread(side: str) -> str:
        median, most, longest = np.quantile(getattr(trainable.kept, side).lengths, [0.5, 0.99, 1], method="higher")
        return f"{side} median {median}, 99% up to {most}, longest {longest}"

    return Finding("Lengths", "in tokens: " + "; ".join(map(spread, _SIDES)))


def _alignment(corpus: Corpus) -> Finding:
    def quoted(number: int) -> str:
        return repr(next(itertools.islice(corpus, number, None))[0][:60])

    found, problem = Alignment.of(corpus), None
    if found.shift:
        place, shift = found.shift
        problem = (
            f"likely misalignment: from about the source {quoted(place)} on, the targets come "
            f"{abs(shift)} line(s) too {'late' if shift > 0 else 'early'}; look for a lost or split line there"
        )
    elif found.correlation is not None and found.correlation < 0.4:
        problem = "likely misalignment: the two sides' lengths hardly agree; do they translate each other, in order?"
    elif len(found.uneven) > 0.02 * corpus.size:
        problem = f"likely misalignment of single pairs, as at {quoted(found.uneven[0])}; set data.max_length_ratio"
    elif found.copies > 0.05 * corpus.size:
        problem = "many targets are copies of their sources; are they untranslated, or is it one file or column twice?"
    correlation = "" if found.correlation is None else f"the lengths correlate at {found.correlation:.2f}; "
    counts = f"{len(found.uneven)} pairs are {UNEVEN_RATIO} times off the usual ratio; {found.copies} are copies"
    return Finding("Alignment", correlation + counts, problem)


def _selection(config: RunConfig, inputs: Inputs) -> Iterator[Finding]:
    if config.data.drop_duplicates:
        yield Finding("Duplicates", f"dropped {inputs.duplicates}")
    if inputs.held_out:
        yield Finding("Held out", ", ".join(f"{part.size} pairs as {name}" for name, part in inputs.held_out.items()))
    if not inputs.valid:
        yield Finding("Validation", "none", "nothing will show how good the model is; set data.split.valid")
        return
    shared = count_overlap(inputs.valid, inputs.train)
    problem = "training and validation overlap, so the scores will be too high; unset data.valid to split one off"
    text = f"{inputs.valid.size} pairs, {shared} of them with a source that is trained on too"
    yield Finding("Validation", text, problem if shared > 0.01 * inputs.valid.size else None)


def _pieces(inputs: Inputs, tokenizer: BaseTokenizer) -> Iterator[Finding]:
    yield Finding("Vocabulary", f"{tokenizer.vocab_size:,} pieces")
    for side, texts in zip(_SIDES, zip(*even_sample(inputs.train), strict=True), strict=True):
        tokens, spelled = piece_fit(texts, tokenizer, target=side == "target")
        problem = f"many characters of the {side} have no piece; a larger tokenizer.vocab_size would give them one"
        text = f"{tokens:.2f} tokens for each word; {spelled:.2%} are byte pieces or unknown"
        yield Finding(f"{side.capitalize()} pieces", text, problem if spelled > 0.05 else None)


def _packing(parts: Assembly) -> Finding:
    batcher = parts.feed.batcher
    plans = list(itertools.islice(batcher.plan(), _BATCHES_TO_COUNT))
    slots = [parts.feed.abstract_batch(plan.shape) for plan in plans]
    source, target = np.sum([batcher.count_tokens(plan.pairs) for plan in plans], axis=0) / np.sum(
        [(batch.src.size, batch.tgt.size) for batch in slots], axis=0
    )
    problem = "most slots are padding; lower training.batch_tokens or data.max_length" if target < 0.5 else None
    return Finding(
        "Packing", f"{source:.0%} of the source slots and {target:.0%} of the target slots are filled", problem
    )


def _memory(parts: Assembly) -> Finding:
    needed, available = parts.step.bytes_needed, bytes_available()
    text = f"a step takes {needed / 1e9:.2f} GB on each device" + (f", of {available / 1e9:.1f}" if available else "")
    problem = "little memory is left to validate and save; lower training.micro_batch_tokens"
    return Finding("Memory", text, problem if available and needed > 0.8 * available else None)


def _schedule(
    blueprint: Blueprint, parts: Assembly, corpora: list[Trainable], valid: Corpus | None, starting: float
) -> Iterator[Finding]:
    training, done = blueprint.config.training, blueprint.progress.step
    if is_finished(blueprint.config, blueprint.progress):
        yield Finding("Schedule", f"the run is finished, at step {done}")
        return
    trial = forecast.try_steps(blueprint, parts)
    epochs = training.max_steps * trial.tokens_a_step / sum(corpus.kept.target.lengths.sum() for corpus in corpora)
    text = f"{training.max_steps:,} steps of {training.optimizer}, about {epochs:.1f} epochs"
    problem = "the run ends before its warm-up does; lower training.warmup_steps"
    yield Finding(
        "Schedule",
        text + f"; {done:,} are done" * bool(done),
        problem if training.warmup_steps > training.max_steps else None,
    )
    text = f"{trial.tokens_a_step / trial.seconds_a_step:,.0f} target tokens a second, over {trial.steps} real steps"
    yield Finding(
        "Speed", text, None if math.isfinite(trial.loss) else "the loss is not finite; lower the learning rate"
    )
    times = {"to start": starting, "to train": (training.max_steps - done) * trial.seconds_a_step}
    if valid:
        times["to validate"] = forecast.validation_seconds(blueprint, parts, valid)
    shares = ", ".join(f"{_clock(seconds)} {purpose}" for purpose, seconds in times.items())
    yield Finding("Time", f"about {_clock(sum(times.values()))} ({shares})")


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
