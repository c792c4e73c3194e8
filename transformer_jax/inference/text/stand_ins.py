"""A sentence on its way through the model, with stand-ins for what must be kept, and those put back."""

import dataclasses
import itertools

import numpy as np

from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.inference.text.alignment import Pair
from transformer_jax.inference.text.blocks import Word, spans_around
from transformer_jax.inference.text.placeholders import (
    ARGUMENT,
    STAND_INS,
    find_once,
    protected_spans,
    stand_ins,
)
from transformer_jax.inference.translation import Span, Translation

LAST_ATTEMPT = len(STAND_INS)  # It has no stand-ins, so it cannot fail.
_NO_BREAK_SPACES = ("\xa0", "\u202f")


@dataclasses.dataclass
class Draft:
    """An output as words. `origins` has the source's word for each that is kept, and `made_up` what was left out."""

    translation: Translation
    words: list[Word]
    origins: dict[int, int]
    made_up: list[str]


class Attempt:
    """`text` is what the model reads. A kept word with no stand-in is left out of it, and put back by its alignment."""

    def __init__(self, words: list[Word], number: int) -> None:
        self.words, self.text, self.spans = words, "", list[Span]()
        spoken = [
            index
            for index, word in enumerate(words)
            if word.is_kept and word.is_spoken and number < LAST_ATTEMPT and not self._joins_a_kept_word(index)
        ]
        plain = "".join(word.gap + word.text for word in words if not word.is_kept)
        self.stand_ins = dict(
            zip(spoken, stand_ins([words[index].text for index in spoken], plain, number), strict=True)
        )
        self._write_text()

    def _write_text(self) -> None:
        gap, follows_a_stand_in = "", False
        for index, (word, following) in enumerate(itertools.pairwise([*self.words, Word("", ".")])):
            gap, text = gap + word.gap, self.stand_ins.get(index, "" if word.is_kept else word.text)
            if text:
                would_merge = (word.is_kept or follows_a_stand_in) and _is_one_word(self.text[-1:] + text[0])
                self.text += " " * bool(self.text and (gap or would_merge)) + text
                gap, follows_a_stand_in = "", word.is_kept
            elif word.is_spoken and not following.gap and not following.text[0].isalnum():
                gap = ""  # Punctuation closes up where a word is left out.
            self.spans.append((len(self.text) - len(text), len(self.text)))

    def draft(self, translation: Translation, protect: bool) -> Draft | None:
        """None unless each stand-in came through exactly once. A placeholder that the model makes up is left out."""
        text = translation.text
        places = {span: index for index, stand_in in self.stand_ins.items() if (span := find_once(stand_in, text))}
        if len(places) < len(self.stand_ins):
            return None
        written = protected_spans(text, protect)
        if any(start < end_of and start_of < end for start, end in written for start_of, end_of in places):
            return None
        made_up = [(start, end) for start, end in written if self._is_one_too_many(text[start:end], text[:start])]
        draft, done, gap = Draft(translation, [], {}, [text[start:end] for start, end in made_up]), 0, ""
        for start, end, is_kept in spans_around(text, sorted([*places, *made_up])):
            gap, done = gap or text[done:start], end
            if (start, end) in places:
                draft.origins[len(draft.words)] = places[start, end]
            elif is_kept:
                continue
            draft.words.append(Word(gap * bool(draft.words), text[start:end], start))
            gap = ""
        return draft

    def _is_one_too_many(self, placeholder: str, before: str) -> bool:
        is_per_cent = placeholder[0] == "%" and before[-1:].isdigit()
        is_known = any(word.is_kept and word.text == placeholder for word in self.words)
        return placeholder not in self.text and (is_known or bool(ARGUMENT.fullmatch(placeholder) and not is_per_cent))

    @property
    def leaves_out_words(self) -> bool:
        return sum(word.is_kept for word in self.words) > len(self.stand_ins)

    def pair(self, draft: Draft, tokenizer: BaseTokenizer) -> Pair:
        spans = [(word.start, word.start + len(word.text)) for word in draft.words]
        return Pair(tokenizer, self.text, self.spans, draft.translation.text, spans, draft.translation.ids)

    def restored(self, draft: Draft, links: np.ndarray | None) -> list[tuple[Word, np.ndarray]]:
        """The draft with every kept word, each with its links to the source's words. Without `links` they are even."""
        size = len(self.words)
        rows = np.full((len(draft.words), size), 1 / size) if links is None else links
        found = list(zip(draft.words, rows, strict=True))
        for place, origin in draft.origins.items():
            is_fused = place and self.words[origin].gap and _is_one_word(draft.words[place - 1].text[-1])
            gap = draft.words[place].gap or " " * bool(is_fused)
            found[place] = self.words[origin]._replace(gap=gap), links_to_itself(size)[origin]
        for origin, word in enumerate(self.words):
            if word.is_kept and origin not in self.stand_ins:
                self._insert(found, origin)
        self._restore_gaps(found)
        return found

    def _restore_gaps(self, found: list[tuple[Word, np.ndarray]]) -> None:
        """The model read a plain space in `%dms` and in `10&nbsp;km`. Neighbours that stay get their gap back."""
        gaps = {
            (before.text, word.text): word.gap
            for before, word in itertools.pairwise(self.words)
            if word.gap in _NO_BREAK_SPACES or _touches_a_kept_word(before, word)
        }
        for place, ((before, _), (word, links)) in enumerate(itertools.pairwise(found), start=1):
            found[place] = word._replace(gap=gaps.get((before.text, word.text), word.gap)), links

    def _insert(self, found: list[tuple[Word, np.ndarray]], origin: int) -> None:
        """At the place that has most of what came before it in the source on its left, and the rest on its right."""
        word, own_links = self.words[origin], links_to_itself(len(self.words))[origin]
        if self._joins_a_kept_word(origin):
            place = 1 + next(index for index, (own, links) in enumerate(found) if own.is_kept and links[origin - 1])
            found.insert(place, (word, own_links))
            return
        is_last = origin == len(self.words) - 1
        gains = np.cumsum([0, *(links[:origin].sum() - 0.5 for _, links in found)])
        place = len(found) if is_last else int(gains.argmax())
        gap = " " * bool(word.gap and place)
        if place < len(found):
            following, links = found[place]
            is_spaced = self.words[self._after_joined(origin)].gap if self._after_joined(origin) else ""
            gap_after = following.gap or " " * bool(is_spaced and not place)
            found[place] = following._replace(gap=gap_after if word.is_spoken or is_spaced or not gap else ""), links
        found.insert(place, (word._replace(gap=gap), own_links))

    def _after_joined(self, origin: int) -> int:
        """The next word that is not joined to this one; 0 if there is none."""
        return next((index for index in range(origin + 1, len(self.words)) if not self._joins_a_kept_word(index)), 0)

    def _joins_a_kept_word(self, index: int) -> bool:
        word, before = self.words[index], self.words[index - 1]
        return index > 0 and before.is_kept and (word.is_joined or (word.is_kept and not word.gap and before.is_spoken))


def links_to_itself(size: int) -> np.ndarray:
    """The identity matrix, as a view that needs no memory for its square."""
    return np.lib.stride_tricks.sliding_window_view(np.arange(1 - size, size) == 0, size)[::-1]


def _touches_a_kept_word(before: Word, word: Word) -> bool:
    return not word.gap and before.is_kept != word.is_kept and _is_one_word((word if before.is_kept else before).text)


def _is_one_word(characters: str) -> bool:
    return characters.isascii() and characters.isalnum()
