"""A tokenizer for each sentence's direction, so that one call can mix them."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from transformer_jax.data.arguments import as_iterable
from transformer_jax.data.tokenizers.languages import Languages, matching_codes
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import InputError

Choice = TypeVar("Choice")
Language = str | Iterable[str | None] | None  # One code for all sentences, or a code for each.


def tokenizers_for(
    sentences: Sequence[str],
    tokenizer: Tokenizer,
    source_lang: Language = None,
    target_lang: Language = None,
    first_line: int = 1,
) -> list[Tokenizer]:
    """For raw decoding, which may try a direction that the model was not trained on."""
    return _for_sentences(sentences, tokenizer, tokenizer.with_languages, source_lang, target_lang, first_line)


def reliable_tokenizers_for(
    sentences: Sequence[str],
    tokenizer: Tokenizer,
    source_lang: Language,
    target_lang: Language,
    first_line: int,
    translates: bool,
) -> list[Tokenizer | None]:
    """Refuses untrained directions. If the model `translates`, a sentence already in the target language gets None."""
    languages = tokenizer.languages

    def choose(source: str | None, target: str | None) -> Tokenizer | None:
        codes = source or languages.default("source"), target or languages.default("target")
        if translates and (source or target) and codes[0] and codes[1] and _are_the_same(codes[0], codes[1], languages):
            return None
        if not languages.uses_prefixes and (reason := languages.chosen(source, target).why_unreliable(target)):
            raise InputError(f"{reason} (raw=True, or --raw, asks the model anyway)")
        return tokenizer.with_languages(source, target)

    return _for_sentences(sentences, tokenizer, choose, source_lang, target_lang, first_line)


def _are_the_same(source: str, target: str, languages: Languages) -> bool:
    """False for two scripts or regions of one language, and for a language that the model was trained to rewrite."""
    sources, targets = matching_codes(source, languages.sources), matching_codes(target, languages.targets)
    if sources and targets:
        return sources == targets and (sources[0], targets[0]) not in languages.directions
    return bool(matching_codes(source, [target]))


def _for_sentences(
    sentences: Sequence[str],
    tokenizer: Tokenizer,
    choose: Callable[[str | None, str | None], Choice],
    source_lang: Language,
    target_lang: Language,
    first_line: int,
) -> list[Choice | Tokenizer]:
    choose, as_written = functools.cache(choose), tokenizer.replace(languages=Languages())
    may_be_written = tokenizer.languages.target_tag == "text"
    needs_no_text = target_lang is not None or not may_be_written
    if needs_no_text and isinstance(source_lang, str | None) and isinstance(target_lang, str | None):
        choose(source_lang, target_lang)  # A wrong code is refused even if there is no sentence yet.

    def for_one(sentence: str, source: str | None, target: str | None) -> Choice | Tokenizer:
        tag = tokenizer.written_tag(sentence)
        if tag and target is not None:
            raise InputError(f"the source starts with {tag}, and target_lang would add a second tag; give only one")
        is_blank = may_be_written and target is None and not sentence.strip()
        return as_written if tag or is_blank else choose(source, target)

    choices = []
    codes = (_for_each(source_lang, "source_lang", sentences), _for_each(target_lang, "target_lang", sentences))
    for line, arguments in enumerate(zip(sentences, *codes, strict=True), first_line):
        try:
            choices.append(for_one(*arguments))
        except InputError as error:
            raise InputError(f"line {line}: {error}") from None
    return choices


def encode_each(texts: Sequence[str], tokenizers: Sequence[Tokenizer], *, target: bool = False) -> list[list[int]]:
    groups = collections.defaultdict(list)
    for index, tokenizer in enumerate(tokenizers):
        groups[tokenizer].append(index)
    rows: dict[int, list[int]] = {}
    for tokenizer, indices in groups.items():
        rows.update(zip(indices, tokenizer.encode_all([texts[index] for index in indices], target=target), strict=True))
    return [rows[index] for index in range(len(texts))]


def _for_each(language: Language, name: str, sentences: Sequence[str]) -> list[str | None]:
    if isinstance(language, str | None):
        return [language] * len(sentences)
    codes = list(as_iterable(language, name))
    if len(codes) != len(sentences):
        raise InputError(f"there are {len(sentences)} sentences, but {name} has {len(codes)} codes")
    if wrong := [code for code in codes if not isinstance(code, str | None)]:
        raise InputError(f"{name} must hold language codes, not {wrong[0]!r:.40}")
    return codes
