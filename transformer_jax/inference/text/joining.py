"""Joining translated segments and the text around them, with inline markup moved to the aligned words."""

import bisect
import collections
import itertools
from collections.abc import Mapping

import numpy as np
import regex

from transformer_jax.inference.sentence_search import Translation
from transformer_jax.inference.text.documents import Block, Element, Parts
from transformer_jax.inference.text.segments import Segment
from transformer_jax.inference.text.stand_ins import Fragment
from transformer_jax.inference.text.words import UNSPACED_OR_ITS_PUNCTUATION, Span

_WEIGHT_OF_A_COPY = 1000  # Where it came from is certain.
# Not Thai, Lao, Khmer or Burmese, which have no space between words, but do have one between sentences.
_CHINESE_OR_JAPANESE = regex.compile(rf"[{UNSPACED_OR_ITS_PUNCTUATION}--\p{{Line_Break=Complex_Context}}]", regex.V1)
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
        # A segment may lie inside a span that another protects, as a plural's branch does.
        self._segments = sorted(writer.segments.get(block, ()), key=lambda segment: (segment.start, -segment.end))
        self._fragments: list[Fragment] = []  # Here their texts and gaps are in the document's format.
        self._is_copy: list[bool] = []
        self._starts: list[int] = []  # For each fragment, where its sentence starts in the block. They never decrease.
        self._gap = ""

    def texts(self) -> list[tuple[str, Fragment | None]]:
        self._add_span(0, self._block.size, None)
        before, after = collections.defaultdict[int, str](str), collections.defaultdict[int, str](str)
        self._place(self._block.elements, range(len(self._fragments)), before, after)
        texts: list[tuple[str, Fragment | None]] = []
        for index, fragment in enumerate(self._fragments):
            texts += (fragment.gap + before[index], None), (fragment.text or "", fragment), (after[index], None)
        return [*texts, (after[-1] + self._gap, None)]

    def _add_span(self, start: int, end: int, outer: Segment | None) -> None:
        """Copies a span of the block, with the segments inside it translated."""
        done, previous = start, None
        for index in range(
            bisect.bisect_left(self._segments, start, key=lambda segment: segment.start), len(self._segments)
        ):
            if (segment := self._segments[index]).start >= end:
                break
            if segment.start >= done and segment.end <= end and segment.drafts:
                self._copy(done, segment.start, outer)
                if previous and self._fragments and self._block.text[done : segment.start] in ("", " "):
                    self._gap = _gap_after(
                        self._fragments[-1].text or "", self._block.text[max(0, done - 3) : done], self._gap
                    )
                self._add_segment(segment, outer or segment)
                done, previous = segment.end, segment
        self._copy(done, end, outer)

    def _add_segment(self, segment: Segment, outer: Segment) -> None:
        draft = segment.drafts[min(self._writer.rank, len(segment.drafts) - 1)]
        self._writer.outputs.append(draft.translation)
        self._writer.flags |= draft.flags
        fragments = draft.restored()
        breaks, left = self._line_breaks(segment, fragments)
        for index, fragment in enumerate(fragments):
            self._gap += breaks.get(index) or self._block.escape(fragment.gap)
            if fragment.text is None:
                self._add_span(fragment.sources[0][0], fragment.sources[0][1], outer)
            else:
                fragment.text = self._block.escape(fragment.text)
                self._add(fragment, False, outer.start)
        self._gap += left

    def _line_breaks(self, segment: Segment, fragments: list[Fragment]) -> tuple[dict[int, str], str]:
        """Moves line breaks to the same relative position in the translation. Also returns any that fit nowhere."""
        block, placed, unplaced = self._block, dict[int, str](), ""
        copies = [fragment.sources[0] for fragment in fragments if fragment.text is None]
        positions = [
            at
            for at in (range(segment.start, segment.end) if block.markup else ())
            if block.text[at] == "\n" and at in block.markup and not any(start <= at < end for start, end in copies)
        ]
        if not positions:
            return placed, unplaced
        sizes = [0, *itertools.accumulate(len(fragment.gap) + len(fragment.text or "name") for fragment in fragments)]
        # Before a digit or a mark, a line break could start a list.
        free = [
            index
            for index, fragment in enumerate(fragments[1:], start=1)
            if (fragment.text or "a")[0].isalpha() and (fragment.gap or _CHINESE_OR_JAPANESE.match(fragment.text or ""))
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
                placed[index], free = written, free[free.index(index) + 1 :]
            elif any(map(str.isdigit, written)):  # A subtitle's times.
                unplaced += written
        return placed, unplaced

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
                    self._add(Fragment("", written, [match.span()]), True, outer.start if outer else match.start())

    def _add(self, fragment: Fragment, is_copy: bool, start: int) -> None:
        fragment.gap = self._gap
        self._fragments.append(fragment)
        self._is_copy.append(is_copy)
        self._starts.append(start)
        self._gap = ""

    def _place(self, siblings: list[Element], fragments: range, before: dict[int, str], after: dict[int, str]) -> None:
        """Adds these elements' tags to the markup `before` and `after` some of the `fragments`."""
        starts, taken = self._starts, set[int]()
        for element in siblings:
            low = bisect.bisect_right(starts, element.start)
            low = bisect.bisect_left(starts, starts[low - 1]) if low else 0
            near = range(max(fragments.start, low), min(fragments.stop, bisect.bisect_left(starts, element.end)))
            if not (span := self._best_span(element, [index for index in near if index not in taken])):
                after[fragments.stop - 1] += self._emptied(element)
                continue
            taken.update(span)
            before[span[0]] += self._writer.write(element.opening)
            later, after[span[-1]] = after[span[-1]], ""
            self._place(element.children, span, before, after)
            after[span[-1]] += element.closing + later

    def _best_span(self, element: Element, free: list[int]) -> range:
        """The run of `free` fragments that has the most from inside the element and the least from outside it."""
        best, best_total, start, total, previous = range(0), -np.inf, 0, -np.inf, -2
        for index in free:
            share, is_copy = self._fragments[index].share_in(element.start, element.end), self._is_copy[index]
            if is_copy and not share:
                continue
            if total <= 0 or index != previous + 1:
                start, total = index, 0.0
            total, previous = total + (share - 0.5) * (_WEIGHT_OF_A_COPY if is_copy else 1), index
            if total > best_total:
                best, best_total = range(start, index + 1), total
        return best

    def _emptied(self, element: Element) -> str:
        """The element's tags alone, when no word is left for it. Markdown has no empty emphasis."""
        inner = "".join(map(self._emptied, element.children))
        return inner if element.closing[0] in "*_~" else self._writer.write(element.opening) + inner + element.closing


def _gap_after(output: str, source: str, gap: str) -> str:
    """The source's gap, except that Chinese and Japanese have no space between sentences and other scripts need one."""
    was_cjk, is_cjk = (bool(_CHINESE_OR_JAPANESE.match(text.rstrip("”\u2019")[-1:])) for text in (source, output))
    return gap if is_cjk == was_cjk else " " * was_cjk
