"""The `Segment`, which is what the model reads at once, and cutting a block into segments."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import regex

from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.inference.text.documents import Block, Protected, within
from transformer_jax.inference.text.words import WORD

if TYPE_CHECKING:
    from transformer_jax.inference.text.stand_ins import Draft

MOST_WORDS = 100  # A model leaves parts of a longer sentence out. Marks of punctuation count too.
_WINDOW = 4000  # sentencex takes quadratic time for Chinese.
_NEAR = 200
# sentencex ends no sentence inside quotes or brackets, however many they hold.
_ENCLOSING = regex.compile(r"(?<!\p{L})\p{Quotation_Mark}|\p{Quotation_Mark}(?!\p{L})|(?<=^|[.!?] )[(\[]")
_CLOSING = regex.compile(r"[\p{Quotation_Mark}\p{Pe}--\p{Ps}]*+(?<![\u3002\uff01\uff1f]“)", regex.V1)
_GOES_ON = regex.compile(r"(?<=[\p{Quotation_Mark}\p{Pe}])\s*+[\p{Ll},]|(?<=[.!?])[^\s\p{Lo}]")
_AFTER_EMOJI = regex.compile(r"(?<=[\p{Emoji_Presentation}\ufe0f]) (?=\p{Lu})")
_LETTER, _LETTER_OR_DIGIT, _CLAUSE_END = map(regex.compile, (r"\p{L}", r"[\p{L}\p{N}]", r"\p{Terminal_Punctuation}"))


@dataclasses.dataclass(frozen=True)
class Context:
    """What all segments of a text share. `flags` collects the problems that belong to no single output."""

    tokenizer: Tokenizer
    line: int
    steps: frozenset[str]
    flags: set[str] = dataclasses.field(default_factory=set)

    @functools.cached_property
    def keeps_everything(self) -> bool:
        """Whether the output must have all that the source has, which a summary need not."""
        return not self.steps.isdisjoint(("split_sentences", "protect", "check_numbers"))


@dataclasses.dataclass(eq=False)
class Segment:
    """A span of a block, usually a sentence, on its way through the pipeline.

    Attributes:
        protected: The spans in it that are copied, in order.
        stand_in_kind: Which kind of stand-in its next search takes.
        forbids_repeats: Whether its next search keeps phrases from occurring twice.
        needs_a_beam: Whether its next search must be wide enough to find a way around the unknown token.
        cuts: How often it has been cut because its output hit the length cap.
        drafts: The best outputs so far, best first. With none, the source is copied.
    """

    block: Block
    start: int
    end: int
    protected: list[Protected]
    context: Context
    stand_in_kind: int = 0
    forbids_repeats: bool = False
    needs_a_beam: bool = False
    cuts: int = 0
    drafts: list["Draft"] = dataclasses.field(default_factory=list)

    def masked(self) -> str:
        """Its text with a made-up word for each protected span that counts as a word, and spaces for the others."""
        return self._filled(lambda span: ("Q" * (span.end - span.start)).capitalize() if span.is_word else "")

    def unprotected_text(self) -> str:
        """Its text with spaces for the protected spans."""
        return self._filled(lambda _: "")

    def _filled(self, filling: Callable[[Protected], str]) -> str:
        if not self.protected:
            return self.block.text[self.start : self.end]
        text, parts, done = self.block.text, list[str](), self.start
        for span in self.protected:
            parts += text[done : span.start], filling(span).ljust(span.end - span.start)
            done = span.end
        return "".join([*parts, text[done : self.end]])

    def part(self, start: int, end: int) -> list["Segment"]:
        """A part of it, stripped of white space and emoji or markup at the ends. Empty if nothing needs translating."""
        part = Segment(self.block, start, end, within(self.protected, start, end), self.context, cuts=self.cuts)
        wanted = _LETTER if "protect" in self.context.steps else _LETTER_OR_DIGIT
        if self.context.keeps_everything and not wanted.search(part.unprotected_text()):
            return []
        masked = part.masked()
        part.start, part.end = end - len(masked.lstrip()), start + len(masked.rstrip())
        part.protected = within(part.protected, part.start, part.end)
        return [part] if part.start < part.end else []

    def sentences(self) -> list["Segment"]:
        if "split_sentences" not in self.context.steps:
            return self.part(self.start, self.end)
        text, language = self.block.text[self.start : self.end], self.context.tokenizer.languages.default("source")
        ends = sentence_ends(self.masked(), language)
        if not text.isascii():
            ends = sorted({*ends, *(match.start() for match in _AFTER_EMOJI.finditer(text))})
        cuts = [
            self.start,
            *(self.start + end for end in ends[:-1] if not self._is_protected(self.start + end)),
            self.end,
        ]
        return [part for span in itertools.pairwise(cuts) for part in self.part(*span)]

    def is_long(self) -> bool:
        if self.end - self.start <= MOST_WORDS:
            return False
        return len(self.protected) > MOST_WORDS or any(itertools.islice(WORD.finditer(self.masked()), MOST_WORDS, None))

    def cut(self, low: int, high: int) -> list["Segment"] | None:
        """Cuts it in two near the middle of this range, preferably after a clause. None if no cut is possible."""
        text, middle = self.block.text, (low + high) // 2
        reach = min(_NEAR, (high - low) // 4)
        positions = [*self._word_starts(middle - reach, middle + reach)] or [*self._word_starts(low, high)]
        if not positions:
            return None

        def preference(position: int) -> tuple:
            before = text[max(0, position - 2) : position]
            is_spaced = before[-1].isspace()
            ends_a_clause = _CLAUSE_END.match(before.rstrip()[-1:]) and (is_spaced or not before.isascii())
            return bool(ends_a_clause), is_spaced, -abs(position - middle)

        position = max(positions, key=preference)
        return self.part(self.start, position) + self.part(position, self.end)

    def _word_starts(self, low: int, high: int) -> Iterator[int]:
        words = WORD.finditer(self.block.text, max(self.start, low - 1), min(self.end, high + 1))
        return (
            word.start()
            for word in words
            if max(self.start, low - 1) < word.start() and not self._is_protected(word.start())
        )

    def _is_protected(self, position: int) -> bool:
        """Whether a cut here would fall inside a protected span."""
        index = bisect.bisect_left(self.protected, (position,))
        return index > 0 and position < self.protected[index - 1].end


def sentence_ends(text: str, language: str | None) -> list[int]:
    """Where each sentence ends. The last position is the end of the text."""
    import sentencex

    plain, code = _ENCLOSING.sub(" ", text), (language or "en").replace("_", "-").partition("-")[0].lower()
    ends, done = [], 0
    while done < len(text):
        start, sentences = done, sentencex.segment(code, plain[done : done + _WINDOW])
        for sentence in sentences[:-1]:
            done = plain.index(stripped := sentence.strip(), done) + len(stripped)
            closing = _CLOSING.match(text, done)
            end = closing.end() if closing else done
            if stripped and not _GOES_ON.match(text, end):
                ends.append(end)
        if start + _WINDOW >= len(text):
            break
        done = max(done, start + _WINDOW // 2)
    return [*ends, len(text)]


def merged(spans: list[Protected], text: str | None = None) -> list[Protected]:
    """Sorts the spans and merges overlapping ones. Given `text`, also merges spans separated only by white space."""
    result: list[Protected] = []
    for span in sorted(spans):
        if result and (span.start < result[-1].end or (text and not text[result[-1].end : span.start].strip())):
            last = result.pop()
            span = Protected(last.start, max(last.end, span.end), last.is_word or span.is_word)
        result.append(span)
    return result
