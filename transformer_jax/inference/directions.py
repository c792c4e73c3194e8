"""A tokenizer for each sentence's direction, so that one call can mix them."""

import collections
import functools
from collections.abc import Iterable, Sequence

from transformer_jax.data.tokenizers.arguments import each
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.data.tokenizers.languages import Languages
from transformer_jax.errors import InputError

Language = str | Iterable[str | None] | None  # One for all sentences, or one for each.


def tokenizers_for(
    sentences: Sequence[str],
    tokenizer: BaseTokenizer,
    source_lang: Language = None,
    target_lang: Language = None,
    first_line: int = 1,
) -> list[BaseTokenizer]:
    with_languages, as_written = functools.cache(tokenizer.with_languages), tokenizer.speaking(Languages())
    may_be_written = tokenizer.languages.target_tag == "text"
    needs_no_text = target_lang is not None or not may_be_written
    if needs_no_text and isinstance(source_lang, str | None) and isinstance(target_lang, str | None):
        with_languages(source_lang, target_lang)  # It is refused even if there is no sentence yet.

    def for_one(sentence: str, source: str | None, target: str | None) -> BaseTokenizer:
        tag = tokenizer.written_tag(sentence)
        if tag and target is not None:
            raise InputError(f"the source starts with {tag}, and target_lang would add a second tag; give only one")
        is_blank = may_be_written and target is None and not sentence.strip()
        return as_written if tag or is_blank else with_languages(source, target)

    found = []
    codes = (_for_each(source_lang, "source_lang", sentences), _for_each(target_lang, "target_lang", sentences))
    for line, arguments in enumerate(zip(sentences, *codes, strict=True), first_line):
        try:
            found.append(for_one(*arguments))
        except InputError as error:
            raise InputError(f"line {line}: {error}") from None
    return found


def encode_each(texts: Sequence[str], tokenizers: Sequence[BaseTokenizer], *, target: bool = False) -> list[list[int]]:
    places = collections.defaultdict(list)
    for place, tokenizer in enumerate(tokenizers):
        places[tokenizer].append(place)
    rows: dict[int, list[int]] = {}
    for tokenizer, own in places.items():
        rows.update(zip(own, tokenizer.encode_all([texts[place] for place in own], target=target), strict=True))
    return [rows[place] for place in range(len(texts))]


def _for_each(language: Language, name: str, sentences: Sequence[str]) -> list[str | None]:
    if isinstance(language, str | None):
        return [language] * len(sentences)
    codes = list(each(language, name))
    if len(codes) != len(sentences):
        raise InputError(f"there are {len(sentences)} sentences, but {name} has {len(codes)} codes")
    if wrong := [code for code in codes if not isinstance(code, str | None)]:
        raise InputError(f"{name} must hold language codes, not {wrong[0]!r:.40}")
    return codes
