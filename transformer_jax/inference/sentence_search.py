"""Searching for the translations of sentences as they are: requests to the engine, glossary terms, MBR selection."""

import collections
import contextlib
import dataclasses
import hashlib
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from transformer_jax.data.tokenizers.spelling import name_lines
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.decoding.engine import Engine
from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.decoding.search_state import Hypotheses, Request
from transformer_jax.errors import InputError
from transformer_jax.inference.directions import encode_each
from transformer_jax.inference.glossary import Glossary, Term
from transformer_jax.inference.text.words import Span, spaces_in_unspaced_script

Length = TypeVar("Length", int, np.ndarray)

_SPARE_TOKENS = 50


@dataclasses.dataclass(frozen=True)
class Translation:
    """One output. A blank source gives an empty text and no ids.

    For a text that was translated in parts, `ids` and `token_scores` are those of the parts in turn, as the model wrote
    them, and `score` is the sum of their scores.

    Attributes:
        text: With the source's line breaks if it was split into sentences, and otherwise a single line.
        ids: Its tokens, with the end token unless it was cut off.
        score: What it was ranked by: the log-probability with all penalties, or with `mbr` the mean chrF.
        token_scores: The model's log-probability of each of `ids`.
        hit_cap: Whether it was cut off at the maximum length.
        alignment: If asked for, a pair for each word of `text`: the character span `(start, end)` of the source word
            that it translates, and its span in `text`.
        flags: What may be wrong with it, even after another search: "length_cap", "repetition", "numbers",
            "untranslated" or "truncated".
    """

    text: str
    ids: list[int]
    score: float
    token_scores: list[float]
    hit_cap: bool = False
    alignment: list[tuple[Span, Span]] | None = None
    flags: tuple[str, ...] = ()

    @property
    def log_probability(self) -> float:
        """The model's score of the whole output, with no penalty."""
        return sum(self.token_scores)


class TooLong(InputError):
    """A source has more tokens than the model takes."""

    @classmethod
    def of(cls, line: int, size: int, limit: int) -> "TooLong":
        return cls(
            f"line {line}: the source has {size:,} tokens, and the limit is {limit:,} (max_source_tokens, or the "
            "model's max_len); shorten it, or set truncate (--truncate) to leave out the rest"
        )


@dataclasses.dataclass(frozen=True)
class SentenceSearch:
    """The search of one call.

    A sentence is first translated without its glossary terms. Only if that output lacks a term is it translated again,
    with the terms as constraints.

    Attributes:
        banned: Gives the ids that a search with the given options must not choose.
    """

    engine: Engine
    banned: Callable[[DecodingOptions], np.ndarray]
    tokenizer: Tokenizer
    options: DecodingOptions
    max_len: int
    glossary: Glossary
    keep_special_tokens: bool
    batch_size: int | None
    cancel: threading.Event | None

    def __call__(
        self,
        sentences: list[str],
        tokenizers: list[Tokenizer],
        lines: Sequence[int],
        prefixes: list[list[int]] | None = None,
    ) -> list[list[Translation]]:
        """The `n_best` of each sentence. A source that is too long is truncated, and its translations are flagged."""
        if (min_length := self.options.min_length) > self.max_len:
            raise InputError(f"min_length ({min_length}) is more than the model's max_len ({self.max_len})")
        terms = list(map(self.glossary.terms_for, sentences, lines))
        sources, limit = encode_each(sentences, tokenizers), self.options.source_limit(self.max_len)
        requests, unused_prefixes = [], []
        for index, (sentence, source, tokenizer) in enumerate(zip(sentences, sources, tokenizers, strict=True)):
            prefix = prefixes[index] if prefixes else []
            if sentence.strip() and source:
                requests.append(
                    self._request(index, tokenizer.truncate(source, limit), tokenizer, prefix, lines[index])
                )
            elif prefix:
                unused_prefixes.append(lines[index])
        if unused_prefixes:
            message = f"{name_lines(unused_prefixes)}: the prefix is not used, because the source is blank"
            warnings.warn(message, stacklevel=2)

        results = [[Translation("", [], 0.0, [])] for _ in sentences]
        retries: list[Request] = []
        for request, outputs in self._run(requests, lines):
            index = request.index
            results[index] = outputs
            if not all(term.is_in(output.text) for term in terms[index] for output in outputs):
                retries += self._with_terms(
                    request, self.glossary.constraints(terms[index], outputs[0].ids), lines[index]
                )
        constrained: dict[int, list[Translation]] = collections.defaultdict(list)
        for request, outputs in self._run(retries, lines):
            constrained[request.index] += outputs
        for index, outputs in constrained.items():
            results[index] = _with_all_terms(terms[index], results[index], outputs)[: self.options.n_best]
        for index in (index for index, source in enumerate(sources) if len(source) > limit):
            results[index] = [
                dataclasses.replace(output, flags=(*output.flags, "truncated")) for output in results[index]
            ]
        return results

    def _request(self, index: int, source: list[int], tokenizer: Tokenizer, prefix: list[int], line: int) -> Request:
        options = self.options
        digest = hashlib.sha256(repr((options.seed, line, source)).encode()).digest()
        key = int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:8], "little")
        prefix = [*tokenizer.forced_ids, *prefix]
        request = Request(index, source, tokenizer.start_id, 0, prefix, key, (), options.candidates)
        return self._with_terms(request, [[]], line)[0]

    def _with_terms(self, request: Request, encodings: Sequence[Sequence[Sequence[int]]], line: int) -> list[Request]:
        """A request for each encoding of the terms that fits the maximum length. The first encoding must fit."""
        requests = []
        for terms in encodings:
            required = len(request.prefix) + sum(map(len, terms))
            max_length = output_limit(len(request.source), required, self.options, self.max_len)
            if required <= max_length:
                requests.append(dataclasses.replace(request, max_length=max_length, terms=terms))
            elif terms is encodings[0]:
                raise InputError(
                    f"line {line}: its prefix and glossary terms need {required} tokens, "
                    f"but the maximum length is {max_length}"
                )
        return requests

    def _run(self, requests: list[Request], lines: Sequence[int]) -> list[tuple[Request, list[Translation]]]:
        options, done = self.options, []
        results = self.engine.run(requests, options, self.banned(options), self.batch_size, self.cancel)
        with contextlib.closing(results):
            for request, hypotheses in results:
                if not (outputs := self._translations(hypotheses)):
                    raise InputError(f"line {lines[request.index]} has no translation: the model gives NaN")
                done.append((request, (_ranked_by_mbr(outputs) if options.mbr else outputs)[: options.n_best]))
        return sorted(done, key=lambda pair: pair[0].index)

    def _translations(self, hypotheses: Hypotheses) -> list[Translation]:
        translations, best = [], (array[: self.options.candidates].tolist() for array in hypotheses)
        for tokens, scores, length, score, hit_cap in zip(*best, strict=True):
            if math.isfinite(score):
                ids, flags = tokens[:length], ("length_cap",) * hit_cap
                text = one_line(self.tokenizer, ids, self.keep_special_tokens)
                translations.append(Translation(text, ids, score, scores[:length], hit_cap, None, flags))
        return translations


