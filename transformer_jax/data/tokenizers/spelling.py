"""Finding the texts that do not survive a round trip through a tokenizer.

Each distinct word is encoded and decoded once, and compared with what comes back. That shows a loss whatever its cause:
an unknown id, a normalizer that drops a character, or a piece that the vocabulary lacks.
"""

import collections
import dataclasses
import functools
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from transformer_jax.data.readers.text import in_chunks
from transformer_jax.data.tokenizers.vocabulary import SPACE
from transformer_jax.errors import InputError

if TYPE_CHECKING:
    from transformer_jax.data.tokenizers.tokenizer import Tokenizer

_MAX_CACHED_WORDS = 500_000
_MOST_NAMED = 10
_EXCERPT = 30


class Flaw(NamedTuple):
    """What goes wrong with a word.

    Attributes:
        lost: The characters that no id stands for.
        controls: What is read as the start, end, padding or unknown token.
        absent: The tokens that the model has no embeddings for.
    """

    lost: Sequence[str]
    controls: Sequence[str]
    absent: Sequence[str]


@dataclasses.dataclass
class Tally:
    """The texts with one kind of flaw. `example` is from the first of them."""

    indices: list[int] = dataclasses.field(default_factory=list)
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    example: str = ""

    def __bool__(self) -> bool:
        return bool(self.indices)

    def __str__(self) -> str:
        """The characters or tokens, the commonest first."""
        return _abridged([ascii(item) if _is_invisible(item) else repr(item) for item, _ in self.counts.most_common()])

    def lines(self, numbers: Sequence[int]) -> str:
        return name_lines([numbers[index] for index in self.indices])

    def add(self, index: int, text: str, word: str, items: Sequence[str]) -> None:
        if items and not self.indices:
            start = max(0, text.find(word) + max(0, word.find(items[0])) - _EXCERPT)
            self.example = text[start : start + 2 * _EXCERPT]
        if items and self.indices[-1:] != [index]:
            self.indices.append(index)
        self.counts.update(items)


class SpellingReport(NamedTuple):
    """A tally for each field of `Flaw`."""

    lost: Tally
    controls: Tally
    absent: Tally


def check_spelling(texts: Iterable[str], tokenizer: "Tokenizer", *, target: bool) -> SpellingReport:
    report = SpellingReport(Tally(), Tally(), Tally())
    tokenizer = tokenizer if target else tokenizer.source_side
    numbered: Iterator[tuple[int, str]] = enumerate(texts)
    if tokenizer.target.is_lossless:  # Except for the sign that SentencePiece writes for a space.
        numbered = ((index, text) for index, text in numbered if SPACE in text)
    for index, text, word, flaw in _flawed_words(numbered, tokenizer, target):
        for tally, items in zip(report, flaw, strict=True):
            tally.add(index, text, word, items)
    return report


@dataclasses.dataclass(frozen=True)
class Losses:
    """The indices of the texts that lose characters or spell a control token, and a sentence on each kind of loss."""

    places: frozenset[int] = frozenset()
    findings: tuple[str, ...] = ()

    def __or__(self, other: "Losses") -> "Losses":
        return Losses(self.places | other.places, self.findings + other.findings)

    def __str__(self) -> str:
        return "; ".join(self.findings)


def find_losses(
    texts: Iterable[str], count: int, tokenizer: "Tokenizer", role: str, name: Callable[[int], str]
) -> Losses:
    """Checks `count` texts that a model will be trained or scored on. `name` describes a text, given its index."""
    report, findings = check_spelling(texts, tokenizer, target=role != "source"), []

    def share(tally: Tally) -> str:
        return f"{len(tally.indices):,} of {count:,} {role}s ({100 * len(tally.indices) / count:.3g}%)"

    def first(tally: Tally) -> str:
        return f"as in {name(tally.indices[0])}, {tally.example!r}"

    if report.absent:
        raise InputError(
            f"{report.absent} is past the model's vocabulary of {tokenizer.vocab_size}, and {share(report.absent)} "
            f"have it, {first(report.absent)}; take it out of the text"
        )
    if lost := report.lost:
        findings.append(f"{share(lost)} lose characters that the tokenizer cannot spell: {lost}, {first(lost)}")
    if controls := report.controls:
        findings.append(f"{share(controls)} have {controls}, which is read as a control token, {first(controls)}")
    return Losses(frozenset(lost.indices + controls.indices), tuple(findings))


def _flaws(words: list[str], tokenizer: "Tokenizer", target: bool) -> Iterator[Flaw]:
    vocabulary = tokenizer.target if target else tokenizer.source
    unknown, special = vocabulary.unknown_id, vocabulary.special_ids
    # Some models pad with an ordinary piece.
    controls = {token: piece for token, piece in tokenizer.control_tokens.items() if token in {unknown, *special}}
    # A chat model's texts are meant to contain its end token and the tokens of its template.
    template = str(vocabulary.settings.get("chat_template", ""))
    expected = {token for token, piece in controls.items() if piece in template or token == tokenizer.eos_id}
    unexpected = controls.keys() - expected if template else controls.keys()

    def decoded(ids: list[int]) -> str:
        return vocabulary.decode([token for token in ids if token != unknown], keep_special_tokens=True)

    @functools.cache
    def is_lost_anywhere(character: str) -> bool:
        return bool(_lost(character * 2, decoded(vocabulary.encode([character * 2])[0])))

    for word, ids in zip(words, vocabulary.encode(words), strict=True):
        spelt = [controls[token] for token in ids if token in unexpected and controls[token] in word]
        unknown_piece = controls[unknown] if unknown is not None and unknown in ids else ""
        lost = _lost(word.replace(unknown_piece, ""), decoded(ids))
        if unknown_piece:
            # WordPiece gives up a whole word for one character, and some vocabularies lack the rarer spaces.
            lost = [*filter(is_lost_anywhere, lost)] or lost or [*filter(str.isspace, word)]
        yield Flaw(lost, spelt, [vocabulary.piece(token) for token in ids if token >= tokenizer.vocab_size])


def name_lines(numbers: list[int]) -> str:
    numbers = sorted(set(numbers))
    return f"line{'s' * (len(numbers) > 1)} {_abridged(numbers)}"


def _flawed_words(
    texts: Iterator[tuple[int, str]], tokenizer: "Tokenizer", target: bool
) -> Iterator[tuple[int, str, str, Flaw]]:
    seen: set[str] = set()
    flawed: dict[str, Flaw] = {}
    for chunk in in_chunks(texts, lambda numbered: len(numbered[1])):
        if len(seen) > _MAX_CACHED_WORDS:
            seen, flawed = set(), {}
        new = list(set(" ".join(text for _, text in chunk).split(" ")) - seen)
        seen.update(new)
        flawed |= {word: flaw for word, flaw in zip(new, _flaws(new, tokenizer, target), strict=True) if any(flaw)}
        for index, text in chunk if flawed else ():
            for word in filter(flawed.__contains__, text.split(" ")):
                yield index, text, word, flawed[word]


def _lost(word: str, decoded: str) -> list[str]:
    """Another letter case or compatibility form is no loss, except in numbers: 10² is not 102."""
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


def _abridged(items: Sequence[object]) -> str:
    rest = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return ", ".join(map(str, items[:_MOST_NAMED])) + rest
