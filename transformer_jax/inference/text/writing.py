"""Joining translated segments and the text around them, with inline markup around the words that match its own."""

import bisect
import collections
import itertools
from collections.abc import Mapping

import numpy as np
import regex

from transformer_jax.inference.text.blocks import Block, Element, Parts
from transformer_jax.inference.text.segments import Segment
from transformer_jax.inference.text.stand_ins import Piece
from transformer_jax.inference.text.words import UNSPACED_OR_ITS_PUNCTUATION
from transformer_jax.inference.translation import Span, Translation

_WEIGHT_OF_A_COPY = 1000  # Where it came from is certain.
# Thai, Lao, Khmer and Burmese have no space between words, but do have one between sentences.
_UNSPACED = regex.compile(rf"[{UNSPACED_OR_ITS_PUNCTUATION}--\p{{Line_Break=Complex_Context}}]", regex.V1)
_SPACE_OR_NOT = regex.compile(r"\s++|\S++")


class Writer:
    """Writes the translation of a document that takes each segment's output of one `rank`."""

    def __init__(self, segments: Mapping[Block, list[Segment]], rank: int, alignments: bool) -> None:
        self.segments, self.rank = segments, rank
        self.outputs: list[Translation] = []
        self.flags: set[str] = set()
        self._alignment: list[tuple[Span, Span]] | None = [] if alignments else None

    def translation(self, document: Parts, flags: set[str]) -> Translation:
        text, outputs = self.write(document, self._alignment), self.outputs
        return Translation(
            text,
            [token for output in outputs for token in output.ids],
            sum((output.score for output in outputs), 0.0),
            [score for output in outputs for score in output.token_scores],
            any(output.hit_cap for output in outputs),
            self._alignment,
            tuple(sorted(self.flags | flags)),
        )

    def write(self, parts: Parts, alignment: list[tuple[Span, Span]] | None = None) -> str:
        texts, size = [], 0
        for part in parts:
            for text, source in [(part, None)] if isinstance(part, str) else _BlockWriter(self, part).texts():
                if source and alignment is not None and isinstance(part, Block):
                    span = part.in_the_document(*map(int, source.sources[int(np.argmax(source.links))]))
                    alignment.append((span, (size, size + len(text))))
                texts.append(text)
                size += len(text)
        return "".join(texts)


