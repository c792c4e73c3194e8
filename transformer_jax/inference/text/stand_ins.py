"""The one mechanism that carries text past the model: it reads a stand-in, and the text takes that one's place.

A span with no stand-in is hidden from the model, and then put back between the words that its neighbours became.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import regex

from transformer_jax.inference.text.alignment import Pair
from transformer_jax.inference.text.blocks import OBJECT, POSITIONAL, Kept
from transformer_jax.inference.text.checks import is_all_capitals
from transformer_jax.inference.text.placeholders import ARGUMENT
from transformer_jax.inference.text.segments import Segment, merged
from transformer_jax.inference.text.words import LETTER, UNSPACED_OR_ITS_PUNCTUATION, word_spans
from transformer_jax.inference.translation import Span, Translation

# Each kind is tried if a model has not copied the one before. Most copy a code, and nearly all a number.
_KINDS = ("X{}", "{}")
NO_STAND_INS = len(_KINDS)  # The last resort, which cannot fail.
_A_NUMBER = regex.compile(r"%.*[diuf]|.*\{\W*(?:n|count|num|number|total|amount)\b.*|\W?[\p{N}.,]+|#")
_UNSPACED = regex.compile(UNSPACED_OR_ITS_PUNCTUATION, regex.V1)
_INSIDE_A_WORD = regex.compile(rf"\p{{P}}?{LETTER}", regex.V1)
_SPACES = dict.fromkeys(map(ord, "\n\r\t\xa0\u202f"), " ")
_AROUND_A_NO_BREAK_SPACE = regex.compile(r"(?<!\S)(\S+)([\xa0\u202f])(?=(\w+))")


class Piece(NamedTuple):
    """A word or more of an output, after the white space `gap`. `links` are its shares in the block's spans `sources`.

    A copy has one source and no text of its own.
    """

    gap: str
    text: str | None
    sources: Sequence[Span] | np.ndarray
    links: Sequence[float] | np.ndarray = (1.0,)

    def share_in(self, start: int, end: int) -> float:
        first, last = np.transpose(self.sources)
        return float(np.maximum(0, np.minimum(end, last) - np.maximum(start, first)) / (last - first) @ self.links)


@dataclasses.dataclass
class Draft:
    """An output. `places` has the span of each stand-in with what it stands for, or None for a made-up placeholder."""

    reading: "Reading"
    translation: Translation
    places: list[tuple[Span, Kept | None]]
    flags: frozenset[str] = frozenset()
    links: np.ndarray | None = None

    def spans(self, by_word: bool) -> Iterator[tuple[Span, Kept | None]]:
        """Its stand-ins and the text between them, word by word or whole."""
        text, done = self.translation.text, 0
        for (start, end), kept in [*self.places, ((len(text), len(text)), None)]:
            between = text[done:start]
            spans = word_spans(between) if by_word else [(len(between) - len(between.lstrip()), len(between.rstrip()))]
            yield from (((done + first, done + last), None) for first, last in spans if first < last)
            if kept:
                yield (start, end), kept
            done = end

    def is_empty(self) -> bool:
        return not any(self.spans(by_word=False))

    def swaps_arguments(self) -> bool:
        """`%s` and `{}` are filled in order, so in another order they would get each other's values."""
        arguments = self.reading.with_positional_arguments()
        return len(arguments) > 1 and [kept for _, kept in self.places if kept in arguments] != arguments

    def pair(self) -> Pair:
        reading, output = self.reading, self.translation
        source_words, words = [own for own, _ in reading.words()], [span for span, _ in self.spans(by_word=True)]
        return Pair(reading.segment.context.tokenizer, reading.text, source_words, output.text, words, output.ids)

    def restored(self) -> list[Piece]:
        """The output, with a copy in the place of each stand-in, and those that had none put back."""
        reading, segment, text = self.reading, self.reading.segment, self.translation.text
        spans = [(segment.start, segment.end)] if self.links is None else [own for _, own in reading.words()]
        sources = spans if self.links is None else np.array(spans)
        pieces: list[Piece] = []
        done, by_word = 0, self.links is not None or bool(segment.block.markup)
        for index, ((start, end), kept) in enumerate(self.spans(by_word)):
            gap, done = " " * bool(pieces and start > done and text[done].isspace()), end
            gap = text[start - 1] if gap and text[start - 1].isspace() else gap
            word = text[start:end].upper() if reading.is_recased else text[start:end]
            links = (1.0,) if self.links is None else self.links[index]
            pieces.append(Piece(gap, None, [kept[:2]]) if kept else Piece(gap, word, sources, links))
        for kept in reading.left_out():
            _insert(pieces, kept, segment)
        return _with_the_sources_gaps(pieces, segment)


