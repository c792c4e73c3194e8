"""The report of `check CONFIG`: what a run would train on, and what it would take. It leaves the run folder alone."""

import datetime
import itertools
import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from transformer_jax.checkpoints import run_folder
from transformer_jax.config.schema import RunConfig
from transformer_jax.data.batching.encoded import Trainable
from transformer_jax.data.diagnosis import UNEVEN_RATIO, Alignment, count_overlap, piece_fit
from transformer_jax.data.readers.corpus import Corpus
from transformer_jax.data.selection import even_sample
from transformer_jax.data.tokenizers.languages import Languages
from transformer_jax.diagnostics import forecast
from transformer_jax.findings import Finding
from transformer_jax.runtime.memory import bytes_available, explained_failures
from transformer_jax.runtime.mesh import make_mesh
from transformer_jax.tasks.corpora import Corpora
from transformer_jax.tasks.packed_feed import PackedFeed
from transformer_jax.training.idle_keys import warn_of_idle_keys
from transformer_jax.training.start import Given, Start, find_start
from transformer_jax.training.trainer import Trainer, open_feed

_SIDES = ("source", "target")
_BATCHES_TO_COUNT = 200


def preflight(config: RunConfig) -> Iterator[Finding]:
    """Prepares the run as `train` would. What `train` would refuse is refused here too."""
    started = time.perf_counter()
    mesh = make_mesh(**config.mesh.model_dump())
    run_folder.require_usable(config.folder)
    with tempfile.TemporaryDirectory() as cache, explained_failures():
        start, weights = find_start(config, Given())
        warn_of_idle_keys(config, start, Given())
        feed = open_feed(start, Given(), mesh, Path(cache))
        reading = time.perf_counter() - started
        if isinstance(feed, PackedFeed):
            yield from _text(start, feed)

        started = time.perf_counter()
        trainer = Trainer(start, weights, feed, Given(), mesh)
        starting = reading + time.perf_counter() - started
        yield from itertools.starmap(Finding, trainer.summary.items())
        if isinstance(trainer.feed, PackedFeed):
            yield from (_packing(trainer.feed), _memory(trainer))
        yield from _schedule(trainer, starting)


def _text(start: Start, feed: PackedFeed) -> Iterator[Finding]:
    corpora, sides = start.task.text_corpora, _sides(feed)
    for corpus, trainable in zip(corpora.train, feed.corpora, strict=True):
        if feed.batcher.decoder_only:
            yield from (Finding("Texts", f"{corpus.name}: {trainable}"), _lengths(trainable, sides))
        else:
            yield from (_pairs(corpus, trainable), _lengths(trainable, sides), _alignment(corpus))
    yield from _selection(start.config, corpora)
    yield from _pieces(start, sides)


def _sides(feed: PackedFeed) -> tuple[str, ...]:
    return _SIDES[1:] if feed.batcher.decoder_only else _SIDES


def _pairs(corpus: Corpus, trainable: Trainable) -> Finding:
    many = len(trainable.kept) < 0.95 * corpus.size
    problem = "over 5% of the pairs are dropped; look at the file, data.max_length and data.max_length_ratio"
    return Finding("Pairs", f"{corpus.name}: {trainable}", problem if many else None)


def _lengths(trainable: Trainable, sides: Sequence[str]) -> Finding:
    def spread(side: str) -> str:
        median, most, longest = np.quantile(getattr(trainable.kept, side).lengths, [0.5, 0.99, 1], method="higher")
        return f"{side} median {median}, 99% up to {most}, longest {longest}"

    return Finding("Lengths", "in tokens: " + "; ".join(map(spread, sides)))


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


def _selection(config: RunConfig, corpora: Corpora) -> Iterator[Finding]:
    if config.data.drop_duplicates:
        yield Finding("Duplicates", f"dropped {corpora.duplicates}")
    if corpora.held_out:
        yield Finding("Held out", ", ".join(f"{part.size} pairs as {name}" for name, part in corpora.held_out.items()))
    if not corpora.valid:
        yield Finding("Validation", "none", "nothing will show how good the model is; set data.split.valid")
    problem = "training and validation overlap, so the scores will be too high; unset data.valid to split one off"
    for name, valid in corpora.valid.items():
        same_way = [corpus for corpus in corpora.train if corpus.direction == valid.direction]
        shared, label = count_overlap(valid, same_way or corpora.train), f"{name}: " * (len(corpora.valid) > 1)
        text = f"{label}{valid.size} pairs, {shared} of them with a source that is trained on too"
        yield Finding("Validation", text, problem if shared > 0.01 * valid.size else None)


