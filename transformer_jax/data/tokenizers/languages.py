"""A model's languages and their tags, and matching a user's code to the model's: `de` is `deu_Latn` in NLLB."""

import dataclasses
import difflib
import functools
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import langcodes

from transformer_jax.data.arguments import as_text, with_tuples
from transformer_jax.data.tokenizers.vocabulary import Vocabulary
from transformer_jax.errors import InputError

Side = Literal["source", "target"]

CODE = r"\w+(-\w+)*"
MARIAN_TAG = ">>{}<<"  # The models that we train use it too, so that transformers can read them.
_MOST_NAMED = 10
_ANY_REGION = "XX"  # As in mBART's en_XX.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Languages:
    """
    Attributes:
        tag: The token for a language, with `{}` for its code. Empty if the model has no language tags.
        source_tag: Where the source language's tag goes: "first" in the source, or "last", after its end token.
        target_tag: Where the target language's tag goes: "forced" as the first output token, as the decoder's "start"
            token, first in the "source" ids, or in the source's "text", where a user may also write it.
        sources, targets: The codes of each side. A side with no codes takes any language.
        source, target: The chosen codes; in a saved model, the defaults.
        directions: The (source, target) pairs that the model was trained on, if they are known.
        prefixes: (source, target, source prefix) for each direction that is chosen by a prefix, as in T5.
    """

    tag: str = ""
    source_tag: Literal["first", "last"] | None = None
    target_tag: Literal["forced", "start", "source", "text"] | None = None
    sources: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    source: str | None = None
    target: str | None = None
    directions: tuple[tuple[str, str], ...] = ()
    prefixes: tuple[tuple[str, str, str], ...] = ()

    @property
    def tags(self) -> list[str]:
        codes = (*(self.sources if self.source_tag else ()), *(self.targets if self.target_tag else ()))
        return [self.tag.format(code) for code in dict.fromkeys(codes)]

    @property
    def convention(self) -> tuple:
        return self.tag, self.source_tag, self.target_tag

    def known(self, side: Side) -> tuple[str, ...]:
        return self.sources if side == "source" else self.targets

    def default(self, side: Side) -> str | None:
        known = self.known(side)
        return getattr(self, side) or (known[0] if len(known) == 1 else None)

    def find(self, side: Side, code: str | None) -> str | None:
        """The model's code for a user's code, or the default for None. None if the side takes any language."""
        if not (known := self.known(side)):
            return None
        if code is None:
            if default := self.default(side):
                return default
            raise InputError(
                f"the model has several {side} languages, so set {side}_lang (--{side}-lang) to one: "
                f"{format_codes(known)}"
            )
        matches = matching_codes(as_text(code, f"{side}_lang").strip(), known)
        if not matches:
            raise InputError(f"the model has no {side} language {code!r:.40}; {suggest_codes(code, known)}")
        if len(matches) > 1:
            raise InputError(f"{side}_lang {code!r} fits {' and '.join(matches)}; choose one")
        return matches[0]

    def chosen(self, source_lang: str | None, target_lang: str | None) -> "Languages":
        source, target = self.find("source", source_lang), self.find("target", target_lang)
        return dataclasses.replace(self, source=source, target=target)

    @property
    def tag_in_text(self) -> str:
        """The chosen target's tag, if it goes before the source's text."""
        return self.tag.format(self.target) if self.target_tag == "text" and self.target else ""

    def tag_id(self, side: Side, vocabulary: Vocabulary) -> int:
        """The id of the chosen language's tag."""
        tag = self.tag.format(self.find(side, None))
        if (token := vocabulary.id_of(tag)) is None:
            raise InputError(f"the tokenizer has no token {tag} for its {side} language")
        return token

    def frame(self, vocabulary: Vocabulary, target: bool) -> tuple[list[int], list[int]] | None:
        """The ids before and after a source or a target, if a language tag is among them."""
        if self.target_tag in (None, "text") or (target and self.target_tag == "source"):
            return None
        end = [vocabulary.eos_id]
        if target or self.target_tag == "source":
            tag = [self.tag_id("target", vocabulary)]
            return [] if self.target_tag == "start" else tag, end
        tag = [self.tag_id("source", vocabulary)]
        return (tag, end) if self.source_tag == "first" else ([], end + tag)

    def written_tag(self, text: str) -> str | None:
        """The tag that a user has put at the start of a source."""
        pattern = re.escape(self.tag).replace(re.escape("{}"), f"({CODE})")
        match = re.match(pattern, text) if self.target_tag == "text" else None
        return match[0] if match and match[1] in self.targets else None

    def why_unreliable(self, target_lang: str | None) -> str | None:
        """For the result of `chosen`: why the output may be in another language than the caller asked for."""
        if target_lang is not None and self.target is None:
            return "the model has no stored target language, so target_lang cannot choose one; leave it out"
        if self.directions and (self.source, self.target) not in self.directions:
            trained = format_codes([f"{source} to {target}" for source, target in self.directions])
            return f"the model was not trained on {self.source} to {self.target}, only on {trained}"
        return None

    @property
    def uses_prefixes(self) -> bool:
        return bool(self.prefixes) and not self.targets

    def prefixed_directions(self, source_prefix: str) -> dict[tuple[str, str], str]:
        """The prefix of each direction on offer. A source prefix that is already set leaves only its direction."""
        entries = self.prefixes if self.uses_prefixes else ()
        return {(source, target): prefix for source, target, prefix in entries if source_prefix in ("", prefix)}

    def prefix_for(self, source_lang: str | None, target_lang: str, source_prefix: str) -> str:
        offered, target_lang = self.prefixed_directions(source_prefix), as_text(target_lang, "target_lang")
        for (source, target), prefix in offered.items():
            if is_same_language(target, target_lang) and is_same_language(source, source_lang or source):
                return prefix
        asked = f"{source_lang} to {target_lang}" if source_lang else f"into {target_lang}"
        if source_prefix:
            raise InputError(f"the source prefix {source_prefix!r} is not for translating {asked}; give only one")
        names = format_codes([f"{source} to {target}" for source, target in offered])
        raise InputError(f"the model does not translate {asked}, only {names}; for another task, set source_prefix")

    def to_json(self) -> dict:
        # Empty `prefixes` are left out, to keep the fingerprints of tokenizers that were saved without the entry.
        return {name: value for name, value in vars(self).items() if value or name != "prefixes"}

    @classmethod
    def from_json(cls, fields: dict) -> "Languages":
        return cls(**{name: with_tuples(value) for name, value in fields.items()})