def default_max_length(source_length: Length) -> Length:
    """The most output tokens for a source of this many tokens, if `max_length` is unset."""
    return source_length * 3 // 2 + _SPARE_TOKENS


def output_limit(source_length: int, forced_tokens: int, options: DecodingOptions, max_len: int) -> int:
    default = max(default_max_length(source_length), forced_tokens + _SPARE_TOKENS, options.min_length + 1)
    return min(options.max_length or default, max_len)


def banned_ids(tokenizer: Tokenizer, num_logits: int, allow_unknown: bool) -> np.ndarray:
    """True for each id that a search must not choose. The unknown token would decode to nothing."""
    ids = np.arange(num_logits)
    banned = (ids >= tokenizer.vocab_size) | np.isin(ids, tokenizer.unused_ids)
    if allow_unknown or tokenizer.unknown_id == tokenizer.eos_id:  # GPT-2's unknown token is its end token.
        return banned
    return banned | (ids == tokenizer.unknown_id)


def one_line(tokenizer: Tokenizer, ids: list[int], keep_special_tokens: bool = False) -> str:
    # A byte piece can spell a line break, which would shift every later line of an output file.
    return " ".join(tokenizer.decode(ids, keep_special_tokens=keep_special_tokens).splitlines())


def _with_all_terms(terms: list[Term], free: list[Translation], constrained: list[Translation]) -> list[Translation]:
    """The outputs that have every term, best first. If the best unconstrained output has them, it stays first."""

    def has_terms(output: Translation) -> bool:
        return all(term.is_in(output.text) for term in terms)

    best, distinct = free[0], {tuple(output.ids): output for output in [*constrained, *free]}.values()
    ranked = sorted(filter(has_terms, distinct), key=lambda output: (output is not best, -output.score, output.ids))
    if has_terms(best):
        ranked = [output for output in ranked if output.score <= best.score]
    # If the model puts no spaces beside Chinese or Thai, a term should not bring one in.
    allowed = math.inf if spaces_in_unspaced_script(best.text) else sum(term.text.count(" ") for term in terms)
    well_spaced = [output for output in ranked if spaces_in_unspaced_script(output.text) <= allowed]
    # An output can have a term's pieces but not its text, as when a combining mark joins the last letter.
    return well_spaced or ranked or sorted(constrained, key=lambda output: -output.score)


def _ranked_by_mbr(candidates: list[Translation]) -> list[Translation]:
    from transformer_jax.inference.evaluation import mean_chrf_against_all

    utilities = mean_chrf_against_all([candidate.text for candidate in candidates])
    scored = [dataclasses.replace(c, score=utility) for c, utility in zip(candidates, utilities, strict=True)]
    return sorted(scored, key=lambda candidate: -candidate.score)
