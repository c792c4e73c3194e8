"""From the languages of a run's corpora to those of its model, and to a tokenizer for each corpus."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from transformer_jax.data.readers.corpus import Corpus
from transformer_jax.data.tokenizers import language_codes
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.data.tokenizers.languages import OWN_TAG, Languages, Side
from transformer_jax.errors import InputError
from transformer_jax.progress import log

_SIDES: tuple[Side, Side] = ("source", "target")
_MEND = "tokenizer.extend=true adds"


def count_tags(corpora: Sequence[Corpus]) -> int:
    """How many a new tokenizer gets. One target language needs none."""
    targets = {corpus.direction[1] for corpus in corpora}
    return len(targets) if len(targets) > 1 else 0


def with_languages_of(corpora: Sequence[Corpus], tokenizer: BaseTokenizer, may_add_tags: bool) -> BaseTokenizer:
    """A side on which the corpora have one language gets it as its default."""
    old = languages = tokenizer.languages
    found: list[list[Any]] = []
    for number, side in enumerate(_SIDES):
        asked = [corpus.direction[number] for corpus in corpora]
        if any(asked) and not all(asked):
            raise InputError(f"{corpora[asked.index(None)].name} has no {side}_lang; set it on every corpus, or none")
        if not any(asked) or (old.tag and not old.known(side)):
            continue
        own = {code: _own_code(code, side, old, may_add_tags) for code in asked if code}
        found.append([own[code] for code in asked if code])
        languages = _with_codes(languages, side, list(dict.fromkeys(own.values())))
        if renamed := [f"{code} is {name}" for code, name in own.items() if code != name]:
            log.info("In the %s, %s", side, ", ".join(renamed))
    if not old.tag and len(languages.targets) > 1:
        if not may_add_tags:
            raise InputError(f"the model has no tags that could tell it several target languages apart; {_MEND} them")
        place: Any = "text" if tokenizer.is_pretrained else "source"
        languages = dataclasses.replace(languages, tag=OWN_TAG, target_tag=place)
    if len(found) == len(_SIDES) and (old.directions or not old.tag):
        trained = dict.fromkeys([*(old.directions if old.tag else ()), *zip(*found, strict=True)])
        languages = dataclasses.replace(languages, directions=tuple(trained))  # type: ignore[arg-type]
    elif found:
        languages = dataclasses.replace(languages, directions=())
    if new := [tag for tag in languages.tags if tokenizer.source_side.id_of(tag) is None]:
        tokenizer = tokenizer.with_tokens((), new)
    return tokenizer.speaking(languages)


def with_only_its_prefix(tokenizer: BaseTokenizer, prefix: str | None) -> BaseTokenizer:
    """A T5 that is fine-tuned for one task no longer offers the directions of its other prefixes."""
    prefix = tokenizer.source_prefix if prefix is None else prefix.strip()
    kept = tuple(entry for entry in tokenizer.languages.prefixes if entry[2] == prefix)
    return tokenizer.speaking(dataclasses.replace(tokenizer.languages, prefixes=kept))


def tokenizer_for(corpus: Corpus, tokenizer: BaseTokenizer) -> BaseTokenizer:
    """A corpus whose sources have their tags already is taken as it is written."""
    tag = tokenizer.written_tag(corpus.first[0])
    try:
        if tag and corpus.direction[1]:
            raise InputError(f"its sources start with {tag}, and target_lang would add a second tag; give only one")
        return tokenizer.speaking(Languages()) if tag else tokenizer.with_languages(*corpus.direction)
    except InputError as error:
        raise InputError(f"{corpus.name}: {error}") from None


def _own_code(code: str, side: Side, languages: Languages, may_add_tags: bool) -> str:
    if not languages.tag:
        return code
    if language_codes.fitting(code, known := languages.known(side)):
        return languages.find(side, code) or code
    if getattr(languages, f"{side}_tag") and not may_add_tags:
        near = language_codes.near(code, known)
        raise InputError(f"the model has no {side} language {code!r}; {near}; {_MEND} it")
    return language_codes.in_the_form_of(known[0], code) if languages.tag == "{}" else code


def _with_codes(languages: Languages, side: Side, codes: list[str]) -> Languages:
    """Names without tags give way to the new ones. A tag that stands on both sides serves both."""
    changes: dict[str, Any] = {side: codes[0] if len(codes) == 1 else None}
    for own in _SIDES if languages.source_tag else (side,):
        changes[f"{own}s"] = tuple(dict.fromkeys([*(languages.known(own) if languages.tag else ()), *codes]))
    return dataclasses.replace(languages, **changes)
