"""Which of a model's language codes a user's code means: `de` is `deu_Latn` in NLLB and `de_DE` in mBART."""

import difflib
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import langcodes

CODE = r"\w+(-\w+)*"
_MOST_NAMED = 10
_ANY_REGION = "XX"  # mBART's.


class _Parts(NamedTuple):
    language: str
    script: str | None
    region: str | None
    variants: tuple[str, ...]


def fitting(code: str, known: Sequence[str]) -> list[str]:
    """Those of `known` that `code` can mean. One that is spelt the same, or that says just as much, comes alone."""
    asked = _parts(code)
    tiers = (
        [own for own in known if own == code],
        [own for own in known if _folded(own) == _folded(code)],
        [own for own in known if _parts(own) == asked],
        [own for own in known if _fits(asked, _parts(own))],
    )
    return next(filter(None, tiers), [])


def is_same_language(code: str, other: str) -> bool:
    """Whatever their scripts and regions."""
    return _parts(code).language == _parts(other).language


def near(code: str, known: Sequence[str]) -> str:
    """Words that name the languages which a user who wrote `code` may want."""
    by_folded = {_folded(own): own for own in known}
    similar = [by_folded[own] for own in difflib.get_close_matches(_folded(code), by_folded, _MOST_NAMED // 2, 0.3)]
    found = dict.fromkeys([*(own for own in known if is_same_language(own, code)), *similar])
    return f"the nearest are {', '.join(found)}" if found and len(known) > _MOST_NAMED else f"it has {listed(known)}"


def listed(codes: Sequence[str]) -> str:
    return ", ".join(codes[:_MOST_NAMED]) + f" and {len(codes) - _MOST_NAMED} more" * (len(codes) > _MOST_NAMED)


def shortest(own: str, known: Sequence[str]) -> str:
    """The shortest usual code that means `own`, and no other of `known`."""
    language, script, *_ = _parts(own)
    return next((code for code in (language, f"{language}-{script}") if fitting(code, known) == [own]), own)


def in_the_form_of(example: str, code: str) -> str:
    """`code` with a script or a region, as `example` has. A bare code as a tag would be found inside words."""
    if len(parts := re.split("[_-]", code)) > 1:
        return "_".join(parts)
    return f"{code}_{_usual_script(_parts(code))}" if _parts(example).script else f"{code}_{_ANY_REGION}"


def _folded(code: str) -> str:
    return code.lower().replace("_", "-")


@functools.lru_cache(maxsize=4096)
def _parts(code: str) -> _Parts:
    language, *rest = _folded(code).split("-")
    script = next((part for part in rest if len(part) == 4), None)
    region = next((part for part in rest if len(part) == 2), None)
    variants = tuple(part for part in rest if part not in (script, region))
    if re.fullmatch("[a-z]{2,3}", language):  # Standard Arabic, arb, is what people mean by ar.
        language = str(langcodes.Language.get(language).prefer_macrolanguage())
    region = region.upper() if region and region.upper() != _ANY_REGION else None
    return _Parts(language, script and script.title(), region, variants)


def _fits(asked: _Parts, own: _Parts) -> bool:
    if (asked.language, asked.variants) != (own.language, own.variants):
        return False
    if asked.region and own.region and asked.region != own.region:
        return False
    return not (asked.script or asked.region) or _usual_script(asked) == _usual_script(own)


def _usual_script(parts: _Parts) -> str:
    """So `zh-TW` is written in Hant."""
    return parts.script or langcodes.Language.make(parts.language, territory=parts.region).maximize().script or "Zyyy"