class _Subtags(NamedTuple):
    language: str
    script: str | None
    region: str | None
    variants: tuple[str, ...]


def matching_codes(code: str, known: Sequence[str]) -> list[str]:
    """The `known` codes that `code` can mean. A match in spelling, or in every subtag, excludes looser matches."""
    asked = _subtags(code)
    tiers = (
        [other for other in known if other == code],
        [other for other in known if _folded(other) == _folded(code)],
        [other for other in known if _subtags(other) == asked],
        [other for other in known if _fits(asked, _subtags(other))],
    )
    return next(filter(None, tiers), [])


def is_same_language(code: str, other: str) -> bool:
    """Ignores scripts and regions."""
    return _subtags(code).language == _subtags(other).language


def suggest_codes(code: str, known: Sequence[str]) -> str:
    """The part of an error message that names the codes which the user may have meant."""
    by_folded = {_folded(other): other for other in known}
    similar = [by_folded[other] for other in difflib.get_close_matches(_folded(code), by_folded, _MOST_NAMED // 2, 0.3)]
    nearest = dict.fromkeys([*(other for other in known if is_same_language(other, code)), *similar])
    return (
        f"the nearest are {', '.join(nearest)}"
        if nearest and len(known) > _MOST_NAMED
        else f"it has {format_codes(known)}"
    )


def format_codes(codes: Sequence[str]) -> str:
    return ", ".join(codes[:_MOST_NAMED]) + f" and {len(codes) - _MOST_NAMED} more" * (len(codes) > _MOST_NAMED)


def shortest_code(code: str, known: Sequence[str]) -> str:
    """The shortest standard code that matches only `code` among the `known` codes."""
    language, script, *_ = _subtags(code)
    return next((short for short in (language, f"{language}-{script}") if matching_codes(short, known) == [code]), code)


def code_like(example: str, code: str) -> str:
    """`code` with a script or a region, as `example` has. As a tag, a bare code would match inside words."""
    if len(parts := re.split("[_-]", code)) > 1:
        return "_".join(parts)
    return f"{code}_{_usual_script(_subtags(code))}" if _subtags(example).script else f"{code}_{_ANY_REGION}"


def _folded(code: str) -> str:
    return code.lower().replace("_", "-")


@functools.lru_cache(maxsize=4096)
def _subtags(code: str) -> _Subtags:
    language, *rest = _folded(code).split("-")
    script = next((part for part in rest if len(part) == 4), None)
    region = next((part for part in rest if len(part) == 2), None)
    variants = tuple(part for part in rest if part not in (script, region))
    if re.fullmatch("[a-z]{2,3}", language):  # Standard Arabic, arb, is what people mean by ar.
        language = str(langcodes.Language.get(language).prefer_macrolanguage())
    region = region.upper() if region and region.upper() != _ANY_REGION else None
    return _Subtags(language, script and script.title(), region, variants)


def _fits(asked: _Subtags, other: _Subtags) -> bool:
    if (asked.language, asked.variants) != (other.language, other.variants):
        return False
    if asked.region and other.region and asked.region != other.region:
        return False
    return not (asked.script or asked.region) or _usual_script(asked) == _usual_script(other)


def _usual_script(parts: _Subtags) -> str:
    """For example, Hant for `zh-TW`."""
    return parts.script or langcodes.Language.make(parts.language, territory=parts.region).maximize().script or "Zyyy"
