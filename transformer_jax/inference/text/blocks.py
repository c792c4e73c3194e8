"""A run of text as words, among which some things are carried through untranslated."""

import dataclasses
from typing import NamedTuple

from transformer_jax.inference.text.words import word_spans


class Word(NamedTuple):
    """A word or a mark of punctuation, with the white space before it.

    Attributes:
        start: Its place in a plain source.
        is_kept: It is never translated: a placeholder, or markup that stands alone.
        is_markup: It is written as it is, and not escaped.
        is_spoken: It has a part in the sentence, which an image or a comment lacks.
        is_joined: It goes on with the kept word before it, from which a tag parts it.
    """

    gap: str
    text: str
    start: int = 0
    is_kept: bool = False
    is_markup: bool = False
    is_spoken: bool = True
    is_joined: bool = False


@dataclasses.dataclass
class Element:
    """An inline element around the words from `first` up to `last`."""

    opening: str
    first: int
    closing: str = ""
    last: int = 0
    children: list["Element"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Block:
    """`end` is the white space after the last word. In a block that is `wrapped`, a line break is only a space."""

    wrapped: bool = False
    words: list[Word] = dataclasses.field(default_factory=list)
    elements: list[Element] = dataclasses.field(default_factory=list)
    end: str = ""

    def add_text(self, text: str, kept: list[tuple[int, int]], offset: int = 0) -> None:
        """A `kept` span may begin before the text, or end after it."""
        done = 0
        for start, end, is_kept in spans_around(text, [(max(0, start), min(end, len(text))) for start, end in kept]):
            self.end += text[done:start]
            self.add(Word("", text[start:end], offset + start, is_kept, is_joined=not start and goes_on(kept)))
            done = end
        self.end += text[done:]

    def add(self, word: Word) -> None:
        self.words.append(word._replace(gap=self.end))
        self.end = ""


def goes_on(kept: list[tuple[int, int]]) -> bool:
    """Whether the first of a text's kept spans has begun before it."""
    return bool(kept) and kept[0][0] < 0


def spans_around(text: str, kept: list[tuple[int, int]]) -> list[tuple[int, int, bool]]:
    """The `kept` spans and those of the words between them, each with whether it is kept."""
    spans, done = [], 0
    for start, end in [*kept, (len(text), len(text))]:
        spans += [(done + first, done + last, False) for first, last in word_spans(text[done:start])]
        spans.append((start, end, True))
        done = end
    return spans[:-1]


def has_letters(words: list[Word]) -> bool:
    return any(character.isalpha() for word in words if not word.is_kept for character in word.text)