def _pieces(start: Start, sides: Sequence[str]) -> Iterator[Finding]:
    corpora, tokenizer = start.task.text_corpora, start.bundle.tokenizer
    assert tokenizer
    extended = ", with those that the text needed" * bool(start.config.tokenizer.extend)
    mend = "raise tokenizer.vocab_size" if "vocab_size" in start.tokenizer_keys else "set tokenizer.extend=true"
    sizes = dict.fromkeys(f"{own.vocab_size:,}" for own in (tokenizer.source_side, tokenizer))
    yield Finding("Vocabulary", f"{' and '.join(sizes)} pieces{extended}")
    for side, texts in zip(sides, zip(*even_sample(corpora.train), strict=True), strict=False):
        tokens, spelled = piece_fit(texts, tokenizer.speaking(Languages()), target=side == "target")
        problem = f"many characters of the {side} have no piece; {mend}"
        text = f"{tokens:.2f} tokens for each word; {spelled:.2%} are byte pieces or unknown"
        yield Finding(f"{side.capitalize()} pieces", text, problem if spelled > 0.05 else None)


def _packing(feed: PackedFeed) -> Finding:
    plans = list(itertools.islice(feed.batcher.plan(), _BATCHES_TO_COUNT))
    rows = [feed.micro_batches(plan.shape) * feed.rows_in_a_micro_batch(plan.shape) for plan in plans]
    tokens = np.sum([feed.batcher.count_tokens(plan.pairs) for plan in plans], axis=0)
    shares = dict(zip(_SIDES, tokens / np.dot(rows, [plan.shape[1:] for plan in plans]), strict=True))
    target = shares["target"]
    problem = "most slots are padding; lower training.batch_tokens or data.max_length" if target < 0.5 else None
    text = " and ".join(f"{shares[side]:.0%} of the {side} slots" for side in _sides(feed))
    return Finding("Packing", f"{text} are filled", problem)


def _memory(trainer: Trainer) -> Finding:
    needed, available = trainer.step.bytes_needed, bytes_available()
    text = f"a step takes {needed / 1e9:.2f} GB on each device" + (f", of {available / 1e9:.1f}" if available else "")
    problem = "little memory is left to validate and save; lower training.micro_batch_tokens"
    return Finding("Memory", text, problem if available and needed > 0.8 * available else None)


def _schedule(trainer: Trainer, starting: float) -> Iterator[Finding]:
    training, done = trainer.config.training, trainer.progress.step
    if trainer.start.is_finished:
        yield Finding("Schedule", f"the run is finished, at step {done}")
        return
    trial, text = forecast.try_steps(trainer), f"{training.max_steps:,} steps of {training.optimizer}"
    if isinstance(trainer.feed, PackedFeed):
        tokens = sum(corpus.kept.target.lengths.sum() for corpus in trainer.feed.corpora)
        text += f", about {training.max_steps * trial.tokens_a_step / tokens:.1f} epochs"
    problem = "the run ends before its warm-up does; lower training.warmup_steps"
    yield Finding(
        "Schedule",
        text + f"; {done:,} are done" * bool(done),
        problem if training.warmup_steps > training.max_steps else None,
    )
    text = f"{trial.tokens_a_step / trial.seconds_a_step:,.0f} {trial.unit} a second, over {trial.steps} real steps"
    yield Finding(
        "Speed", text, None if math.isfinite(trial.loss) else "the loss is not finite; lower the learning rate"
    )
    times = {"to start": starting, "to train": (training.max_steps - done) * trial.seconds_a_step}
    if trainer.validator:
        times["to validate"] = forecast.validation_seconds(trainer)
    shares = ", ".join(f"{_clock(seconds)} {purpose}" for purpose, seconds in times.items())
    yield Finding("Time", f"about {_clock(sum(times.values()))} ({shares})")


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
