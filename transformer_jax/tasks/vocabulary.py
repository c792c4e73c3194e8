"""A run's tokenizer: learned from its text or read from a file, and extended with what the text needs."""

import itertools
from collections.abc import Iterator, Sequence

from transformer_jax.config.schema import RunConfig
from transformer_jax.data.readers.corpus import Corpus
from transformer_jax.data.selection import even_sample
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.data.tokenizers.extension import NotExtensible, with_missing_pieces
from transformer_jax.data.tokenizers.learned import Tokenizer, checked_reserved
from transformer_jax.data.tokenizers.separate import SeparateTokenizers
from transformer_jax.progress import log, progress_bar
from transformer_jax.runtime.allocator import release_freed_memory
from transformer_jax.tasks.corpora import Corpora
from transformer_jax.tasks.languages import count_tags
from transformer_jax.tasks.spelling import needs_characters

_SAMPLED_PAIRS = 100_000


def new_tokenizer(config: RunConfig, corpora: Corpora, decoder_only: bool) -> BaseTokenizer:
    settings = config.tokenizer
    if not settings.path:
        return _learned(config, corpora.train, decoder_only)
    paths = [settings.path] if isinstance(settings.path, str) else settings.path
    return _joined([Tokenizer.load(path) for path in paths])


def extended_if_needed(
    tokenizer: BaseTokenizer, config: RunConfig, corpora: Corpora, decoder_only: bool
) -> BaseTokenizer | None:
    """None if the config forbids it; or if it leaves the choice, and the text needs no piece that could be added."""
    if config.tokenizer.extend is not None:
        return _extended(tokenizer, config, corpora) if config.tokenizer.extend else None
    if not needs_characters(tokenizer, corpora.train, decoder_only):
        return None
    try:
        grown = _extended(tokenizer, config, corpora)
    except NotExtensible:
        return None
    return None if grown is tokenizer else grown  # Its normaliser may be what drops the characters.


def _extended(tokenizer: BaseTokenizer, config: RunConfig, corpora: Corpora) -> BaseTokenizer:
    """The characters of held-out text get pieces too, so that none is unknown. Only training text decides the rest."""
    sample, everything = even_sample(corpora.train, _SAMPLED_PAIRS), [*corpora.train, *corpora.not_trained_on]
    for side, prefix in ((1, ""), (0, config.data.source_prefix or "")):
        texts = itertools.chain([prefix], _side(everything, side))
        with progress_bar("Learning pieces", None):
            most, own = config.tokenizer.new_pieces, [pair[side] for pair in sample]
            tokenizer = with_missing_pieces(tokenizer, texts, own, most, target=bool(side))
    return with_reserved(tokenizer, config)


def _learned(config: RunConfig, train: Sequence[Corpus], decoder_only: bool) -> BaseTokenizer:
    settings, tags = config.tokenizer, count_tags(train)
    both = _side(train, 1) if decoder_only else itertools.chain.from_iterable(itertools.chain(*train))
    sides = [(both, tags)] if settings.shared else [(_side(train, 0), tags), (_side(train, 1), 0)]
    options = settings.model_dump(include={"algorithm", "sample_size", "reserved"})
    with progress_bar("Learning pieces", None):
        learned = [
            Tokenizer.train(texts, settings.vocab_size - room, **options, seed=config.seed) for texts, room in sides
        ]
    release_freed_memory()
    sizes = " and ".join(str(own.vocab_size + room) for own, (_, room) in zip(learned, sides, strict=True))
    log.info("Tokenizer: %s pieces (at most %d were asked for)", sizes, settings.vocab_size)
    return _joined(learned)


def with_reserved(tokenizer: BaseTokenizer, config: RunConfig) -> BaseTokenizer:
    reserved = checked_reserved(config.tokenizer.reserved)
    return tokenizer.with_tokens(reserved, ()) if reserved else tokenizer


def _joined(sides: Sequence[Tokenizer]) -> BaseTokenizer:
    return sides[0] if len(sides) == 1 else SeparateTokenizers(*sides)


def _side(corpora: Sequence[Corpus], side: int) -> Iterator[str]:
    return (pair[side] for pair in itertools.chain(*corpora))
