"""Errors in an output that can be detected without knowing its language: changed numbers, loops and copies."""

import itertools
import unicodedata
from collections.abc import Callable, Hashable, Sequence

import regex

from transformer_jax.inference.text.words import Span

# A time of day may change its digits, as 5.30 pm does to 17:30.
_NUMBER = regex.compile(
    r"\d\d?(?::\d\d|\.\d\d(?= ?[ap]\.?m\b))|(?P<number>\d++(?:[.,'\u066b\u066c]\d++|(?<!\d{4})\s\d{3}\b)*+)", regex.I
)
_SEPARATOR = r"(?:[.,] ?|['\u2019\s:/\-\u066b\u066c])?"
_TEN_THOUSANDS = regex.compile("[万萬亿億만억]")
_CHAIN = regex.compile(r"\+?\d++(?:[.,'\u066b\u066c:/\-\s]\d++)*+")
_LOWER_CASE_WORD = regex.compile(r"\b\p{Ll}{2,}\b")
_DIGIT = regex.compile(r"\d")
_CASED_WORD = regex.compile(r"\p{Lu}++")
_UNCASED_LETTER = regex.compile(r"\p{Lo}")


def lost_numbers(source: str, output: str) -> list[Span]:
    """The source's numbers of three or more digits that the output lacks, whatever their separators and script."""
    if not _DIGIT.search(source):
        return []
    is_regrouped = bool(_TEN_THOUSANDS.search(source + output))  # 120,000 is 12万.
    written, lost = _DIGIT.sub(_as_ascii, _TEN_THOUSANDS.sub("", output)), list[Span]()
    for match in _NUMBER.finditer(source):
        digits = "".join(map(_as_ascii, _DIGIT.finditer(match["number"] or "")))
        wanted, zeros = (digits.rstrip("0") or "0", "0*") if is_regrouped else (digits, "")
        if len(digits) >= 3:
            # Nor may it be a group of a longer number, as 250 is of 1,250.
            before, after = (
                (r"(?<!\d|\d[.,])", r"(?!\d|[.,]\d{3})") if len(digits) == 3 and not zeros else (r"(?<!\d)", r"(?!\d)")
            )
            written, count = regex.subn(before + _SEPARATOR.join(wanted) + zeros + after, "#", written, count=1)
            lost += [match.span()] * (not count)
    return lost


def with_their_groups(text: str, numbers: list[Span]) -> list[Span]:
    """Widens each number to the digit groups that are joined to it, as in a date or a telephone number."""
    chains = (match.span() for match in _CHAIN.finditer(text))
    return [(start, end) for start, end in chains if any(start < last and first < end for first, last in numbers)]


def is_a_copy(source: str, output: str) -> bool:
    """Names may well stay as they are, so the source must have a word in lower case."""
    return source == output and source.count(" ") >= 2 and bool(_LOWER_CASE_WORD.search(source))


def is_a_loop(output: Sequence[Hashable], source: Callable[[], Sequence[Hashable]]) -> bool:
    """Whether the output repeats a phrase more often than the source, whose tokens are computed only if needed."""
    count = repetitions(output)
    return count > 0 and count > 1 + repetitions(source())


def repetitions(ids: Sequence[Hashable]) -> int:
    """How often in a row a phrase occurs, if that is 3 times or more; or a single token, if 5 times. Otherwise 0."""
    most = 0
    for size in range(1, len(ids) // 3 + 1 if len(set(ids)) <= len(ids) - 4 else 0):
        runs = itertools.groupby(first == second for first, second in zip(ids, ids[size:], strict=False))
        count = 1 + max((len(list(run)) for is_equal, run in runs if is_equal), default=0) // size
        most = max(most, count * (count >= (5 if size == 1 else 3)))
    return most


def is_all_capitals(text: str) -> bool:
    """Fewer than three words may well be abbreviations."""
    return text.isupper() and len(_CASED_WORD.findall(text)) >= 3 and not _UNCASED_LETTER.search(text)


def _as_ascii(digit: regex.Match) -> str:
    return str(unicodedata.decimal(digit[0], 0))