class _BlockWriter:
    def __init__(self, writer: Writer, block: Block) -> None:
        self._writer, self._block = writer, block
        # A segment may lie inside a span that another keeps, as a plural's branch does.
        self._segments = sorted(writer.segments.get(block, ()), key=lambda segment: (segment.start, -segment.end))
        self._pieces: list[Piece] = []  # Here their texts and gaps are in the document's format.
        self._is_copy: list[bool] = []
        self._starts: list[int] = []  # For each piece, where its sentence starts in the block. They never decrease.
        self._gap = ""

    def texts(self) -> list[tuple[str, Piece | None]]:
        self._add_span(0, self._block.size, None)
        before, after = collections.defaultdict[int, str](str), collections.defaultdict[int, str](str)
        self._place(self._block.elements, range(len(self._pieces)), before, after)
        found: list[tuple[str, Piece | None]] = []
        for index, piece in enumerate(self._pieces):
            found += (piece.gap + before[index], None), (piece.text or "", piece), (after[index], None)
        return [*found, (after[-1] + self._gap, None)]

    def _add_span(self, start: int, end: int, outer: Segment | None) -> None:
        """A copy of it, but for the segments in it."""
        done, previous = start, None
        for index in range(bisect.bisect_left(self._segments, start, key=lambda own: own.start), len(self._segments)):
            if (segment := self._segments[index]).start >= end:
                break
            if segment.start >= done and segment.end <= end and segment.drafts:
                self._copy(done, segment.start, outer)
                if previous and self._pieces and self._block.text[done : segment.start] in ("", " "):
                    self._gap = _gap_after(
                        self._pieces[-1].text or "", self._block.text[max(0, done - 3) : done], self._gap
                    )
                self._add_segment(segment, outer or segment)
                done, previous = segment.end, segment
        self._copy(done, end, outer)

    def _add_segment(self, segment: Segment, outer: Segment) -> None:
        draft = segment.drafts[min(self._writer.rank, len(segment.drafts) - 1)]
        self._writer.outputs.append(draft.translation)
        self._writer.flags |= draft.flags
        pieces = draft.restored()
        breaks, left = self._line_breaks(segment, pieces)
        for index, piece in enumerate(pieces):
            self._gap += breaks.get(index) or self._block.escape(piece.gap)
            if piece.text is None:
                self._add_span(piece.sources[0][0], piece.sources[0][1], outer)
            else:
                self._add(piece._replace(text=self._block.escape(piece.text)), False, outer.start)
        self._gap += left

    def _line_breaks(self, segment: Segment, pieces: list[Piece]) -> tuple[dict[int, str], str]:
        """Those inside a sentence go to the same share of its translation. Also returns those that find no place."""
        block, found, left = self._block, dict[int, str](), ""
        copies = [piece.sources[0] for piece in pieces if piece.text is None]
        positions = [
            at
            for at in (range(segment.start, segment.end) if block.markup else ())
            if block.text[at] == "\n" and at in block.markup and not any(start <= at < end for start, end in copies)
        ]
        if not positions:
            return found, left
        sizes = [0, *itertools.accumulate(len(piece.gap) + len(piece.text or "name") for piece in pieces)]
        # Before a digit or a mark, a line break could start a list.
        free = [
            index
            for index, piece in enumerate(pieces[1:], start=1)
            if (piece.text or "a")[0].isalpha() and (piece.gap or _UNSPACED.match(piece.text or ""))
        ]
        for number, position in enumerate(positions):
            written = self._writer.write(block.markup[position])
            if free:
                choices = free[: max(1, len(free) - (len(positions) - 1 - number))]
                index = min(
                    choices,
                    key=lambda index: abs(
                        sizes[index] / sizes[-1] - (position - segment.start) / (segment.end - segment.start)
                    ),
                )
                found[index], free = written, free[free.index(index) + 1 :]
            elif any(map(str.isdigit, written)):  # A subtitle's times.
                left += written
        return found, left

    def _copy(self, start: int, end: int, outer: Segment | None) -> None:
        block = self._block
        for first, last in itertools.pairwise([start, *block.tags_inside(start, end), end]) if start < end else ():
            for match in _SPACE_OR_NOT.finditer(block.text, first, last):
                written = "".join(
                    self._writer.write(block.markup[at]) if at in block.markup else block.escape(block.text[at])
                    for at in range(*match.span())
                )
                if match[0].isspace():
                    self._gap += written
                else:
                    self._add(Piece("", written, [match.span()]), True, outer.start if outer else match.start())

    def _add(self, piece: Piece, is_copy: bool, start: int) -> None:
        self._pieces.append(piece._replace(gap=self._gap))
        self._is_copy.append(is_copy)
        self._starts.append(start)
        self._gap = ""

    def _place(self, siblings: list[Element], pieces: range, before: dict[int, str], after: dict[int, str]) -> None:
        """Adds these elements' tags to the markup `before` and `after` some of the `pieces`."""
        starts, taken = self._starts, set[int]()
        for element in siblings:
            low = bisect.bisect_right(starts, element.start)
            low = bisect.bisect_left(starts, starts[low - 1]) if low else 0
            near = range(max(pieces.start, low), min(pieces.stop, bisect.bisect_left(starts, element.end)))
            if not (span := self._best_span(element, [index for index in near if index not in taken])):
                after[pieces.stop - 1] += self._emptied(element)
                continue
            taken.update(span)
            before[span[0]] += self._writer.write(element.opening)
            later, after[span[-1]] = after[span[-1]], ""
            self._place(element.children, span, before, after)
            after[span[-1]] += element.closing + later

    def _best_span(self, element: Element, free: list[int]) -> range:
        """The run of `free` pieces that has the most from inside the element and the least from outside it."""
        best, best_total, start, total, previous = range(0), -np.inf, 0, -np.inf, -2
        for index in free:
            share, is_copy = self._pieces[index].share_in(element.start, element.end), self._is_copy[index]
            if is_copy and not share:
                continue
            if total <= 0 or index != previous + 1:
                start, total = index, 0.0
            total, previous = total + (share - 0.5) * (_WEIGHT_OF_A_COPY if is_copy else 1), index
            if total > best_total:
                best, best_total = range(start, index + 1), total
        return best

    def _emptied(self, element: Element) -> str:
        """Where no word is left for it. Markdown has no empty emphasis."""
        inner = "".join(map(self._emptied, element.children))
        return inner if element.closing[0] in "*_~" else self._writer.write(element.opening) + inner + element.closing


def _gap_after(output: str, source: str, gap: str) -> str:
    """The source's, except that Chinese and Japanese have no space between sentences and other scripts need one."""
    was_unspaced, is_unspaced = (bool(_UNSPACED.match(text.rstrip("”\u2019")[-1:])) for text in (source, output))
    return gap if is_unspaced == was_unspaced else " " * was_unspaced
