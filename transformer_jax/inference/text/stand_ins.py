"""Carrying protected text past the model, which reads a stand-in such as `X12` in its place.

In the output, the protected text replaces the stand-in. A span with no stand-in is hidden from the model, and later
inserted between the translations of its neighbours.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import regex

from transformer_jax.inference.sentence_search import Translation
from transformer_jax.inference.text.alignment import Pair
from transformer_jax.inference.text.checks import is_all_capitals
from transformer_jax.inference.text.documents import OBJECT, POSITIONAL, Protected
from transformer_jax.inference.text.placeholders import ARGUMENT
from transformer_jax.inference.text.segments import Segment, merged
from transformer_jax.inference.text.words import LETTER, Span, is_unspaced, word_spans

# If the model does not copy one kind of stand-in, the next is tried. Most models copy a code, and nearly all a number.
_KINDS = ("X{}", "{}")
NO_STAND_INS = len(_KINDS)  # The last resort, which cannot fail, hides every span.
_A_NUMBER = regex.compile(r"%.*[diuf]|.*\{\W*(?:n|count|num|number|total|amount)\b.*|\W?[\p{N}.,]+|#")
_CONTINUES_A_WORD = regex.compile(rf"\p{{P}}?{LETTER}", regex.V1)
_PUNCTUATION = regex.compile(r"\p{P}")
_SPACES = dict.fromkeys(map(ord, "\n\r\t\xa0\u202f"), " ")
_WORD_BEFORE = regex.compile(r"(?r)(?P<word>\w*)(?P<gap>\s?)")
_WORD_AFTER = regex.compile(r"(?P<gap>\s?)(?P<word>[.,]|\w*)")
_AROUND_A_NO_BREAK_SPACE = regex.compile(r"(?<!\S)(\S+)([\xa0\u202f])(?=(\w+))")


class ModelInput:
    """What the model reads of a segment.

    Attributes:
        text: The segment's text, with stand-ins and without the hidden spans.
        spans: The segment's protected spans. Adjacent spans are merged, and share a stand-in.
        stand_ins: The stand-in of each span that is not hidden.
        is_recased: Whether the source is all in capitals, and `text` in sentence case.
    """

    def __init__(self, segment: Segment, plain_punctuation: dict[int, str]) -> None:
        self.segment, context = segment, segment.context
        source = segment.block.text[segment.start : segment.end]
        source = source.translate(plain_punctuation | _SPACES if context.keeps_everything else plain_punctuation)
        self.is_recased = "recase" in context.steps and is_all_capitals(segment.unprotected_text())
        if self.is_recased:  # Each character stays one character, so that positions hold.
            source = source[0] + "".join(character.lower()[0] for character in source[1:])
            source = regex.sub(r"^\W*\w", lambda first: first[0].upper()[: len(first[0])], source)
        self.spans, self.text = merged(segment.protected, segment.block.text), ""
        self.stand_ins = self._choose_stand_ins(source) if self.spans else {}
        self._parts: list[tuple[int, str, Span]] = []  # Each part's start in `text`, its text, and its block span.
        done, needs_space = segment.start, False
        for span in self.spans:
            self._append(source[done - segment.start : span.start - segment.start], (done, span.start), needs_space)
            if span in self.stand_ins:
                self._append(self.stand_ins[span], span[:2], True)
            done, needs_space = span.end, span.is_word or segment.block.text[span.start] != OBJECT
        self._append(source[done - segment.start :], (done, segment.end), needs_space)

    def _choose_stand_ins(self, source: str) -> dict[Protected, str]:
        """A number stands in for a number, so that the words around it agree with it."""
        segment, kind, chosen = self.segment, self.segment.stand_in_kind, dict[Protected, str]()
        numbers = (number for number in itertools.count(12) if number % 10 and str(number) not in source)
        for span in self.spans if kind < NO_STAND_INS else ():
            if span.stand_in and not kind and span.stand_in not in source and span.stand_in not in chosen.values():
                chosen[span] = span.stand_in
            elif span.is_word:
                # A summary may omit the stand-in, and then a bare number in it could be mistaken for the stand-in.
                is_number = segment.context.keeps_everything and _A_NUMBER.fullmatch(segment.block.text, *span[:2])
                chosen[span] = _KINDS[kind ^ bool(is_number)].format(next(numbers))
        return chosen

    def _append(self, text: str, span: Span, needs_space: bool) -> None:
        if needs_space and _is_ascii_word(self.text[-1:]) and _is_ascii_word(text[:1]):
            self.text += " "
        elif self.text.endswith(" ") and regex.match(r"[\s.,;:!?)]", text):  # A hidden span was in between.
            self.text = self.text[:-1]
        self._parts.append((len(self.text), text, span))
        self.text += text

    def words(self) -> list[tuple[Span, Span]]:
        """Each word's span in `text`, and its span in the block."""
        replaced, words = {span[:2] for span in self.stand_ins}, []
        for offset, text, span in self._parts:
            if span in replaced:
                words.append(((offset, offset + len(text)), span))
            else:
                words += [((offset + a, offset + b), (span[0] + a, span[0] + b)) for a, b in word_spans(text)]
        return words

    def hidden_spans(self) -> list[Protected]:
        return [span for span in self.spans if span not in self.stand_ins]

    def positional_arguments(self) -> list[Protected]:
        block = self.segment.block
        return [
            span
            for span in self.spans
            if POSITIONAL.search(block.text, span.start, span.end) or not block.ordered.isdisjoint(range(*span[:2]))
        ]

    def draft(self, translation: Translation) -> "Draft | None":
        """Finds the stand-ins in an output. None if a stand-in that must occur exactly once does not."""
        text, context = translation.text, self.segment.context
        replacements: list[tuple[Span, Protected | None]] = []
        for span, stand_in in self.stand_ins.items():
            # A model may change the letter's case, or put a space after it.
            before = r"(?:X|(?<!\p{L})[Xx] ?)" if stand_in[0] == "X" else r"(?<!\d|\d[.,])"
            number = stand_in.lstrip("X")
            matches = [*regex.finditer(rf"{before}{number}(?!\d|[.,]\d)", text)]
            if (
                context.keeps_everything
                and not len(matches) == len(regex.findall(rf"(?<!\d){number}(?!\d)", text)) == 1
            ):
                return None
            replacements += [(match.span(), span) for match in matches]
        # A format argument that the model makes up would break the caller's formatting.
        for match in ARGUMENT.finditer(text) if "protect" in context.steps and ("%" in text or "{" in text) else ():
            if any(match.start() < end and start < match.end() for (start, end), _ in replacements):
                return None
            is_a_percentage = match[0][0] == "%" and text[: match.start()].rstrip()[-1:].isdigit()
            if match[0] not in self.text and not is_a_percentage:
                replacements.append((match.span(), None))
        return Draft(self, translation, sorted(replacements))


