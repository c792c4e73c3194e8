"""Which terms a source asks for, whether an output has them, and the pieces that would put them there.

A term's pieces depend on whether a space comes before it, so both encodings are searched.
"""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from transformer_jax.data.arguments import as_iterable, as_text
from transformer_jax.data.tokenizers.sentencepiece_vocabulary import normalize
from transformer_jax.data.tokenizers.spelling import check_spelling
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.errors import InputError
from transformer_jax.inference.text.words import begins_a_word, without_case, words_of
from transformer_jax.inference.tokenizer_checks import why_unspellable

Words = tuple[str, ...]
Pieces = tuple[int, ...]

_NEIGHBOURS = ("(", "1", "a")  # A term is encoded after the first of these that does not merge with it.


@dataclasses.dataclass(frozen=True)
class Term:
    """A target term as the tokenizer writes it, with its pieces after a space and after no space."""

    text: str
    spaced: Pieces
    unspaced: Pieces

    def is_in(self, output: str) -> bool:
        """A lower-case term may be capitalised at the start of the output."""
        output = normalize(output)
        capitalised = self.text[0].title() + self.text[1:]
        return begins_a_word(self.text, output) or (self.text.islower() and output.startswith(capitalised))


class Glossary:
    """Finds source terms as whole words, in any letter case. The longest match wins, then the exact case."""

    def __init__(
        self, entries: Any, tokenizer: Tokenizer, options: DecodingOptions, keep_special_tokens: bool = False
    ) -> None:
        self._tokenizer, self._keep_special_tokens = tokenizer, keep_special_tokens
        self._targets: dict[Words, dict[Words, str]] = {}  # By case-folded words, and then by exact words.
        self._terms: dict[str, Term] = {}
        for source, target in _pairs(entries):
            words = words_of(source)
            if not (words and target):
                raise InputError(f"the glossary's entry {source!r}: {target!r} has an empty side")
            cases = self._targets.setdefault(without_case(words), {})
            if cases.get(words, target) != target:
                raise InputError(f"the glossary has both {cases[words]!r} and {target!r} for {source!r}; keep one")
            cases[words] = target
        self._longest = max(map(len, self._targets), default=0)
        if self._targets:
            _refuse_conflicts(options)
        # A large glossary may well have a few such terms, which no sentence needs.
        targets = [target for cases in self._targets.values() for target in cases.values()]
        if reason := why_unspellable(report := check_spelling(targets, tokenizer, target=True)):
            example = next(filter(None, report)).example
            message = f"{reason} in the glossary, as in {example!r}; a line that needs such a term is refused"
            warnings.warn(message, stacklevel=3)

    def terms_for(self, sentence: str, line: int) -> list[Term]:
        return [self._term(target, line) for target in dict.fromkeys(target for _, target in self._matches(sentence))]

    def source_words_in(self, text: str) -> set[str]:
        """The case-folded words of the source terms that occur in `text`."""
        return {word for words, _ in self._matches(text) for word in words}

    def constraints(self, terms: Sequence[Term], draft: list[int]) -> list[list[Pieces]]:
        """Encodings of all the terms. In some of them, a term that the draft has keeps its pieces from the draft."""
        kept = [self._pieces_in(draft, term) for term in terms]
        encodings = [
            [term.spaced for term in terms],
            [pieces or term.spaced for term, pieces in zip(terms, kept, strict=True)],
            [pieces or term.unspaced for term, pieces in zip(terms, kept, strict=True)],
        ]
        return [encoding for number, encoding in enumerate(encodings) if encoding not in encodings[:number]]

    def _matches(self, sentence: str) -> Iterator[tuple[Words, str]]:
        words, start = words_of(sentence) if self._targets else (), 0
        folded = without_case(words)
        while start < len(words):
            ends = range(min(len(words), start + self._longest), start, -1)
            end = next((end for end in ends if folded[start:end] in self._targets), None)
            if end:
                cases = self._targets[folded[start:end]]
                # Running text adds capitals, in a title or a first word, and seldom takes them away.
                yield folded[start:end], cases.get(words[start:end]) or cases[min(cases, key=_capitals)]
            start = end or start + 1

    def _term(self, target: str, line: int) -> Term:
        if target not in self._terms:
            reason = why_unspellable(check_spelling([target], self._tokenizer, target=True))
            spaced = () if reason else self._pieces_after(" ", target)
            if not (text := self._text(spaced)):
                raise InputError(
                    f"line {line} needs the glossary's term {target!r}, but {reason or 'it decodes to nothing'}; "
                    "write it another way, or use another model"
                )
            if text != target:
                warnings.warn(f"the tokenizer writes the glossary's term {target!r} as {text!r}", stacklevel=4)
            self._terms[target] = Term(text, spaced, self._pieces_after("", target))
        return self._terms[target]

    def _pieces_after(self, gap: str, target: str) -> Pieces:
        for neighbour in _NEIGHBOURS:
            before, both = self._tokenizer.encode_plain([neighbour, neighbour + gap + target])
            if both[: len(before)] == before and both != before:
                return tuple(both[len(before) :])
        return tuple(self._tokenizer.encode_plain([target])[0])

    def _pieces_in(self, draft: list[int], term: Term) -> Pieces:
        """The shortest run of ids that has the term, with any space piece before it; empty if there is no such run."""
        end = next((end for end in range(1, len(draft) + 1) if term.is_in(self._text(draft[:end]))), 0)
        start = next((start for start in reversed(range(end)) if term.is_in(self._text(draft[start:end]))), 0)
        follows_a_space = start and self._tokenizer.pieces(draft[start - 1 : start])[0] in ("▁", "Ġ")
        return tuple(draft[start - bool(follows_a_space) : end])

    def _text(self, ids: Sequence[int]) -> str:
        return normalize(self._tokenizer.decode(ids, keep_special_tokens=self._keep_special_tokens))


def _pairs(entries: Any) -> Iterator[tuple[str, str]]:
    """From a mapping, a pandas column by its labels, or rows of two."""
    if getattr(entries, "ndim", None) == 2:
        rows = np.asarray(entries, object).tolist()
    else:
        rows = entries.items() if hasattr(entries, "items") else entries
    if isinstance(rows, str):
        raise InputError("glossary takes a dict from source terms to target terms, not a string")
    for index, row in enumerate(as_iterable(rows, "glossary")):
        if not isinstance(row, tuple | list) or len(row) != 2:
            raise InputError(f"glossary[{index}] must be a source term and a target term, not {row!r:.60}")
        source = as_text(row[0], f"the source term of the glossary's entry {index}")
        yield source, normalize(as_text(row[1], f"the target term of the glossary's entry {index} ({source!r})"))


def _refuse_conflicts(options: DecodingOptions) -> None:
    conflicts = {
        "sampling (temperature, top_k, top_p)": options.samples,
        "no_repeat_ngram; set that to 0": options.no_repeat_ngram,
        "beam_size 1; raise it": options.width == 1,
    }
    if conflict := next((name for name, present in conflicts.items() if present), None):
        raise InputError(f"a glossary cannot be combined with {conflict}")


def _capitals(words: Words) -> int:
    return sum(map(str.isupper, "".join(words)))
