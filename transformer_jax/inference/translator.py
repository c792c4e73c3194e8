"""From sentences to their translations."""

import collections
import copy
import dataclasses
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from transformer_jax.checkpoints.checksums import checksums
from transformer_jax.checkpoints.description import check_tokenizer
from transformer_jax.data.tokenizers.arguments import as_switch, as_texts, as_whole_number, each, texts_or_ids
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.data.tokenizers.spelling import name_lines
from transformer_jax.decoding.chosen_options import chosen_options
from transformer_jax.decoding.options import DecodingOptions, defaults_of
from transformer_jax.decoding.slot_steps import Program
from transformer_jax.decoding.slots import Request, SlotDecoder
from transformer_jax.decoding.state import Hypotheses
from transformer_jax.errors import InputError
from transformer_jax.files import PathLike
from transformer_jax.inference.directions import Language, encode_each, tokenizers_for
from transformer_jax.inference.forced_scoring import token_scores
from transformer_jax.inference.glossary import Glossary, Term
from transformer_jax.inference.loading import load_bundle
from transformer_jax.inference.probes import require_cached_decoding, takes_ids
from transformer_jax.inference.requests import encode_sources, make_requests, with_terms
from transformer_jax.inference.text_checks import (
    check_input,
    check_output,
    check_special_tokens_to_keep,
    encode_prefixes,
)
from transformer_jax.inference.words import spaces_in_unspaced_script
from transformer_jax.model.transformer import Transformer
from transformer_jax.model.variants.decoder_only import LanguageModel
from transformer_jax.ops.scanned_weights import unstack_layers
from transformer_jax.runtime import sharding
from transformer_jax.runtime.precision import Precision, rounded_weights, with_precision

# How many hypotheses a step should have so that its products run near the device's full rate.
_ACCELERATOR_ROWS = 2048
_CPU_ROWS = 128
_MOST_CPU_SENTENCES = 64
_CPU_LANES = 2


@dataclasses.dataclass(frozen=True)
class Translation:
    """One output. A blank source gives one with no text and no ids.

    Attributes:
        text: Always a single line.
        ids: Its tokens, with the end token unless it hit the cap.
        score: What it was ranked by: the log-probability with all penalties, or with `mbr` the mean chrF.
        token_scores: The model's log-probability of each of `ids`.
        hit_cap: Whether it was cut off at the maximum length.
    """

    text: str
    ids: list[int]
    score: float
    token_scores: list[float]
    hit_cap: bool = False

    @property
    def log_probability(self) -> float:
        """The model's score of the whole output, with no penalty."""
        return sum(self.token_scores)


