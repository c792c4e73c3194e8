"""A run's tokenizer: learned or loaded, extended with what the corpora need, and given their languages."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from transformer_jax.config.schema import RunConfig
from transformer_jax.data.corpus import Corpus, even_sample
from transformer_jax.data.tokenizers.extension import with_missing_pieces, with_tokens
from transformer_jax.data.tokenizers.languages import (
    MARIAN_TAG,
    Languages,
    Side,
    code_like,
    matching_codes,
    suggest_codes,
)
from transformer_jax.data.tokenizers.sentencepiece_vocabulary import MIN_VOCAB_SIZE, checked_reserved
from transformer_jax.data.tokenizers.spelling import Losses, check_spelling, find_losses
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.data.tokenizers.vocabulary import NotExtensible
from transformer_jax.errors import InputError
from transformer_jax.progress import log, progress_bar
from transformer_jax.runtime.allocator import release_freed_memory
from transformer_jax.tasks.corpora import Corpora

_SAMPLED_PAIRS = 100_000
_MAX_LOSSY_FRACTION = 0.001  # Up to this fraction of a corpus, dropping the pairs costs less than adding ids.
_SIDES: tuple[Side, Side] = ("source", "target")
_FIX = "tokenizer.extend=true adds"


def new_tokenizer(config: RunConfig, corpora: Corpora, single_texts: bool) -> Tokenizer:
    settings = config.tokenizer
    if not settings.path:
        return learn_tokenizer(config, corpora.train, single_texts)
    paths = [settings.path] if isinstance(settings.path, str) else settings.path
    return _joined([Tokenizer.load(path) for path in paths])


def extended_if_needed(
    tokenizer: Tokenizer, config: RunConfig, corpora: Corpora, single_texts: bool
) -> Tokenizer | None:
    """None if `tokenizer.extend` is false, or if it is unset and no piece that could be added is needed."""
    if config.tokenizer.extend is not None:
        return _extended(tokenizer, config, corpora) if config.tokenizer.extend else None
    if not needs_characters(tokenizer, corpora.train, single_texts):
        return None
    try:
        grown = _extended(tokenizer, config, corpora)
    except NotExtensible:
        return None
    return None if grown is tokenizer else grown  # Its normalizer may be what drops the characters.


def _extended(tokenizer: Tokenizer, config: RunConfig, corpora: Corpora) -> Tokenizer:
    """The characters of held-out text get pieces too, so that none is unknown. Only training text decides the rest."""
    sample, everything = even_sample(corpora.train, _SAMPLED_PAIRS), [*corpora.train, *corpora.not_trained_on]
    for side, prefix in ((1, ""), (0, config.data.source_prefix or "")):
        texts = itertools.chain([prefix], _side(everything, side))
        with progress_bar("Learning pieces", None):
            sampled = [pair[side] for pair in sample]
            tokenizer = with_missing_pieces(tokenizer, texts, sampled, config.tokenizer.new_pieces, target=bool(side))
    return with_reserved(tokenizer, config)


def learn_tokenizer(config: RunConfig, train: Sequence[Corpus], single_texts: bool, sentinels: int = 0) -> Tokenizer:
    """It leaves room within `tokenizer.vocab_size` for the language tags and the sentinels that are added later."""
    settings, later = config.tokenizer, count_tags(train) + sentinels
    if sentinels and settings.vocab_size < (least := MIN_VOCAB_SIZE + len(settings.reserved) + later):
        raise InputError(f"tokenizer.vocab_size must be at least {least}, because {sentinels} ids go to sentinels")
    both = _side(train, 1) if single_texts else itertools.chain.from_iterable(itertools.chain(*train))
    sides = [(both, later)] if settings.shared else [(_side(train, 0), later), (_side(train, 1), 0)]
    options = settings.model_dump(include={"algorithm", "sample_size", "reserved"})
    with progress_bar("Learning pieces", None):
        learned = [
            Tokenizer.train(texts, settings.vocab_size - room, **options, seed=config.seed) for texts, room in sides
        ]
    release_freed_memory()
    sizes = " and ".join(str(side.vocab_size + room) for side, (_, room) in zip(learned, sides, strict=True))
    log.info("Tokenizer: %s pieces (at most %d were asked for)", sizes, settings.vocab_size)
    return _joined(learned)


def with_reserved(tokenizer: Tokenizer, config: RunConfig) -> Tokenizer:
    reserved = checked_reserved(config.tokenizer.reserved)
    return with_tokens(tokenizer, reserved) if reserved else tokenizer


def _joined(sides: Sequence[Tokenizer]) -> Tokenizer:
    """From one tokenizer for both sides, or from the source's and the target's."""
    return sides[0] if len(sides) == 1 else Tokenizer(sides[1].target, source_model=sides[0].target)


def _side(corpora: Sequence[Corpus], side: int) -> Iterator[str]:
    return (pair[side] for pair in itertools.chain(*corpora))


def needs_characters(tokenizer: Tokenizer, corpora: Iterable[Corpus], single_texts: bool) -> bool:
    """Whether so many pairs of any corpus would lose characters that the tokenizer should be extended."""

    def lossy(corpus: Corpus) -> set[int]:
        sides = (1,) if single_texts else (0, 1)
        reports = (check_spelling((pair[side] for pair in corpus), tokenizer, target=bool(side)) for side in sides)
        return {index for report in reports for index in report.lost.indices}

    return not (tokenizer.source.is_lossless and tokenizer.target.is_lossless) and any(
        len(lossy(corpus)) > _MAX_LOSSY_FRACTION * corpus.size for corpus in corpora
    )


def losses_in(corpus: Corpus, corpora: Corpora, tokenizer: Tokenizer, single_texts: bool) -> Losses:
    def name(index: int) -> str:
        # Once pairs have been removed, an index no longer tells the position in the file.
        if corpora.held_out or corpora.duplicates:
            return corpus.name
        return f"{'line' if single_texts else 'pair'} {index + 1} of {corpus.name}"

    def of_side(side: int, role: str) -> Losses:
        return find_losses((pair[side] for pair in corpus), corpus.size, tokenizer, role, name)

    return of_side(1, "text") if single_texts else of_side(0, "source") | of_side(1, "target")


def count_tags(corpora: Sequence[Corpus]) -> int:
    """How many language tags a new tokenizer gets. A single target language needs no tag."""
    targets = {corpus.direction[1] for corpus in corpora}
    return len(targets) if len(targets) > 1 else 0


def with_languages_of(corpora: Sequence[Corpus], tokenizer: Tokenizer, may_add_tags: bool) -> Tokenizer:
    """If all corpora have the same language on a side, it becomes the default of that side."""
    old = languages = tokenizer.languages
    codes_by_side: list[list[Any]] = []
    for number, side in enumerate(_SIDES):
        asked = [corpus.direction[number] for corpus in corpora]
        if any(asked) and not all(asked):
            raise InputError(f"{corpora[asked.index(None)].name} has no {side}_lang; set it on every corpus, or none")
        if not any(asked) or (old.tag and not old.known(side)):
            continue
        codes = {code: _model_code(code, side, old, may_add_tags) for code in asked if code}
        codes_by_side.append([codes[code] for code in asked if code])
        languages = _with_codes(languages, side, list(dict.fromkeys(codes.values())))
        if renamed := [f"{code} is {name}" for code, name in codes.items() if code != name]:
            log.info("In the %s, %s", side, ", ".join(renamed))
    if not old.tag and len(languages.targets) > 1:
        if not may_add_tags:
            raise InputError(f"the model has no tags that could tell it several target languages apart; {_FIX} them")
        position: Any = "text" if tokenizer.is_pretrained else "source"
        languages = dataclasses.replace(languages, tag=MARIAN_TAG, target_tag=position)
    if len(codes_by_side) == len(_SIDES) and (old.directions or not old.tag):
        trained = dict.fromkeys([*(old.directions if old.tag else ()), *zip(*codes_by_side, strict=True)])
        languages = dataclasses.replace(languages, directions=tuple(trained))  # type: ignore[arg-type]
    elif codes_by_side:
        languages = dataclasses.replace(languages, directions=())
    if new := [tag for tag in languages.tags if tokenizer.source.id_of(tag) is None]:
        tokenizer = with_tokens(tokenizer, special=new)
    return tokenizer.replace(languages=languages)


def with_only_its_prefix(tokenizer: Tokenizer, prefix: str | None) -> Tokenizer:
    """A T5 that is fine-tuned for one task no longer offers the directions of its other prefixes."""
    prefix = tokenizer.source_prefix if prefix is None else prefix.strip()
    kept = tuple(entry for entry in tokenizer.languages.prefixes if entry[2] == prefix)
    return tokenizer.replace(languages=dataclasses.replace(tokenizer.languages, prefixes=kept))


def tokenizer_for(corpus: Corpus, tokenizer: Tokenizer) -> Tokenizer:
    """A corpus whose sources have their tags already is taken as it is written."""
    tag = tokenizer.written_tag(corpus.first[0])
    try:
        if tag and corpus.direction[1]:
            raise InputError(f"its sources start with {tag}, and target_lang would add a second tag; give only one")
        return tokenizer.replace(languages=Languages()) if tag else tokenizer.with_languages(*corpus.direction)
    except InputError as error:
        raise InputError(f"{corpus.name}: {error}") from None


def _model_code(code: str, side: Side, languages: Languages, may_add_tags: bool) -> str:
    if not languages.tag:
        return code
    if matching_codes(code, known := languages.known(side)):
        return languages.find(side, code) or code
    if getattr(languages, f"{side}_tag") and not may_add_tags:
        near = suggest_codes(code, known)
        raise InputError(f"the model has no {side} language {code!r}; {near}; {_FIX} it")
    return code_like(known[0], code) if languages.tag == "{}" else code


def _with_codes(languages: Languages, side: Side, codes: list[str]) -> Languages:
    """Without tags, the new codes replace the old. A model that tags its sources too gets them on both sides."""
    changes: dict[str, Any] = {side: codes[0] if len(codes) == 1 else None}
    for name in _SIDES if languages.source_tag else (side,):
        changes[f"{name}s"] = tuple(dict.fromkeys([*(languages.known(name) if languages.tag else ()), *codes]))
    return dataclasses.replace(languages, **changes)
