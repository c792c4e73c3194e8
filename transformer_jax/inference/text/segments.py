"""Where sentences end, the space between their translations, and noticing that some were left out."""

import bisect
import itertools
from collections.abc import Callable, Iterator

import regex

from transformer_jax.inference.text.blocks import Block, Word
from transformer_jax.inference.text.words import UNSPACED_OR_ITS_PUNCTUATION, without_case, words_of

_LINE_BREAK = regex.compile(r"[\n\r\v\f\x85\u2028\u2029]")
# Thai, Lao, Khmer and Burmese have no space between words, but do have one between sentences.
_UNSPACED = regex.compile(rf"[{UNSPACED_OR_ITS_PUNCTUATION}--\p{{Line_Break=Complex_Context}}]", regex.V1)
_CLAUSE_END = regex.compile(r"\p{Terminal_Punctuation}")
_SHARED_BY_A_SUMMARY = 0.5


def segments(text: str, language: str | None) -> list[str]:
    import sentencex

    return sentencex.segment(regex.split("[-_]", language or "en")[0].lower(), text)


def sentence_starts(block: Block, language: str | None, split_sentences: bool, split_lines: bool) -> list[int]:
    """The first word of each."""
    words = block.words
    starts = {index for index, word in enumerate(words) if split_lines and _LINE_BREAK.search(word.gap)}
    starts.difference_update(*(range(element.first + 1, element.last) for element in block.elements))
    if split_sentences:
        # A placeholder's own full stops end no sentence.
        plain = [" " * bool(w.gap) + ("Name" * w.is_spoken if w.is_kept else w.text) for w in words]
        text, ends, done = "".join(plain), list(itertools.accumulate(map(len, plain))), 0
        for sentence in segments(text, language):
            done = text.index(own := sentence.strip(), done) + len(own)
            starts.add(bisect.bisect_right(ends, done))
    return [
        0,
        *(index for index in sorted(starts - {0, len(words)}) if not _is_attached(*words[index - 1 : index + 1])),
    ]


def _is_attached(before: Word, word: Word) -> bool:
    """As in `%d.%d`."""
    return word.is_joined or (word.is_kept and not word.gap and before.text == ".")


def within_limit(words: list[Word], first: int, last: int, fits: Callable[[list[Word]], bool]) -> Iterator[range]:
    """A sentence that is too long for the model is halved, after a clause if one ends near its middle."""
    if last - first < 2 or fits(words[first:last]):
        yield range(first, last)
        return
    quarter, middle = max(1, (last - first) // 4), (first + last) // 2
    cut = max(
        range(first + quarter, last - quarter + 1),
        key=lambda at: (
            not words[at].is_joined,
            bool(_CLAUSE_END.fullmatch(words[at - 1].text)),
            bool(words[at].gap),
            -abs(at - middle),
        ),
    )
    yield from within_limit(words, first, cut, fits)
    yield from within_limit(words, cut, last, fits)


def gap_between(gap: str, source_before: str, before: str, after: str) -> str:
    """The source's, except that Chinese and Japanese have no space between sentences and other scripts need one."""
    if not (before and after):
        return gap
    was_unspaced, is_unspaced = (bool(_UNSPACED.match(text[-1])) for text in (source_before, before))
    if gap == " " and is_unspaced and not was_unspaced:
        return ""
    return gap or " " * (not is_unspaced)


def seems_to_drop_sentences(source: str, output: str, language: str | None) -> bool:
    """It has at most half of the sentences, is much shorter, and is no summary, which has the source's own words."""
    size = len(output.encode()) / max(1, len(source.encode()))
    if size > 0.8:
        return False
    given, written = (sum(any(map(str.isalpha, own)) for own in segments(text, language)) for text in (source, output))
    if given < 2 * max(1, written) + (size > 0.6):
        return False
    known, words = set(without_case(words_of(source))), [w for w in without_case(words_of(output)) if w.isalpha()]
    return sum(word in known for word in words) <= _SHARED_BY_A_SUMMARY * len(words)