class Translator:
    """Translates with one model or an ensemble, in the model's dtypes and where the variables lie, on a mesh too.

    Attributes:
        tokenizer: The model's.
        options: The defaults that each call's keyword arguments change.
    """

    _steady = False

    def __init__(
        self,
        model: Transformer,
        variables: dict,
        tokenizer: BaseTokenizer,
        options: DecodingOptions | None = None,
    ) -> None:
        if not isinstance(model, Transformer):
            hint = "use `generate`" if isinstance(model, LanguageModel) else "that takes an encoder and a decoder"
            raise InputError(f"a {type(model).__name__} model cannot translate; {hint}")
        if not takes_ids(model):
            raise InputError(f"the source of {type(model).__name__} is not text; decode it with beam_search")
        if tokenizer is None:
            raise InputError("the model has no tokenizer, so it cannot take text; save it with one")
        check_tokenizer(model, tokenizer)
        self.tokenizer, self.options = tokenizer, options or defaults_of(tokenizer)
        require_cached_decoding(model, variables)
        # Each layer's cache is written in place, which a scan could not do.
        model = model.clone(attention_backend="plain", remat=False, scan_layers=False)
        self._models: tuple[Transformer, ...] = (model,)
        self._variables: tuple[dict, ...] = ({"params": unstack_layers(rounded_weights(model, variables["params"]))},)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *more: PathLike,
        step: int | None = None,
        mesh: Mesh | None = None,
        source_prefix: str | None = None,
        precision: Precision = "auto",
    ) -> "Translator":
        """Opens what `transformer_jax.load` opens, with its decoding defaults. Several paths make an ensemble.

        `precision` is "float32", or "bfloat16" for products, activations and the cache. "auto" takes that on
        an accelerator that has it.
        """

        def member(path: PathLike) -> "Translator":
            model, *rest = load_bundle(path, step, mesh, source_prefix)
            if isinstance(model, Transformer):
                model = with_precision(model, precision, jax.local_devices()[0])
            return cls(model, *rest)  # type: ignore[arg-type]

        return cls.ensemble([member(own) for own in (path, *more)])

    @classmethod
    def ensemble(cls, members: Sequence["Translator"]) -> "Translator":
        """A translator that follows the members' mean probability, with the first one's defaults."""
        members = list(each(members, "members"))
        if not members or not all(isinstance(member, Translator) for member in members):
            raise InputError("an ensemble takes a list of one or more Translators")
        first = members[0]
        for number, member in enumerate(members[1:], start=2):
            sizes = {translator._models[0].config.tgt_vocab_size for translator in (first, member)}
            if member.tokenizer.vocabulary_fingerprint != first.tokenizer.vocabulary_fingerprint or len(sizes) > 1:
                raise InputError(
                    f"an ensemble needs one vocabulary, but the tokenizers of models 1 and {number} differ"
                )
        joined = copy.copy(first)
        joined._models = sum((member._models for member in members), ())
        joined._variables = sum((member._variables for member in members), ())
        return joined

    def translate(self, sentences: Iterable[str], **options: Any) -> list[str]:
        """The best translation of each sentence, in order. Takes the arguments of `search`."""
        return [translation.text for translation in self.search(sentences, **options)]

    def search(self, sentences: Iterable[str], **options: Any) -> list[Translation]:
        """The best translation of each sentence, with its ids and scores. Takes the arguments of `n_best`."""
        if as_whole_number(1 if options.get("n_best") is None else options["n_best"], "n_best") > 1:
            raise InputError("search and translate give one output for each sentence; call n_best for more")
        return [translations[0] for translations in self.n_best(sentences, **{**options, "n_best": 1})]

    def n_best(
        self,
        sentences: Iterable[str],
        n_best: int | None = None,
        *,
        source_lang: Language = None,
        target_lang: Language = None,
        prefixes: Sequence[str] | None = None,
        glossary: Mapping[str, str] | None = None,
        batch_size: int | None = None,
        first_line: int = 1,
        keep_special_tokens: bool = False,
        **options: Any,
    ) -> list[list[Translation]]:
        """Up to `n_best` translations of each sentence, best first.

        Args:
            sentences: The sources. Their order and number never change a translation.
            n_best: How many to return for each.
            source_lang, target_lang: A code such as `de`, or one for each sentence. A side that has one language, or a
                default, needs none.
            prefixes: For each sentence, the text that its translation must start with.
            glossary: Where a source has a key, as whole words in any letter case, the output has its value.
                Of keys that differ only in case, the one that is written as in the source counts.
            batch_size: The most sentences in progress at once.
            first_line: The number that warnings give the first sentence.
            keep_special_tokens: Leave tokens such as `<extra_id_0>` and `<unk>` in the text.
            **options: Fields of `DecodingOptions`, such as `beam_size`.
        """
        sentences, first_line = as_texts(sentences, "sentences"), as_whole_number(first_line, "first_line")
        keep = as_switch(keep_special_tokens, "keep_special_tokens")
        settings = chosen_options(self.options, {"n_best": n_best, **options})
        if (options.get("max_source_tokens") or 0) > self.max_len:
            warnings.warn(f"max_source_tokens has no effect above the model's max_len, {self.max_len}", stacklevel=2)
        if keep:
            check_special_tokens_to_keep(self.tokenizer)
        tokenizers = tokenizers_for(sentences, self.tokenizer, source_lang, target_lang, first_line)
        starts = None
        if prefixes is not None:
            starts = encode_prefixes(as_texts(prefixes, "prefixes"), self.tokenizer, first_line, keep)
        terms = Glossary(() if glossary is None else glossary, self.tokenizer, settings, keep)
        needed = [terms.terms_for(sentence, line) for line, sentence in enumerate(sentences, first_line)]
        requests = make_requests(sentences, tokenizers, settings, self.max_len, starts, first_line)
        decoder = self._decoder(settings, batch_size)

        results = [[Translation("", [], 0.0, [])] for _ in sentences]
        again: list[Request] = []
        for request, found in self._run(decoder, requests, settings, keep, first_line):
            results[request.index], own = found, needed[request.index]
            if not all(term.is_in(one.text) for term in own for one in found):
                again += with_terms(request, terms.constraints(own, found[0].ids), settings, self.max_len, first_line)
        forced: dict[int, list[Translation]] = collections.defaultdict(list)
        for request, found in self._run(decoder, again, settings, keep, first_line):
            forced[request.index] += found
        for index, found in forced.items():
            results[index] = _with_all(needed[index], results[index], found)[: settings.n_best]

        if not keep:
            check_output([found[0].ids for found in results], self.tokenizer, first_line)
        if capped := [first_line + index for index, found in enumerate(results) if found[0].hit_cap]:
            message = f"{len(capped)} of {len(results)} translations hit the length cap ({name_lines(capped)})"
            warnings.warn(message, stacklevel=2)
        return results

    def score(
        self,
        sources: Iterable[str],
        targets: Iterable[str | Sequence[int]],
        *,
        source_lang: Language = None,
        target_lang: Language = None,
        first_line: int = 1,
    ) -> list[Translation]:
        """How likely the model finds each given target, as text or as ids. `score` is its log-probability."""
        sources, given = as_texts(sources, "sources"), texts_or_ids(targets, "targets")
        if len(sources) != len(given):
            raise InputError(f"there are {len(sources)} sources but {len(given)} targets")
        first_line = as_whole_number(first_line, "first_line")
        tokenizers = tokenizers_for(sources, self.tokenizer, source_lang, target_lang, first_line)
        source_ids = encode_sources(sources, tokenizers, min(self.options.max_source_tokens, self.max_len), first_line)
        written = [target if isinstance(target, str) else "" for target in given]
        check_input(written, self.tokenizer, "target", first_line)
        encoded = encode_each(written, tokenizers, target=True)
        target_ids = [ids if isinstance(target, str) else target for target, ids in zip(given, encoded, strict=True)]
        texts, starts = [self._text(ids) for ids in target_ids], [tokenizer.start_id for tokenizer in tokenizers]
        scores = token_scores(self._program(DecodingOptions()), self._variables, source_ids, starts, target_ids)
        return [Translation(text, ids, sum(own), own) for text, ids, own in zip(texts, target_ids, scores, strict=True)]

    def _run(
        self, decoder: SlotDecoder, requests: list[Request], options: DecodingOptions, keep: bool, first_line: int
    ) -> Iterator[tuple[Request, list[Translation]]]:
        """Each request with its `n_best` translations."""
        for request, hypotheses in decoder.run(requests):
            found = self._translations(hypotheses, options.candidates, keep)
            if not found:
                raise InputError(f"line {first_line + request.index} has no translation: the model gives NaN")
            yield request, (_by_consensus(found) if options.mbr else found)[: options.n_best]

    def identity(self) -> tuple:
        # All that decides the translations, beside a call's arguments.
        models = [(type(model).__name__, model.config, np.dtype(model.dtype).name) for model in self._models]
        return models, checksums(self._variables), self.tokenizer.fingerprint, self.options

    @property
    def max_len(self) -> int:
        return min(model.config.max_len for model in self._models)

    def _program(self, options: DecodingOptions) -> Program:
        # What reaches the search as data must not cause a new compilation.
        static = dataclasses.replace(options, seed=0, max_length=None, max_source_tokens=2)
        mesh = sharding.mesh_of(self._variables)
        return Program(self._models, static, self.tokenizer.eos_id, mesh)

    def _decoder(self, options: DecodingOptions, batch_size: int | None) -> SlotDecoder:
        if batch_size is not None:
            batch_size = as_whole_number(batch_size, "batch_size", least=1)
        program = self._program(options)
        slots, lanes = _slots_and_lanes(program, batch_size)
        ids = np.arange(self._models[0].config.tgt_vocab_size)
        banned = (ids >= self.tokenizer.vocab_size) | np.isin(ids, self.tokenizer.unused_ids)
        return SlotDecoder(program, self._variables, banned, slots, self._steady, lanes)

    def _translations(self, hypotheses: Hypotheses, count: int, keep: bool) -> list[Translation]:
        translations = []
        for tokens, scores, length, score, hit_cap in zip(*(array[:count] for array in hypotheses), strict=True):
            if np.isfinite(score):
                ids = tokens[:length].tolist()
                translations.append(
                    Translation(self._text(ids, keep), ids, float(score), scores[:length].tolist(), bool(hit_cap))
                )
        return translations

    def _text(self, ids: list[int], keep_special_tokens: bool = False) -> str:
        # A byte piece can spell a line break, which would shift every later line of an output file.
        return " ".join(self.tokenizer.decode(ids, keep_special_tokens=keep_special_tokens).splitlines())


class SteadyTranslator(Translator):
    """Trades speed for shapes that depend on the sources alone, so new weights never recompile."""

    _steady = True


def _slots_and_lanes(program: Program, batch_size: int | None) -> tuple[int, int]:
    """How many sentences a lane works on at once, and how many lanes there are."""
    if jax.default_backend() != "cpu":
        return batch_size or max(1, _ACCELERATOR_ROWS // program.options.width), 1
    slots = min(_CPU_ROWS // program.options.width, _MOST_CPU_SENTENCES)
    # The devices of a mesh must get their programs in one order, which threads do not keep.
    if program.mesh or not slots or (batch_size and batch_size <= slots):
        return batch_size or max(1, slots), 1
    return batch_size // _CPU_LANES if batch_size else slots, _CPU_LANES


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
