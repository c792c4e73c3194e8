"""From texts to their translations."""

import copy
import itertools
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Unpack, get_args

import numpy as np
from jax.sharding import Mesh

from transformer_jax.checkpoints.checksums import checksums
from transformer_jax.checkpoints.description import check_tokenizer
from transformer_jax.data.arguments import as_bool, as_int, as_iterable, as_texts, texts_or_ids
from transformer_jax.data.tokenizers.languages import Languages
from transformer_jax.data.tokenizers.spelling import name_lines
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.decoding.engine import Engine
from transformer_jax.decoding.options import (
    DecodingOptions,
    DecodingOverrides,
    NBestOverrides,
    chosen_options,
    defaults_of,
)
from transformer_jax.decoding.search_state import Request
from transformer_jax.decoding.slot_shapes import FULL_LENGTH, up_to
from transformer_jax.decoding.weights import DecodingWeights
from transformer_jax.errors import InputError
from transformer_jax.files import PathLike
from transformer_jax.inference.directions import Language, encode_each, reliable_tokenizers_for, tokenizers_for
from transformer_jax.inference.glossary import Glossary
from transformer_jax.inference.load_model import load_bundle
from transformer_jax.inference.probes import require_cached_decoding, takes_ids
from transformer_jax.inference.scoring import token_scores
from transformer_jax.inference.sentence_search import (
    SentenceSearch,
    TooLong,
    Translation,
    banned_ids,
    one_line,
    output_limit,
)
from transformer_jax.inference.text.alignment import Aligner
from transformer_jax.inference.text.formats import Format
from transformer_jax.inference.text.pipeline import Pipeline, bans_unknown
from transformer_jax.inference.text.placeholders import UnknownTextFinder
from transformer_jax.inference.text.step_choice import has_one_language, steps_of
from transformer_jax.inference.tokenizer_checks import (
    check_input,
    check_output,
    check_special_tokens_to_keep,
    encode_prefixes,
)
from transformer_jax.model.base import Model
from transformer_jax.model.transformer import Transformer
from transformer_jax.model.variants.decoder_only import LanguageModel
from transformer_jax.model.variants.whisper import Whisper
from transformer_jax.runtime.mesh import no_context_mesh, on_auto_mesh
from transformer_jax.runtime.precision import Precision

_FLAGS = {
    "length_cap": "hit the length cap",
    "repetition": "repeat a phrase",
    "numbers": "lack a number of their source",
    "untranslated": "have text that the model could not translate, which stays as it was",
}


class TranslateArguments(DecodingOverrides, total=False):
    """The keyword arguments of `Translator.n_best`, for type checkers."""

    source_lang: Language
    target_lang: Language
    prefixes: Sequence[str] | None
    glossary: Mapping[str, str] | None
    batch_size: int | None
    first_line: int
    keep_special_tokens: bool
    raw: bool
    truncate: bool
    split_sentences: bool | None
    protect: bool | None
    format: Format
    alignments: bool
    cancel: threading.Event | None