@dataclasses.dataclass(slots=True)
class Fragment:
    """One or more words of a restored output.

    Attributes:
        gap: The white space before it.
        text: None for a copy of the source, which is then its only entry in `sources`.
        sources, links: Spans of the block, and how strongly the fragment is aligned with each. The links sum to 1.
    """

    gap: str
    text: str | None
    sources: Sequence[Span] | np.ndarray
    links: Sequence[float] | np.ndarray = (1.0,)

    def share_in(self, start: int, end: int) -> float:
        """How much of it comes from this span of the block, from 0 to 1."""
        first, last = np.transpose(self.sources)
        return float(np.maximum(0, np.minimum(end, last) - np.maximum(start, first)) / (last - first) @ self.links)


@dataclasses.dataclass
class Draft:
    """An output that still has its stand-ins.

    Attributes:
        replacements: Spans of the output, each with the protected span that replaces it, or None to delete it.
        flags: The checks that it fails.
        links: Its word alignment `[output words, source words]`, if that was needed.
    """

    model_input: ModelInput
    translation: Translation
    replacements: list[tuple[Span, Protected | None]]
    flags: frozenset[str] = frozenset()
    links: np.ndarray | None = None

    def is_empty(self) -> bool:
        return not any(self._spans(by_word=False))

    def swaps_arguments(self) -> bool:
        """`%s` and `{}` are filled in order, so in another order they would get each other's values."""
        arguments = self.model_input.positional_arguments()
        return len(arguments) > 1 and [span for _, span in self.replacements if span in arguments] != arguments

    def pair(self) -> Pair:
        source, output = self.model_input, self.translation
        source_words, words = [span for span, _ in source.words()], [span for span, _ in self._spans(by_word=True)]
        return Pair(source.segment.context.tokenizer, source.text, source_words, output.text, words, output.ids)

    def restored(self) -> list[Fragment]:
        """The output with all the protected text in place."""
        fragments, segment = self._fragments(), self.model_input.segment
        for span in self.model_input.hidden_spans():
            _insert_hidden(fragments, span, segment)
        _respace_around_copies(fragments, segment)
        _restore_no_break_spaces(fragments, segment.block.text[segment.start : segment.end])
        return fragments

    def _spans(self, by_word: bool) -> Iterator[tuple[Span, Protected | None]]:
        """The stand-ins with their protected spans, and the text between them: word by word, or in one piece."""
        text, done = self.translation.text, 0
        for (start, end), protected in [*self.replacements, ((len(text), len(text)), None)]:
            between = text[done:start]
            spans = word_spans(between) if by_word else [(len(between) - len(between.lstrip()), len(between.rstrip()))]
            yield from (((done + first, done + last), None) for first, last in spans if first < last)
            if protected:
                yield (start, end), protected
            done = end

    def _fragments(self) -> list[Fragment]:
        """The output as the model spaced it, with a copy for each stand-in."""
        source, segment, text = self.model_input, self.model_input.segment, self.translation.text
        sources = [(segment.start, segment.end)] if self.links is None else np.array([b for _, b in source.words()])
        fragments, done = list[Fragment](), 0
        for index, ((start, end), protected) in enumerate(
            self._spans(self.links is not None or bool(segment.block.markup))
        ):
            # What lies in between is white space, or has a deleted argument. At most one space of it stays.
            gap = "".join(filter(str.isspace, text[done:start]))[-1:] if fragments else ""
            if protected:
                fragments.append(Fragment(gap, None, [protected[:2]]))
            else:
                words = text[start:end].upper() if source.is_recased else text[start:end]
                fragments.append(Fragment(gap, words, sources, (1.0,) if self.links is None else self.links[index]))
            done = end
        return fragments


