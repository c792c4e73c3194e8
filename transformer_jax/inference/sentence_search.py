"""One call's search for sentences, each as it is: the glossary's second pass, and the choice among candidates."""

import collections
import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Sequence

from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.decoding.engine import Engine
from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.decoding.request import Request
from transformer_jax.decoding.state import Hypotheses
from transformer_jax.errors import InputError
from transformer_jax.inference.glossary import Glossary, Term
from transformer_jax.inference.requests import make_requests, with_terms
from transformer_jax.inference.text.words import spaces_in_unspaced_script
from transformer_jax.inference.translation import Translation


@dataclasses.dataclass(frozen=True)
class SentenceSearch:
    engine_for: Callable[[DecodingOptions], Engine]
    tokenizer: Tokenizer
    options: DecodingOptions
    max_len: int
    glossary: Glossary
    keep_special_tokens: bool
    cancel: threading.Event | None

    def __call__(
        self,
        sentences: list[str],
        tokenizers: list[Tokenizer],
        lines: Sequence[int],
        prefixes: list[list[int]] | None = None,
    ) -> list[list[Translation]]:
        """The `n_best` of each sentence. Messages name it by its number in `lines`."""
        needed = list(map(self.glossary.terms_for, sentences, lines))
        requests = make_requests(sentences, tokenizers, self.options, self.max_len, prefixes, lines)
        results = [[Translation("", [], 0.0, [])] for _ in sentences]
        again: list[Request] = []
        for request, found in self._run(requests, lines):
            results[request.index], own = found, needed[request.index]
            if not all(term.is_in(one.text) for term in own for one in found):
                ways = self.glossary.constraints(own, found[0].ids)
                again += with_terms(request, ways, self.options, self.max_len, lines[request.index])
        forced: dict[int, list[Translation]] = collections.defaultdict(list)
        for request, found in self._run(again, lines):
            forced[request.index] += found
        for index, found in forced.items():
            results[index] = _with_all(needed[index], results[index], found)[: self.options.n_best]
        return results

    def _run(self, requests: list[Request], lines: Sequence[int]) -> list[tuple[Request, list[Translation]]]:
        options, done = self.options, []
        with contextlib.closing(self.engine_for(options).run(requests, self.cancel)) as results:
            for request, hypotheses in results:
                if not (found := self._translations(hypotheses)):
                    raise InputError(f"line {lines[request.index]} has no translation: the model gives NaN")
                done.append((request, (_by_consensus(found) if options.mbr else found)[: options.n_best]))
        return sorted(done, key=lambda pair: pair[0].index)

    def _translations(self, hypotheses: Hypotheses) -> list[Translation]:
        translations, best = [], (array[: self.options.candidates].tolist() for array in hypotheses)
        for tokens, scores, length, score, hit_cap in zip(*best, strict=True):
            if math.isfinite(score):
                ids, flags = tokens[:length], ("length_cap",) * hit_cap
                text = one_line(self.tokenizer, ids, self.keep_special_tokens)
                translations.append(Translation(text, ids, score, scores[:length], hit_cap, None, flags))
        return translations


def one_line(tokenizer: Tokenizer, ids: list[int], keep_special_tokens: bool = False) -> str:
    # A byte piece can spell a line break, which would shift every later line of an output file.
    return " ".join(tokenizer.decode(ids, keep_special_tokens=keep_special_tokens).splitlines())


def _with_all(terms: list[Term], drafts: list[Translation], forced: list[Translation]) -> list[Translation]:
    """The outputs that have every term, best first. If the best draft has them, it stays the best."""

    def is_whole(one: Translation) -> bool:
        return all(term.is_in(one.text) for term in terms)

    def has_stray_space(one: Translation) -> bool:
        return spaces_in_unspaced_script(one.text) > allowed

    best = drafts[0]
    # A model that puts no space beside Chinese or Thai does not get one with a term.
    allowed = math.inf if spaces_in_unspaced_script(best.text) else sum(term.text.count(" ") for term in terms)
    distinct = {tuple(one.ids): one for one in [*forced, *drafts]}.values()
    found = sorted(filter(is_whole, distinct), key=lambda one: (one is not best, -one.score, one.ids))
    if is_whole(best):
        found = [one for one in found if one.score <= best.score]
    # A term's pieces can be there and its text not, as when a mark joins its last letter.
    return [one for one in found if not has_stray_space(one)] or found or sorted(forced, key=lambda one: -one.score)


def _by_consensus(candidates: list[Translation]) -> list[Translation]:
    from transformer_jax.inference.evaluation import mean_chrf_against_all

    utilities = mean_chrf_against_all([candidate.text for candidate in candidates])
    scored = [dataclasses.replace(c, score=utility) for c, utility in zip(candidates, utilities, strict=True)]
    return sorted(scored, key=lambda candidate: -candidate.score)