class Translator:
    """Translates with one model or an ensemble, in the model's dtypes.

    It uses as many local devices as the input can fill. Variables that were placed on a device or a mesh stay there.
    Several threads may call it at once. Calls with the same options then share decoding steps.

    Attributes:
        tokenizer: The model's tokenizer.
        options: The defaults that each call's keyword arguments change.
    """

    _static_shapes = False

    @no_context_mesh()
    def __init__(
        self,
        model: Model,
        variables: dict,
        tokenizer: Tokenizer | None,
        options: DecodingOptions | None = None,
    ) -> None:
        if not isinstance(model, Transformer):
            hint = "use `generate`" if isinstance(model, LanguageModel) else "that takes an encoder and a decoder"
            raise InputError(f"a {type(model).__name__} model cannot translate; {hint}")
        if not takes_ids(model):
            hint = "use `transcribe` or Transcriber" if isinstance(model, Whisper) else "decode it with beam_search"
            raise InputError(f"the source of {type(model).__name__} is not text; {hint}")
        if tokenizer is None:
            raise InputError("the model has no tokenizer, so it cannot take text; save it with one")
        check_tokenizer(model, tokenizer)
        self.tokenizer, self.options = tokenizer, options or defaults_of(tokenizer)
        variables = on_auto_mesh(variables)
        require_cached_decoding(model, variables)
        self._engine = Engine(DecodingWeights(model, variables), tokenizer.eos_id, static_shapes=self._static_shapes)
        # By whether the unknown token is allowed.
        self._banned = {allow: banned_ids(tokenizer, model.config.tgt_vocab_size, allow) for allow in (False, True)}
        self._finders: dict[bool, UnknownTextFinder] = {}

    @classmethod
    @no_context_mesh()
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

        `precision` is the dtype of matmuls, activations and the cache: "float32", "bfloat16" or "float16". "auto" is
        bfloat16 on an accelerator that has it, and float16 on a T4 or V100. If float16 overflows, float32 takes over.
        """
        bundles = (load_bundle(member, step, mesh, source_prefix, precision=precision) for member in (path, *more))
        return cls.ensemble(list(itertools.starmap(cls, bundles)))

    @classmethod
    def ensemble(cls, members: Sequence["Translator"]) -> "Translator":
        """A translator that follows the members' mean probability, with the first member's defaults."""
        members = list(as_iterable(members, "members"))
        if not members or not all(isinstance(member, Translator) for member in members):
            raise InputError("an ensemble takes a list of one or more Translators")
        first = members[0]
        for number, member in enumerate(members[1:], start=2):
            sizes = {translator._models[0].config.tgt_vocab_size for translator in (first, member)}
            if _ids_fingerprint(member.tokenizer) != _ids_fingerprint(first.tokenizer) or len(sizes) > 1:
                raise InputError(
                    f"an ensemble needs one vocabulary, but the tokenizers of models 1 and {number} differ"
                )
        joined = copy.copy(first)
        weights = DecodingWeights.joined([member._weights for member in members])
        joined._engine = Engine(weights, first.tokenizer.eos_id, static_shapes=first._static_shapes)
        return joined

    def translate(self, sentences: Iterable[str], **options: Unpack[TranslateArguments]) -> list[str]:
        """The best translation of each sentence, in order. Takes the arguments of `search`."""
        return [translation.text for translation in self.search(sentences, **options)]

    def search(self, sentences: Iterable[str], **options: Unpack[TranslateArguments]) -> list[Translation]:
        """The best translation of each sentence, with its ids and scores. Takes the arguments of `n_best`."""
        if (n_best := options.get("n_best")) is not None and as_int(n_best, "n_best") > 1:
            raise InputError("search and translate give one output for each sentence; call n_best for more")
        options["n_best"] = 1
        return [translations[0] for translations in self.n_best(sentences, **options)]

    @no_context_mesh()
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
        raw: bool = False,
        truncate: bool = False,
        split_sentences: bool | None = None,
        protect: bool | None = None,
        format: Format = "text",
        alignments: bool = False,
        cancel: threading.Event | None = None,
        **options: Unpack[NBestOverrides],
    ) -> list[list[Translation]]:
        """Up to `n_best` translations of each text, best first, through the model's `text_steps`.

        Args:
            sentences: The texts. Their order and number change no translation, unless it is sampled.
            n_best: How many to return for each.
            source_lang, target_lang: A code such as `de`, or one for each sentence. A side that has one language, or a
                default, needs none.
            prefixes: For each sentence, the text that its translation must start with. It implies `raw`.
            glossary: Where a source has a key, as whole words in any letter case, the output has its value.
                Of keys that differ only in case, the key that matches the source exactly counts.
            batch_size: The most sentences in progress at once on each device. Unset, it follows the free memory.
            first_line: The number that warnings give the first sentence.
            keep_special_tokens: Leave tokens such as `<extra_id_0>` and `<unk>` in the text.
            raw: Hand each text to the model as it is, and return what the model writes. A long text is truncated.
            truncate: Let a model that takes whole texts cut one that is too long. Otherwise that is refused.
            split_sentences: Translate sentence by sentence, and keep the spacing. Unset, as `text_steps` says.
            protect: Bring placeholders, addresses and markup through as they are. Unset, as `text_steps` says.
            format: "text", "html", "markdown" or "subtitles" (SRT and WebVTT). Only what a reader sees is translated.
            alignments: Fill in each translation's `alignment`.
            cancel: Once another thread sets it, the work is given up, and `concurrent.futures.CancelledError` raised.
            **options: Fields of `DecodingOptions`, such as `beam_size`.
        """
        sentences, first_line = as_texts(sentences, "sentences"), as_int(first_line, "first_line")
        keep = as_bool(keep_special_tokens, "keep_special_tokens")
        settings = chosen_options(self.options, {"n_best": n_best, **options})
        if (options.get("max_source_tokens") or 0) > self.max_len:
            warnings.warn(f"max_source_tokens has no effect above the model's max_len, {self.max_len}", stacklevel=2)
        if keep:
            check_special_tokens_to_keep(self.tokenizer)
        if not isinstance(cancel, threading.Event | None):
            raise InputError(f"cancel must be a threading.Event, not {cancel!r:.40}")
        if not isinstance(format, str) or format not in get_args(Format):
            raise InputError(f"format must be one of {', '.join(get_args(Format))}, not {format!r:.40}")
        if (alignments := as_bool(alignments, "alignments")) and format != "text":
            raise InputError(f"alignments count the characters of plain text, so they cannot be combined with {format}")
        given = {"split_sentences": split_sentences, "protect": protect}
        switches = {name: as_bool(value, name) for name, value in given.items() if value is not None}
        raw, truncate = as_bool(raw, "raw") or prefixes is not None, as_bool(truncate, "truncate")
        if raw and (any(switches.values()) or format != "text" or options.get("text_steps")):
            name = "raw" if prefixes is None else "prefixes"
            raise InputError(f"{name} cannot be combined with split_sentences, protect, text_steps or a format")

        terms = Glossary(() if glossary is None else glossary, self.tokenizer, settings, keep)

        def banned(options: DecodingOptions) -> np.ndarray:
            return self._banned[raw or keep or not bans_unknown(options)]

        search = SentenceSearch(
            self._engine,
            banned,
            self.tokenizer,
            settings,
            self.max_len,
            terms,
            keep,
            _checked_batch_size(batch_size),
            cancel,
        )
        aligner, lines = self._aligner(settings, cancel), range(first_line, first_line + len(sentences))
        if raw:
            tokenizers = tokenizers_for(sentences, self.tokenizer, source_lang, target_lang, first_line)
            results = _search_raw(search, sentences, tokenizers, lines, prefixes)
            results = aligner.aligned(sentences, tokenizers, results) if alignments else results
        else:
            translates = bool(steps_of(settings, self.tokenizer) or self.tokenizer.prefixed_directions)
            translates = translates and not has_one_language(self.tokenizer)
            chosen = reliable_tokenizers_for(
                sentences, self.tokenizer, source_lang, target_lang, first_line, translates
            )
            has_max_length = options.get("max_length") is not None
            pipeline = Pipeline(search, aligner, self._finder, switches, format, truncate, alignments, has_max_length)
            results = pipeline(sentences, chosen, lines)
        _warn_about_flags(results, lines)
        return results

    @no_context_mesh()
    def score(
        self,
        sources: Iterable[str],
        targets: Iterable[str | Sequence[int]],
        *,
        source_lang: Language = None,
        target_lang: Language = None,
        first_line: int = 1,
        truncate: bool = False,
    ) -> list[Translation]:
        """How likely the model finds each given target, as text or as ids. `score` is its log-probability.

        A source that is too long is refused, or with `truncate` cut.
        """
        sources, given = as_texts(sources, "sources"), texts_or_ids(targets, "targets")
        if len(sources) != len(given):
            raise InputError(f"there are {len(sources)} sources but {len(given)} targets")
        first_line = as_int(first_line, "first_line")
        tokenizers = tokenizers_for(sources, self.tokenizer, source_lang, target_lang, first_line)
        lines = range(first_line, first_line + len(sources))
        check_input(sources, self.tokenizer, "source", lines)
        source_ids, limit = encode_each(sources, tokenizers), self.options.source_limit(self.max_len)
        for line, ids in zip(lines, [] if as_bool(truncate, "truncate") else source_ids, strict=False):
            if len(ids) > limit:
                raise TooLong.of(line, len(ids), limit)
        source_ids = [tokenizer.truncate(ids, limit) for tokenizer, ids in zip(tokenizers, source_ids, strict=True)]
        written = [target if isinstance(target, str) else "" for target in given]
        check_input(written, self.tokenizer, "target", lines)
        encoded = encode_each(written, tokenizers, target=True)
        target_ids = [ids if isinstance(target, str) else target for target, ids in zip(given, encoded, strict=True)]
        texts = [one_line(self.tokenizer, ids) for ids in target_ids]
        starts = [tokenizer.start_id for tokenizer in tokenizers]
        scores = token_scores(self._weights, self.max_len, source_ids, starts, target_ids)
        return [Translation(text, ids, sum(row), row) for text, ids, row in zip(texts, target_ids, scores, strict=True)]

    @no_context_mesh()
    def warm_up(
        self,
        *,
        batch_size: int | None = None,
        alignments: bool = False,
        background: bool = False,
        **options: Unpack[DecodingOverrides],
    ) -> None:
        """Compiles all that calls with these options need. A glossary, or a second search for a loop, still compiles.

        A lower `max_source_tokens` or `max_length` leaves less to compile. `alignments` also compiles the pass for
        word alignments, `protect` and `format="html"`. Later calls may have other sampling settings, and
        another `n_best` within the beam size.

        With `background`, as in a server, only one shape is compiled now, for sources of up to 128 tokens. A background
        thread compiles faster shapes as calls ask for them, and a longer source delays only its call.
        """
        settings = chosen_options(self.options, options)
        aligner = self._aligner(settings)
        background, batch_size = as_bool(background, "background"), _checked_batch_size(batch_size)
        tokens = min(aligner.max_source_tokens, FULL_LENGTH) if background else aligner.max_source_tokens
        forced = self.tokenizer.forced_ids
        largest = Request(0, [0] * tokens, 0, output_limit(tokens, len(forced), settings, self.max_len), forced)
        self._engine.warm_up(largest, settings, batch_size, background=background)
        if as_bool(alignments, "alignments"):
            rows = [[0] * min(size, self.max_len) for size in up_to(max(len(largest.source), largest.max_length))]
            aligner.token_links(rows, [0] * len(rows), rows)

    @property
    def text_steps(self) -> tuple[str, ...]:
        """The steps of the text pipeline that apply by default."""
        return steps_of(self.options, self.tokenizer)

    def identity(self) -> tuple:
        # Everything that determines the translations, apart from a call's arguments.
        models = [(type(model).__name__, model.config, np.dtype(model.execution.dtype).name) for model in self._models]
        return models, checksums(self._weights.variables()), self.tokenizer.fingerprint, self.options

    @property
    def max_len(self) -> int:
        return min(model.config.max_len for model in self._models)

    @property
    def device_count(self) -> int:
        return self._weights.mesh.size if self._weights.mesh else len(self._weights.devices)

    @property
    def _models(self) -> tuple[Transformer, ...]:
        return self._weights.models

    @property
    def _weights(self) -> DecodingWeights:
        return self._engine.weights

    def _finder(self, strict: bool) -> UnknownTextFinder:
        if strict not in self._finders:
            self._finders[strict] = UnknownTextFinder(self.tokenizer, strict)
        return self._finders[strict]

    def _aligner(self, options: DecodingOptions, cancel: threading.Event | None = None) -> Aligner:
        return Aligner(self._weights, self.max_len, options.source_limit(self.max_len), cancel)


def _checked_batch_size(batch_size: int | None) -> int | None:
    return None if batch_size is None else as_int(batch_size, "batch_size", least=1)


def _ids_fingerprint(tokenizer: Tokenizer) -> str:
    """Equal for tokenizers that differ only in their default languages, or in the clean-up of spaces."""
    tag, source_tag, target_tag = tokenizer.languages.convention
    languages = Languages(tag=tag, source_tag=source_tag, target_tag=target_tag)
    return tokenizer.replace(languages=languages, clean_up_spaces=False).fingerprint


def _search_raw(
    search: SentenceSearch,
    sentences: list[str],
    tokenizers: list[Tokenizer],
    lines: range,
    prefixes: Sequence[str] | None,
) -> list[list[Translation]]:
    """Warns about any text that the model does not see or cannot write."""
    starts, limit = None, search.options.source_limit(search.max_len)
    if prefixes is not None:
        prefixes = as_texts(prefixes, "prefixes")
        if len(prefixes) != len(sentences):
            raise InputError(f"there are {len(sentences)} sentences but {len(prefixes)} prefixes")
        starts = encode_prefixes(prefixes, search.tokenizer, lines, search.keep_special_tokens)
    check_input(sentences, search.tokenizer, "source", lines)
    results = search(sentences, tokenizers, lines, starts)
    if truncated := _flagged_lines("truncated", results, lines):
        warnings.warn(f"{name_lines(truncated)}: the source is cut to {limit} tokens", stacklevel=3)
    if not search.keep_special_tokens:
        check_output([outputs[0].ids for outputs in results], search.tokenizer, lines)
    return results


def _warn_about_flags(results: list[list[Translation]], lines: range) -> None:
    for flag, problem in _FLAGS.items():
        if flagged := _flagged_lines(flag, results, lines):
            warnings.warn(
                f"{len(flagged)} of {len(results)} translations {problem} ({name_lines(flagged)})", stacklevel=3
            )


def _flagged_lines(flag: str, results: list[list[Translation]], lines: range) -> list[int]:
    return [line for line, outputs in zip(lines, results, strict=True) if flag in outputs[0].flags]


class StaticShapeTranslator(Translator):
    """Trades speed for shapes that depend on the sources alone, so new weights never recompile."""

    _static_shapes = True