def _insert_hidden(fragments: list[Fragment], span: Protected, segment: Segment) -> None:
    """Inserts a span that the model did not see, with a space on each side where the source has one."""
    source, texts = segment.block.text, [fragment.text or "a" for fragment in fragments]  # A copy counts as a word.
    index = _best_index(fragments, texts, span, segment)

    def needs_space(source_neighbour: str, output_neighbour: str) -> bool:
        if is_unspaced(source_neighbour):  # Then the source says nothing about spaces.
            return span.is_word and not is_unspaced(output_neighbour)
        return source_neighbour.isspace() or (span.is_word and output_neighbour.isdigit())

    space_before = index > 0 and needs_space(source[span.start - 1], texts[index - 1][-1])
    # A span that attaches to the word before it leaves the next gap as it is.
    if index < len(fragments) and (space_before or index == 0):
        before_punctuation = index > 0 and _PUNCTUATION.match(texts[index])
        space_after = not before_punctuation and needs_space(source[span.end : span.end + 1], texts[index][0])
        fragments[index].gap = " " if space_after or (span.is_word and fragments[index].gap) else ""
    fragments.insert(index, Fragment(" " * space_before, None, [span[:2]]))


def _best_index(fragments: list[Fragment], texts: list[str], span: Protected, segment: Segment) -> int:
    """The word boundary that best separates what came before the span in the source from what came after it."""
    if span.start == segment.start:
        return 0
    if span.end == segment.end:
        return len(fragments)
    gains = np.cumsum([0, *(fragment.share_in(segment.start, span.start) - 0.5 for fragment in fragments)])
    for index in range(1, len(fragments)):  # "don't" is three fragments, but one word.
        attached = texts[index + 1] if index + 1 < len(fragments) and not fragments[index + 1].gap else ""
        is_joined = not fragments[index].gap and not is_unspaced(texts[index - 1][-1])
        if is_joined and _CONTINUES_A_WORD.match(texts[index] + attached):
            gains[index] = -np.inf
    return int(gains.argmax())


def _respace_around_copies(fragments: list[Fragment], segment: Segment) -> None:
    """The model read `%dms` as `12 ms`, so its spaces around a stand-in are not always right. Three rules apply.

    1. Beside the same word as in the source, a copy gets the source's gap.
    2. A copy that touched a word still does, if it is an escape such as `\\n` or the model takes whole texts.
    3. A copy is not attached to the end of an ASCII word, unless it was in the source.
    """
    source = segment.block.text
    for left, right in itertools.pairwise(fragments):
        if left.text is not None and right.text is None:
            start = right.sources[0][0]
            old, new = _WORD_BEFORE.match(source, endpos=start), _WORD_BEFORE.match(left.text)
        elif left.text is None and right.text is not None:
            start, end = left.sources[0]
            old, new = _WORD_AFTER.match(source, pos=end), _WORD_AFTER.match(right.text)
        else:
            continue
        assert old and new  # Both patterns match the empty string.
        stays_attached = not old["gap"] and (source[start] == "\\" or not segment.context.keeps_everything)
        if old["word"] and old["gap"] != "\n" and (new["word"] == old["word"] or stays_attached):
            right.gap = old["gap"]
        elif right.text is None and _is_ascii_word(new["word"]) and (old["gap"] or not old["word"].isascii()):
            right.gap = right.gap or " "


def _restore_no_break_spaces(fragments: list[Fragment], source: str) -> None:
    """The model read a plain space in `10&nbsp;km`. Neighbours that are unchanged get their no-break space back."""
    for first, space, second in _AROUND_A_NO_BREAK_SPACE.findall(source) if not source.isascii() else ():
        for index, fragment in enumerate(fragments):
            if fragment.text == second and index and first.endswith(fragments[index - 1].text or " "):
                fragment.gap = space
            elif fragment.text:
                fragment.text = fragment.text.replace(f"{first} {second}", first + space + second)


def _is_ascii_word(text: str) -> bool:
    return text.isascii() and text.isalnum()
