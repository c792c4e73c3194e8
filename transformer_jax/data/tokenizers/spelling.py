"""Finding the texts that a tokenizer does not pass on as they are written.

Each distinct word is encoded and decoded once, and compared with what comes back. That shows a loss whatever its cause:
an unknown id, a normaliser that drops a character, or a piece that the vocabulary lacks.
"""

import collections
import dataclasses
import functools
import itertools
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from transformer_jax.data.tokenizers.sentencepiece_models import SPACE
from transformer_jax.errors import InputError

if TYPE_CHECKING:
    from transformer_jax.data.tokenizers.base import BaseTokenizer

_TEXTS_A_CHUNK = 20_000
_MOST_WORDS_KEPT = 500_000
_MOST_NAMED = 10
_EXCERPT = 30


class Flaw(NamedTuple):
    """What goes wrong with a word.

    Attributes:
        lost: The characters that no id stands for.
        controls: What is read as the start, end, padding or unknown token.
        absent: The tokens that the model's table has no row for.
    """

    lost: Sequence[str]
    controls: Sequence[str]
    absent: Sequence[str]


@dataclasses.dataclass
class Tally:
    """The texts with one kind of flaw. `example` is from the first of them."""

    places: list[int] = dataclasses.field(default_factory=list)
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    example: str = ""

    def __bool__(self) -> bool:
        return bool(self.places)

    def __str__(self) -> str:
        """The characters or tokens, the commonest first."""
        return _some([ascii(item) if _is_invisible(item) else repr(item) for item, _ in self.counts.most_common()])

    def lines(self, numbers: Sequence[int]) -> str:
        return name_lines([numbers[place] for place in self.places])

    def add(self, place: int, text: str, word: str, items: Sequence[str]) -> None:
        if items and not self.places:
            start = max(0, text.find(word) + max(0, word.find(items[0])) - _EXCERPT)
            self.example = text[start : start + 2 * _EXCERPT]
        if items and self.places[-1:] != [place]:
            self.places.append(place)
        self.counts.update(items)


class Survey(NamedTuple):
    """A tally for each field of `Flaw`."""

    lost: Tally
    controls: Tally
    absent: Tally


def survey(texts: Iterable[str], tokenizer: "BaseTokenizer", *, target: bool) -> Survey:
    found = Survey(Tally(), Tally(), Tally())
    tokenizer = tokenizer if target else tokenizer.source_side
    numbered: Iterator[tuple[int, str]] = enumerate(texts)
    if tokenizer.spells_everything:  # But for the sign that SentencePiece writes for a space.
        numbered = ((place, text) for place, text in numbered if SPACE in text)
    for place, text, word, flaw in _flawed_words(numbered, tokenizer, target):
        for tally, items in zip(found, flaw, strict=True):
            tally.add(place, text, word, items)
    return found


@dataclasses.dataclass(frozen=True)
class Losses:
    """The places of the texts that lose characters or spell a control token, and a sentence on each kind of loss."""

    places: frozenset[int] = frozenset()
    findings: tuple[str, ...] = ()

    def __or__(self, other: "Losses") -> "Losses":
        return Losses(self.places | other.places, self.findings + other.findings)

    def __str__(self) -> str:
        return "; ".join(self.findings)


def find_losses(
    texts: Iterable[str], count: int, tokenizer: "BaseTokenizer", role: str, name: Callable[[int], str]
) -> Losses:
    """In `count` texts that a model will learn from, or be scored on. `name` locates one by its place."""
    found, findings = survey(texts, tokenizer, target=role != "source"), []

    def share(tally: Tally) -> str:
        return f"{len(tally.places):,} of {count:,} {role}s ({100 * len(tally.places) / count:.3g}%)"

    def first(tally: Tally) -> str:
        return f"as in {name(tally.places[0])}, {tally.example!r}"

    if found.absent:
        raise InputError(
            f"{found.absent} is past the model's vocabulary of {tokenizer.vocab_size}, and {share(found.absent)} "
            f"have it, {first(found.absent)}; take it out of the text"
        )
    if lost := found.lost:
        findings.append(f"{share(lost)} lose characters that the tokenizer cannot spell: {lost}, {first(lost)}")
    if controls := found.controls:
        findings.append(f"{share(controls)} have {controls}, which is read as a control token, {first(controls)}")
    return Losses(frozenset(lost.places + controls.places), tuple(findings))


def _flaws(words: list[str], tokenizer: "BaseTokenizer", target: bool) -> Iterator[Flaw]:
    unknown, special = tokenizer.unknown_id, tokenizer.special_ids
    # Some models pad with an ordinary piece.
    controls = {token: piece for token, piece in tokenizer.control_tokens.items() if token in {unknown, *special}}

    def decoded(ids: list[int]) -> str:
        return tokenizer._decode([token for token in ids if token != unknown], keep_special=True)

    @functools.cache
    def is_lost_anywhere(character: str) -> bool:
        return bool(
            _lost(character * 2, decoded(tokenizer._split([character * 2], target=target, add_special_tokens=False)[0]))
        )

    for word, ids in zip(words, tokenizer._split(words, target=target, add_special_tokens=False), strict=True):
        spelt = [controls[token] for token in ids if token in controls and controls[token] in word]
        unknown_piece = controls[unknown] if unknown is not None and unknown in ids else ""
        lost = _lost(word.replace(unknown_piece, ""), decoded(ids))
        if unknown_piece:
            # WordPiece gives up a whole word for one character, and an odd space is unknown to some.
            lost = [*filter(is_lost_anywhere, lost)] or lost or [*filter(str.isspace, word)]
        yield Flaw(lost, spelt, [tokenizer._piece(token) for token in ids if token >= tokenizer.vocab_size])


def name_lines(numbers: list[int]) -> str:
    numbers = sorted(set(numbers))
    return f"line{'s' * (len(numbers) > 1)} {_some(numbers)}"


def _flawed_words(
    texts: Iterator[tuple[int, str]], tokenizer: "BaseTokenizer", target: bool
) -> Iterator[tuple[int, str, str, Flaw]]:
    seen: set[str] = set()
    flawed: dict[str, Flaw] = {}
    while chunk := list(itertools.islice(texts, _TEXTS_A_CHUNK)):
        if len(seen) > _MOST_WORDS_KEPT:
            seen, flawed = set(), {}
        new = list(set(" ".join(text for _, text in chunk).split(" ")) - seen)
        seen.update(new)
        flawed |= {word: flaw for word, flaw in zip(new, _flaws(new, tokenizer, target), strict=True) if any(flaw)}
        for place, text in chunk if flawed else ():
            for word in filter(flawed.__contains__, text.split(" ")):
                yield place, text, word, flawed[word]


def _lost(word: str, decoded: str) -> list[str]:
    """Another letter case or compatibility form is no loss, but for numbers: 10² is not 102."""
    if word in decoded:
        return []
    missing = collections.Counter(unicodedata.normalize("NFC", word))
    missing -= collections.Counter(unicodedata.normalize("NFC", decoded))
    gone = collections.Counter(_folded(word)) - collections.Counter(_folded(decoded))
    return [
        character
        for character in missing
        if unicodedata.category(character) == "No" or gone.keys() & set(_folded(character))
    ]


def _folded(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def _is_invisible(item: str) -> bool:
    return unicodedata.category(item[0]) == "Mn"  # Alone, a combining mark would sit on the quote.


def _some(items: Sequence[object]) -> str:
    rest = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return ", ".join(map(str, items[:_MOST_NAMED])) + rest
