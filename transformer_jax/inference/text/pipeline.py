"""Texts are read as blocks, cut into sentences, translated together, and written out again."""

import dataclasses
import itertools
import warnings
from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np

from transformer_jax.data.tokenizers.arguments import as_switch
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.errors import InputError
from transformer_jax.inference.sentence_search import SentenceSearch
from transformer_jax.inference.text.alignment import Aligner, Pair
from transformer_jax.inference.text.blocks import Block, Element, Word, has_letters
from transformer_jax.inference.text.html import read_html
from transformer_jax.inference.text.placeholders import TAKEN_IN_ORDER, protected_spans
from transformer_jax.inference.text.segments import gap_between, sentence_starts, within_limit
from transformer_jax.inference.text.stand_ins import LAST_ATTEMPT, Attempt, Draft, links_to_itself
from transformer_jax.inference.text.words import word_spans
from transformer_jax.inference.text.writing import Linked, as_html, escaped
from transformer_jax.inference.translation import Span, Translation

Format = Literal["text", "html"]

_MOST_KEPT_WORDS = 64  # In a sentence. Putting each one back takes a look at all the others.
_NOTHING = Translation("", [], 0.0, [])


@dataclasses.dataclass
class _Sentence:
    """Some words of a block. `outputs` has its translations, best first, each with its words and their links."""

    block: Block
    places: range
    tokenizer: BaseTokenizer
    line: int
    outputs: list[tuple[Translation, list[tuple[Word, np.ndarray]]]] = dataclasses.field(default_factory=list)

    @property
    def words(self) -> list[Word]:
        return self.block.words[self.places.start : self.places.stop]

    def output(self, rank: int) -> tuple[Translation, list[tuple[Word, np.ndarray]]]:
        return self.outputs[min(rank, len(self.outputs) - 1)]

    def warn_of_placeholders(self, draft: Draft) -> None:
        """In the latest output, which `draft` has become."""
        if draft.made_up:
            message = f"the model made up the placeholder {draft.made_up[0]:.40}, which is left out"
            warnings.warn(f"line {self.line}: {message}", stacklevel=1)
        kept = [(links.argmax(), word.text) for word, links in self.outputs[-1][1] if word.is_kept]
        origins = [origin for origin, text in kept if TAKEN_IN_ORDER.fullmatch(text)]
        if origins != sorted(origins):
            message = "placeholders without a number have changed their order; number them, as in %1$s or {0}"
            warnings.warn(f"line {self.line}: {message}", stacklevel=1)

    def has_a_tag_inside(self, elements: list[Element]) -> bool:
        return any(
            {element.first, element.last} & set(self.places[1:]) or self.has_a_tag_inside(element.children)
            for element in elements
            if element.first < self.places.stop and self.places.start < element.last
        )


