"""What `protect` finds in a text, and what the model sees in its place."""

import itertools
from collections.abc import Iterator

import regex

from transformer_jax.inference.text.words import UNSPACED_OR_ITS_PUNCTUATION

_IN_BRACES = r"[^{}\n]"
_IN_AN_ADDRESS = rf"[^\s<>\"{{}}()“”„«»{UNSPACED_OR_ITS_PUNCTUATION}]"
_IN_A_NAME = rf"[\w--{UNSPACED_OR_ITS_PUNCTUATION}]"
_ARGUMENTS = (
    rf"[$%#]?\{{(?:{_IN_BRACES}|\{{(?:{_IN_BRACES}|\{{{_IN_BRACES}*+\}})*+\}})*+\}}",
    r"%[A-Z][A-Z_]++%",
    # In "50%off" and "5 %-Grenze", the sign is a per cent.
    r"(?!(?<=\d)%[A-Za-z']{2}|(?<=\d\s?)%-\p{L})%(?:\d+\$|\(\w++\))?[\-+#']*+(?:\*|\d*+)(?:\.(?:\*|\d+))?"
    r"(?:hh?|ll?|z)?(?:[sdiuxXfeEgGcr@%]|[SoFaACp](?![A-Za-z]))",
)
_ADDRESSES = (
    # A URL has its own brackets and placeholders, but not the sentence's punctuation.
    r"(?<![A-Za-z0-9])(?i:[a-z][a-z0-9+]{1,15}://|www\.|mailto:)"
    rf"(?:{_IN_AN_ADDRESS}|\({_IN_AN_ADDRESS}*+\)|\{{\w*+\}}|(?<=[/=])\w++)+(?<![.,;:!?'\]\u0964\u2019])",
    rf"(?<![{_IN_A_NAME}.+\-])[{_IN_A_NAME}.+\-]++@[{_IN_A_NAME}\-]++(?:\.[{_IN_A_NAME}\-]++)+",
    r"(?<![\d.])\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?(?!\.?\d)",
)
_OF_QT = r"(?<!\d)%\d++"
PLACEHOLDER = regex.compile("|".join([*_ADDRESSES, *_ARGUMENTS, _OF_QT]), regex.V1)
# The other kinds can be running text: German writes 1.250.000.000, and Turkish %50.
ARGUMENT = regex.compile("|".join(_ARGUMENTS), regex.V1)
TAKEN_IN_ORDER = regex.compile(r"%(?![%{(]|\d+\$|\d+$|[A-Z_]+%).+|\{(?:[:!].*)?\}")

# Each kind is tried if a model has not copied the one before. Most copy a code, and nearly all a number.
STAND_INS = ("X{}", "{}")
_A_NUMBER = regex.compile(r"%.*[diuf]|.*\{\W*(?:n|count|num|number|total|amount)\b.*")


def protected_spans(text: str, protect: bool) -> list[tuple[int, int]]:
    return [found.span() for found in PLACEHOLDER.finditer(text)] if protect else []


def stand_ins(kept: list[str], sentence: str, attempt: int) -> list[str]:
    """For what is `kept` in a sentence. A number stands for a number, so that the words around it agree with it."""
    numbers: Iterator[int] = (n for n in itertools.count(12) if n % 10 and str(n) not in sentence)
    return [STAND_INS[attempt ^ bool(_A_NUMBER.fullmatch(text))].format(next(numbers)) for text in kept]


def find_once(stand_in: str, output: str) -> tuple[int, int] | None:
    """A model may change its letter case, or put a space inside it."""
    found = regex.findall(rf"\d*{stand_in.lstrip('X')}\d*", output)
    pattern = rf"(?<!\d){stand_in.replace('X', '[Xx] ?')}(?!\d|[.,]\d)"
    match = regex.search(pattern, output) if found.count(stand_in.lstrip("X")) == 1 else None
    return match.span() if match else None