class Reading:
    """What the model reads of a segment, as `text`. Kept spans that follow each other share a stand-in."""

    def __init__(self, segment: Segment, plain_punctuation: dict[int, str]) -> None:
        self.segment, context = segment, segment.context
        source = segment.block.text[segment.start : segment.end]
        source = source.translate(plain_punctuation | _SPACES if context.keeps_everything else plain_punctuation)
        self.is_recased = "recase" in context.steps and is_all_capitals(segment.free_text())
        if self.is_recased:
            source = source[0] + "".join(character.lower()[0] for character in source[1:])
            source = regex.sub(r"^\W*\w", lambda first: first[0].upper()[: len(first[0])], source)
        self.runs, self.text = merged(segment.kept, segment.block.text), ""
        self.stand_ins = self._choose_stand_ins(source) if self.runs else {}
        self._parts: list[tuple[int, str, Span]] = []  # Where each starts in `text`, and its span in the block.
        done, was_visible = segment.start, False
        for run in [*self.runs, None]:
            end = run.start if run else segment.end
            self._add(source[done - segment.start : end - segment.start], (done, end), was_visible)
            if run in self.stand_ins:
                self._add(self.stand_ins[run], run[:2], True)
            if run:
                done, was_visible = run.end, run.is_spoken or segment.block.text[run.start] != OBJECT

    def _choose_stand_ins(self, source: str) -> dict[Kept, str]:
        """A number stands for a number, so that the words around it agree with it."""
        kind, found = self.segment.stand_in_kind, dict[Kept, str]()
        numbers = (number for number in itertools.count(12) if number % 10 and str(number) not in source)
        for run in self.runs if kind < NO_STAND_INS else ():
            if run.stand_in and not kind and run.stand_in not in source and run.stand_in not in found.values():
                found[run] = run.stand_in
            elif run.is_spoken:
                # Where a stand-in need not come through, a bare number in the output may be another one.
                is_number = self.segment.context.keeps_everything and bool(
                    _A_NUMBER.fullmatch(self.segment.block.text, run.start, run.end)
                )
                found[run] = _KINDS[kind ^ is_number].format(next(numbers))
        return found

    def _add(self, text: str, span: Span, stands_apart: bool) -> None:
        if stands_apart and _are_one_word(self.text[-1:], text[:1]):
            self.text += " "
        elif self.text.endswith(" ") and regex.match(r"[\s.,;:!?)]", text):  # Where a span is left out.
            self.text = self.text[:-1]
        self._parts.append((len(self.text), text, span))
        self.text += text

    def words(self) -> list[tuple[Span, Span]]:
        """The span of each word in `text`, and in the block."""
        runs, found = {run[:2] for run in self.stand_ins}, []
        for at, text, span in self._parts:
            if span in runs:
                found.append(((at, at + len(text)), span))
            else:
                found += [((at + a, at + b), (span[0] + a, span[0] + b)) for a, b in word_spans(text)]
        return found

    def left_out(self) -> list[Kept]:
        return [run for run in self.runs if run not in self.stand_ins]

    def with_positional_arguments(self) -> list[Kept]:
        block = self.segment.block
        return [
            run
            for run in self.runs
            if POSITIONAL.search(block.text, run.start, run.end) or not block.ordered.isdisjoint(range(*run[:2]))
        ]

    def draft(self, translation: Translation) -> Draft | None:
        """None if a stand-in that had to come through exactly once did not."""
        text, context = translation.text, self.segment.context
        places: list[tuple[Span, Kept | None]] = []
        for run, stand_in in self.stand_ins.items():
            # A model may change its letter case, or put a space inside it.
            before, number = (
                r"(?:X|(?<!\p{L})[Xx] ?)" if stand_in[0] == "X" else r"(?<!\d|\d[.,])",
                stand_in.lstrip("X"),
            )
            found = [*regex.finditer(rf"{before}{number}(?!\d|[.,]\d)", text)]
            digits = regex.findall(rf"(?<!\d){number}(?!\d)", text)
            if context.keeps_everything and (len(found), len(digits)) != (1, 1):
                return None
            places += [(match.span(), run) for match in found]
        # An argument that the model makes up would break the caller's formatting.
        for match in ARGUMENT.finditer(text) if "protect" in context.steps and ("%" in text or "{" in text) else ():
            if any(match.start() < end and start < match.end() for (start, end), _ in places):
                return None
            if match[0] not in self.text and not (match[0][0] == "%" and text[: match.start()].rstrip()[-1:].isdigit()):
                places.append((match.span(), None))
        return Draft(self, translation, sorted(places))


