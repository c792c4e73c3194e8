"""What the `check` command says about the text of a run."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from transformer_jax.config.schema import RunConfig
from transformer_jax.data.batching.batches import Batcher
from transformer_jax.data.batching.encoded import Trainable
from transformer_jax.data.corpus import Corpus, even_sample
from transformer_jax.data.diagnosis import UNEVEN_RATIO, Alignment, count_overlap, tokenizer_fit
from transformer_jax.data.tokenizers.languages import Languages
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.findings import Finding
from transformer_jax.tasks.corpora import Corpora

_SIDES = ("source", "target")
_BATCHES_TO_COUNT = 200


def report_on_corpora(
    config: RunConfig, corpora: Corpora, trainables: Sequence[Trainable], batcher: Batcher, tokenizer: Tokenizer
) -> Iterator[Finding]:
    sides = _SIDES[1:] if batcher.decoder_only else _SIDES
    for corpus, trainable in zip(corpora.train, trainables, strict=True):
        if batcher.decoder_only:
            yield from (Finding("Texts", f"{corpus.name}: {trainable}"), _lengths(trainable, sides))
        else:
            yield from (_pairs(corpus, trainable), _lengths(trainable, sides), _alignment(corpus))
    yield from report_on_selection(config, corpora, single_texts=batcher.decoder_only)
    yield from report_on_pieces(config, corpora, tokenizer, ["text"] if batcher.decoder_only else sides)
    yield from _packing(config, trainables, batcher, sides)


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

    alignment, problem = Alignment.of(corpus), None
    if alignment.shift:
        place, shift = alignment.shift
        problem = (
            f"likely misalignment: from about the source {quoted(place)} on, the targets come "
            f"{abs(shift)} line(s) too {'late' if shift > 0 else 'early'}; look for a lost or split line there"
        )
    elif alignment.correlation is not None and alignment.correlation < 0.4:
        problem = "likely misalignment: the two sides' lengths hardly agree; do they translate each other, in order?"
    elif len(alignment.uneven) > 0.02 * corpus.size:
        problem = f"likely misalignment of single pairs, as at {quoted(alignment.uneven[0])}; set data.max_length_ratio"
    elif alignment.copies > 0.05 * corpus.size:
        problem = "many targets are copies of their sources; are they untranslated, or is it one file or column twice?"
    correlation = "" if alignment.correlation is None else f"the lengths correlate at {alignment.correlation:.2f}; "
    counts = (
        f"{len(alignment.uneven)} pairs are {UNEVEN_RATIO} times off the usual ratio; {alignment.copies} are copies"
    )
    return Finding("Alignment", correlation + counts, problem)


def report_on_selection(config: RunConfig, corpora: Corpora, single_texts: bool) -> Iterator[Finding]:
    unit, overlap = ("texts", "") if single_texts else ("pairs", " with a source that is")
    if config.data.drop_duplicates:
        yield Finding("Duplicates", f"dropped {corpora.duplicates}")
    if corpora.held_out:
        yield Finding("Held out", ", ".join(f"{part.size} {unit} as {name}" for name, part in corpora.held_out.items()))
    if not corpora.valid:
        yield Finding("Validation", "none", "nothing will show how good the model is; set data.split.valid")
    problem = "training and validation overlap, so the scores will be too high; unset data.valid to split one off"
    for name, valid in corpora.valid.items():
        same_way = [corpus for corpus in corpora.train if corpus.direction == valid.direction]
        shared, label = count_overlap(valid, same_way or corpora.train), f"{name}: " * (len(corpora.valid) > 1)
        text = f"{label}{valid.size} {unit}, {shared} of them{overlap} trained on too"
        yield Finding("Validation", text, problem if shared > 0.01 * valid.size else None)


def report_on_pieces(
    config: RunConfig, corpora: Corpora, tokenizer: Tokenizer, sides: Sequence[str]
) -> Iterator[Finding]:
    is_learned = not (config.training.init_from or config.tokenizer.path)
    extended = ", with those that the text needed" * bool(config.tokenizer.extend)
    fix = "raise tokenizer.vocab_size" if is_learned else "set tokenizer.extend=true"
    sizes = dict.fromkeys(f"{side.vocab_size:,}" for side in (tokenizer.source_side, tokenizer))
    yield Finding("Vocabulary", f"{' and '.join(sizes)} pieces{extended}")
    for side, texts in zip(sides, zip(*even_sample(corpora.train), strict=True), strict=False):
        tokens, spelled = tokenizer_fit(texts, tokenizer.replace(languages=Languages()), target=side != "source")
        problem = f"many characters of the {side} have no piece; {fix}"
        text = f"{tokens:.2f} tokens for each word; {spelled:.2%} are byte pieces or unknown"
        yield Finding(f"{side.capitalize()} pieces", text, problem if spelled > 0.05 else None)


def _packing(
    config: RunConfig, trainables: Sequence[Trainable], batcher: Batcher, sides: Sequence[str]
) -> Iterator[Finding]:
    plans = list(itertools.islice(batcher.plan(), _BATCHES_TO_COUNT))
    tokens = np.sum([batcher.count_tokens(plan.pairs) for plan in plans], axis=0)
    positions = np.dot([plan.shape.rows for plan in plans], [plan.shape[1:] for plan in plans])
    filled = dict(zip(_SIDES, tokens / positions, strict=True))
    problem = "most positions are padding; lower training.batch_tokens or data.max_length"
    text = " and ".join(f"{filled[side]:.0%} of the {side} positions" for side in sides)
    yield Finding("Packing", f"{text} are filled", problem if filled["target"] < 0.5 else None)

    steps_per_epoch = sum(corpus.kept.target.lengths.sum() for corpus in trainables) / (tokens[1] / len(plans))
    yield Finding("Epochs", f"about {config.training.max_steps / steps_per_epoch:.1f}")