@dataclasses.dataclass(frozen=True)
class DocumentSearch:
    search: SentenceSearch
    aligner: Aligner
    split_sentences: bool
    protect: bool
    format: Format
    alignments: bool

    def __post_init__(self) -> None:
        for name in ("split_sentences", "protect", "alignments"):
            object.__setattr__(self, name, as_switch(getattr(self, name), name))
        if not isinstance(self.format, str) or self.format not in get_args(Format):
            raise InputError(f"format must be text or html, not {self.format!r:.40}")
        if self.alignments and self.format == "html":
            raise InputError("alignments count the characters of plain text, so they cannot be combined with html")

    def __call__(
        self, texts: list[str], tokenizers: list[BaseTokenizer], lines: Sequence[int], prefixes: list[list[int]] | None
    ) -> tuple[list[list[Translation]], list[tuple[int, str, str]]]:
        """Each text's `n_best`; and each sentence's line, what the model read, and its best output."""
        if not (self._keeps_spacing or self.protect):
            results = self.search(texts, tokenizers, lines, prefixes)
            pairs = [(line, text, found[0].text) for line, text, found in zip(lines, texts, results, strict=True)]
            return (self._aligned(texts, tokenizers, results) if self.alignments else results), pairs
        if prefixes is not None:
            raise InputError("prefixes cannot be combined with split_sentences, protect or html")
        documents = list(map(self._read, texts, tokenizers, lines))
        sentences = [sentence for parts in documents for part in parts if isinstance(part, list) for sentence in part]
        pairs = self._translate(sentences)
        results = []
        for parts in documents:
            count = max((len(own.outputs) for part in parts if isinstance(part, list) for own in part), default=1)
            results.append([self._write(parts, rank) for rank in range(count)])
        return results, pairs

    def _aligned(
        self, texts: list[str], tokenizers: list[BaseTokenizer], results: list[list[Translation]]
    ) -> list[list[Translation]]:
        pairs = [
            Pair(tokenizer, text, word_spans(text), own.text, word_spans(own.text), own.ids)
            for text, tokenizer, found in zip(texts, tokenizers, results, strict=True)
            for own in found
        ]
        alignments = (
            [(pair.source_words[row.argmax()], word) for word, row in zip(pair.target_words, links, strict=True)]
            for pair, links in zip(pairs, self.aligner(pairs), strict=True)
        )
        return [[dataclasses.replace(own, alignment=next(alignments)) for own in found] for found in results]

    def _read(self, text: str, tokenizer: BaseTokenizer, line: int) -> list[str | list[_Sentence]]:
        whole = text
        if not tokenizer.source_prefix and (tag := self.search.tokenizer.written_tag(text)):  # Every sentence needs it.
            text, tokenizer = text[len(tag) :].lstrip(), tokenizer.with_source_prefix(tag)
        parts: list[str | Block] = [block := Block()]
        if self.format == "html":
            parts = read_html(text, self.protect)
        else:
            block.add_text(text, protected_spans(text, self.protect), offset=len(whole) - len(text))
        return [self._sentences(part, tokenizer, line) if isinstance(part, Block) else part for part in parts]

    def _sentences(self, block: Block, tokenizer: BaseTokenizer, line: int) -> str | list[_Sentence]:
        def fits(words: list[Word]) -> bool:
            if sum(word.is_kept for word in words) > _MOST_KEPT_WORDS:
                return False
            size = sum(len(word.gap) + (4 if word.is_kept else len(word.text.encode())) for word in words)
            limit = self.aligner.max_source_tokens
            if not self._keeps_spacing or size + len(tokenizer.source_prefix.encode()) < limit // 2:
                return True
            return len(tokenizer.encode(Attempt(words, 0).text)) <= limit

        if not block.words:
            return block.end * self._keeps_spacing
        split_lines = self._keeps_spacing and not block.wrapped
        starts = sentence_starts(block, tokenizer.languages.source, self.split_sentences, split_lines)
        spans = itertools.pairwise([*starts, len(block.words)])
        return [
            _Sentence(block, own, tokenizer, line) for span in spans for own in within_limit(block.words, *span, fits)
        ]

    def _translate(self, sentences: list[_Sentence]) -> list[tuple[int, str, str]]:
        left, drafts, pairs = [], list[tuple[_Sentence, Attempt, Draft]](), []
        for sentence in sentences:
            words = sentence.words
            if has_letters(words) or not (self._keeps_spacing or any(word.is_kept for word in words)):
                left.append(sentence)
            else:
                sentence.outputs.append((_NOTHING, list(zip(words, links_to_itself(len(words)), strict=True))))
        for number in range(LAST_ATTEMPT + 1):
            if not left:
                break
            tried, attempts, left = left, [Attempt(sentence.words, number) for sentence in left], []
            asked = [own.text for own in attempts], [own.tokenizer for own in tried], [own.line for own in tried]
            for sentence, attempt, found in zip(tried, attempts, self.search(*asked), strict=True):
                whole = [draft for own in found if (draft := attempt.draft(own, self.protect))]
                if whole and whole[0].translation is found[0]:
                    drafts += [(sentence, attempt, draft) for draft in whole]
                    pairs.append((sentence.line, attempt.text, found[0].text))
                else:
                    left.append(sentence)
        needs_links = [
            self.alignments or attempt.leaves_out_words or sentence.has_a_tag_inside(sentence.block.elements)
            for sentence, attempt, _ in drafts
        ]
        chosen = itertools.compress(drafts, needs_links)
        links = iter(self.aligner([attempt.pair(draft, sentence.tokenizer) for sentence, attempt, draft in chosen]))
        for (sentence, attempt, draft), is_needed in zip(drafts, needs_links, strict=True):
            sentence.outputs.append((draft.translation, attempt.restored(draft, next(links) if is_needed else None)))
            sentence.warn_of_placeholders(draft)
        return pairs

    def _write(self, parts: list[str | list[_Sentence]], rank: int) -> Translation:
        """The translation that takes each sentence's output of this rank."""
        text, alignment, own = "", list[tuple[Span, Span]](), list[Translation]()
        for part in parts:
            if isinstance(part, str):
                text += part
                continue
            block, words = part[0].block, self._joined(part, rank)
            own += [sentence.output(rank)[0] for sentence in part]
            if self.format == "html":
                text += as_html(words, block.elements) + escaped(block.end)
                continue
            for word, first, links in words:
                source, text = block.words[first + links.argmax()], text + word.gap + word.text
                spans = (source.start, source.start + len(source.text)), (len(text) - len(word.text), len(text))
                alignment += [spans] * bool(word.text)
            text += block.end * self._keeps_spacing
        return Translation(
            text,
            [token for one in own for token in one.ids],
            sum((one.score for one in own), 0.0),
            [score for one in own for score in one.token_scores],
            any(one.hit_cap for one in own),
            alignment if self.alignments else None,
        )

    def _joined(self, sentences: list[_Sentence], rank: int) -> list[Linked]:
        words: list[Linked] = []
        for sentence in sentences:
            first, source = sentence.places.start, sentence.block.words
            (word, links), *rest = sentence.output(rank)[1] or [(Word("", ""), np.eye(1, len(sentence.places))[0])]
            gap = source[first].gap * self._keeps_spacing
            if words:
                gap = gap_between(gap, source[first - 1].text, words[-1].word.text, word.text)
            words += [Linked(own, first, row) for own, row in [(word._replace(gap=gap), links), *rest]]
        return words

    @property
    def _keeps_spacing(self) -> bool:
        return self.split_sentences or self.format == "html"