def _insert(pieces: list[Piece], kept: Kept, segment: Segment) -> None:
    """At the place that has most of what came before it in the source on its left, and the rest on its right."""
    text, ends = segment.block.text, [piece.text or "a" for piece in pieces]
    gains = np.cumsum([0, *(piece.share_in(segment.start, kept.start) - 0.5 for piece in pieces)])
    for index in range(1, len(pieces)):  # Not inside a word such as "don't".
        ahead = ends[index] + (ends[index + 1] if pieces[index + 1 :] and not pieces[index + 1].gap else "")
        if not pieces[index].gap and _INSIDE_A_WORD.match(ahead) and not _UNSPACED.match(ends[index - 1][-1]):
            gains[index] = -np.inf
    place = 0 if kept.start == segment.start else len(pieces) if kept.end == segment.end else int(gains.argmax())

    def is_spaced(in_the_source: str, in_the_output: str) -> bool:
        """As in the source; but next to Chinese, the source says nothing of it."""
        if _UNSPACED.match(in_the_source):
            return kept.is_spoken and not _UNSPACED.match(in_the_output)
        return in_the_source.isspace() or (kept.is_spoken and in_the_output.isdigit())

    gap = " " * (place > 0 and is_spaced(text[kept.start - 1], ends[place - 1][-1]))
    if place < len(pieces) and (gap or not place):
        following = pieces[place]
        is_a_mark = place > 0 and bool(regex.match(r"\p{P}", ends[place]))
        has_gap = not is_a_mark and is_spaced(text[kept.end : kept.end + 1], ends[place][0])
        pieces[place] = following._replace(gap=" " * (has_gap or (kept.is_spoken and bool(following.gap))))
    pieces.insert(place, Piece(gap, None, [kept[:2]]))


def _with_the_sources_gaps(pieces: list[Piece], segment: Segment) -> list[Piece]:
    """The model read a plain space in `%dms` and in `10&nbsp;km`. Neighbours that stay get their gap back."""
    text = segment.block.text
    for index, (before, piece) in enumerate(itertools.pairwise(pieces), start=1):
        if (before.text is None) == (piece.text is None):
            continue
        if piece.text is None:
            at = piece.sources[0][0]
            written, was = regex.search(r"(?r)\w*", before.text or ""), regex.match(r"(?r)(\w*)(\s?)", text, endpos=at)
            word, old_gap = (was[1], was[2]) if was else ("", "")
        else:
            at = before.sources[0][1]
            written, was = regex.match(r"[.,]|\w*", piece.text), regex.match(r"(\s?)([.,]|\w*)", text, pos=at)
            old_gap, word = (was[1], was[2]) if was else ("", "")
        copied = (before if before.text is None else piece).sources[0][0]
        may_respace = segment.context.keeps_everything and text[copied] != "\\"  # An escape such as \n takes no space.
        is_same = written and (written[0] == word or not (old_gap or may_respace))
        if word and is_same and old_gap != "\n":
            pieces[index] = piece._replace(gap=old_gap)
        elif (
            written
            and not piece.gap
            and piece.text is None
            and _are_one_word(written[0], "X")
            and (old_gap or not word.isascii())
        ):
            pieces[index] = piece._replace(gap=" ")
    source = text[segment.start : segment.end]
    for first, space, second in _AROUND_A_NO_BREAK_SPACE.findall(source) if not source.isascii() else ():
        for index, piece in enumerate(pieces):
            if piece.text == second and index and first.endswith(pieces[index - 1].text or " "):
                pieces[index] = piece._replace(gap=space)
            elif piece.text:
                pieces[index] = piece._replace(text=piece.text.replace(f"{first} {second}", first + space + second))
    return pieces


def _are_one_word(before: str, after: str) -> bool:
    return bool(before and after) and (before + after).isascii() and (before + after).isalnum()
