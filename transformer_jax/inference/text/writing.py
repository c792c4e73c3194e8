"""A block's translated words as text, or as HTML with each inline element around the words that match its own."""

import bisect
import collections
import html
from typing import NamedTuple

import numpy as np

from transformer_jax.inference.text.blocks import Element, Word

_WEIGHT_OF_KEPT = 1000  # Where a placeholder came from is certain.


class Linked(NamedTuple):
    """A word of a translation. `links` has its share in each word of its sentence, which starts at word `first`."""

    word: Word
    first: int
    links: np.ndarray

    def share_in(self, element: Element) -> float:
        return self.links[max(0, element.first - self.first) : max(0, element.last - self.first)].sum()


def as_html(words: list[Linked], elements: list[Element]) -> str:
    before, after = collections.defaultdict(str), collections.defaultdict(str)  # type: ignore[var-annotated]
    firsts = [own.first for own in words]

    def place(siblings: list[Element], start: int, stop: int) -> None:
        taken: set[int] = set()
        for element in siblings:
            low = bisect.bisect_left(firsts, firsts[max(0, bisect.bisect_right(firsts, element.first) - 1)])
            near = range(max(start, low), min(stop, bisect.bisect_left(firsts, element.last)))
            free = [
                at for at in near if at not in taken and (words[at].share_in(element) or not words[at].word.is_kept)
            ]
            if not (span := _best_span(words, element, free)):
                after[stop - 1] += _empty(element)
                continue
            taken.update(span)
            before[span[0]] += element.opening
            emptied, after[span[-1]] = after[span[-1]], ""
            place(element.children, span.start, span.stop)
            after[span[-1]] += element.closing + emptied

    if not words:
        return "".join(map(_empty, elements))
    place(elements, 0, len(words))
    return "".join(
        escaped(word.gap) + before[index] + (word.text if word.is_markup else escaped(word.text)) + after[index]
        for index, (word, _, _) in enumerate(words)
    )


def escaped(text: str) -> str:
    return html.escape(text, quote=False).replace("\xa0", "&nbsp;")


def _best_span(words: list[Linked], element: Element, free: list[int]) -> range:
    """The run of `free` words that has the most from inside the element and the least from outside it."""
    best, best_total, start, total = range(0), -np.inf, 0, -np.inf
    for previous, index in zip([-2, *free], free, strict=False):
        if total <= 0 or index != previous + 1:
            start, total = index, 0.0
        total += (words[index].share_in(element) - 0.5) * (_WEIGHT_OF_KEPT if words[index].word.is_kept else 1)
        if total > best_total:
            best, best_total = range(start, index + 1), total
    return best


def _empty(element: Element) -> str:
    """Where no word is left for it."""
    return element.opening + "".join(map(_empty, element.children)) + element.closing
