"""Which steps of the text pipeline suit a model. They help a translator, and would harm a model of other texts."""

from collections.abc import Iterable, Sequence
from statistics import correlation, fmean, pstdev

import regex

from transformer_jax.data.tokenizers.languages import is_same_language
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.decoding.options import SHORTEST_SUMMARY, TEXT_STEPS, DecodingOptions
from transformer_jax.inference.text import checks
from transformer_jax.inference.text.placeholders import PLACEHOLDER
from transformer_jax.inference.text.segments import sentence_ends
from transformer_jax.inference.text.words import UNSPACED_OR_ITS_PUNCTUATION, words_of

T5_TRANSLATION = regex.compile(r"[Tt]ranslate (?:from )?\p{Lu}\p{Ll}+ (?:in)?to \p{Lu}\p{Ll}+:")
_PRIOR_CASES = 5
_WORD = regex.compile(rf"\p{{P}}*+(?:[\p{{L}}\p{{M}}]{{2,}}+\p{{P}}*+)++|.*{UNSPACED_OR_ITS_PUNCTUATION}.*", regex.V1)
_LAST_MARK = regex.compile(r"[\p{Sentence_Terminal}\p{Line_Break=Complex_Context}]\W*+$")  # Thai has no full stop.
_INSTRUCTION = regex.compile(r"[\w \-]{1,40}:|[<\[>_]")


def steps_of(options: DecodingOptions, tokenizer: Tokenizer) -> tuple[str, ...]:
    """The stored steps; for a model that stores none, the steps that its prefix and its languages suggest."""
    if options.text_steps is not None:
        return options.text_steps
    if options.summarizes or options.min_length >= SHORTEST_SUMMARY or has_one_language(tokenizer):
        return ()
    if T5_TRANSLATION.match(tokenizer.source_prefix):
        return TEXT_STEPS
    return () if tokenizer.is_pretrained and not tokenizer.languages.targets else ("split_sentences", "protect")


def has_one_language(tokenizer: Tokenizer) -> bool:
    source, target = tokenizer.languages.default("source"), tokenizer.languages.default("target")
    return bool(source and target and is_same_language(source, target))


def steps_for_pairs(pairs: Sequence[tuple[str, str]], language: str | None = None) -> tuple[str, ...]:
    """The steps that a sample of training pairs agrees with. `language` is that of the sources."""
    pairs = [(_without_direction(source), target) for source, target in pairs if source.strip() and target.strip()]
    sources, targets = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if not (pairs and fmean(map(_is_prose, sources)) > 0.5 and fmean(map(_is_prose, targets)) > 0.5):
        return ()
    if not _follow_their_sources(sources, targets):
        return ()
    keeps_numbers = (
        _agreement(not checks.lost_numbers(*pair) for pair in pairs if checks.lost_numbers(pair[0], "")) >= 0.5
    )
    keeps_digits = _agreement(_has_a_digit(target) for source, target in pairs if _has_a_digit(source)) >= 0.25
    # A language code, a task or a tag before each source would reach only its first sentence.
    has_instructions = fmean(bool(_INSTRUCTION.match(source)) for source in sources) > 0.5
    changes_language = fmean(map(_shares_most_words, sources, targets)) < 0.5
    agrees = {
        "split_sentences": not has_instructions
        and fmean(len(sentence_ends(source, language)) == 1 for source in sources) >= 0.75,
        "protect": keeps_digits
        and _agreement(placeholder in target for source, target in pairs for placeholder in PLACEHOLDER.findall(source))
        >= 0.5,
        # A model that rewrites text in one language, as in grammar correction, must see the capitals.
        "recase": changes_language
        and _agreement(target.isupper() for source, target in pairs if checks.is_all_capitals(source)) >= 0.5,
        "check_numbers": keeps_digits and keeps_numbers,
        # A number that is written in words may well repeat one.
        "check_repetition": keeps_digits and sum(map(_adds_a_loop, sources, targets)) <= 1 + len(pairs) / 100,
        "check_language": changes_language,
    }
    return tuple(step for step in TEXT_STEPS if agrees[step])


def _follow_their_sources(sources: list[str], targets: list[str]) -> bool:
    """Whether the targets follow the sources in length and final punctuation, unlike summaries or answers."""
    sizes = [[len(text.encode()) for text in side] for side in (sources, targets)]
    varies = all(pstdev(side) > 0.2 * fmean(side) for side in sizes)
    closed = (
        bool(_LAST_MARK.search(target[-20:]))
        for source, target in zip(sources, targets, strict=True)
        if _LAST_MARK.search(source[-20:])
    )
    is_short = sum(sizes[1]) < sum(sizes[0]) / 4
    is_unrelated = varies and correlation(*sizes) < 0.5 - 2 / len(sources) ** 0.5  # Less two standard errors.
    return not (is_short or is_unrelated) and _agreement(closed) >= 0.5


def _without_direction(source: str) -> str:
    """The pipeline gives every sentence of a text the direction that is written before it."""
    return regex.sub(rf"^(?:(?=t){T5_TRANSLATION.pattern}|>>\w+<<)\s*", "", source)


def _is_prose(text: str) -> bool:
    words = [word for word in text.split() if len(word) > 1]
    return sum(bool(_WORD.fullmatch(word)) for word in words) > len(words) / 2 and (" " in text or not text.isascii())


def _shares_most_words(source: str, target: str) -> bool:
    known, words = set(words_of(source.lower())), [word for word in words_of(target.lower()) if word.isalpha()]
    return sum(word in known for word in words) > len(words) / 2


def _adds_a_loop(source: str, target: str) -> bool:
    return checks.is_a_loop(words_of(target), lambda: words_of(source))


def _has_a_digit(text: str) -> bool:
    return any(map(str.isdecimal, text))


def _agreement(cases: Iterable[bool]) -> float:
    """The smoothed fraction of true cases. Cases may be rare, and one odd pair should not turn a step off."""
    return fmean([*[True] * _PRIOR_CASES, *cases])
