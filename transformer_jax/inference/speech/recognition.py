"""From a batch of windows to their text: language detection, the search, and the guards against hallucinations."""

import contextlib
import dataclasses
import itertools
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from transformer_jax.data.audio import SAMPLE_RATE
from transformer_jax.data.batching.packing import round_up
from transformer_jax.data.tokenizers.speech_tokens import SpeechTaskName, SpeechTokens
from transformer_jax.decoding.engine import Engine
from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.decoding.search_state import Request
from transformer_jax.errors import InputError
from transformer_jax.inference.speech import passes
from transformer_jax.inference.speech.transcript import SpeechSegment, group_into_segments
from transformer_jax.inference.speech.windows import Window
from transformer_jax.inference.speech.word_times import timed_words

WINDOWS_FOR_LANGUAGE = 4  # So many of a recording's first windows decide its language.
_NO_SPEECH = 0.4  # Speech gets a lower probability of this token, even in loud noise.
_GUESSWORK, _NO_SPEECH_IF_GUESSED = 0.2, 0.1  # Text with a lower confidence is of no use, so less doubt suffices.
_CERTAIN = 0.75  # Invented text gets a lower confidence, unless it copies a prompt.
_MOST_COMPRESSION = 2.4  # Ordinary text compresses less than this.
_MOST_CHARACTERS_PER_SECOND = 25
_SHORTEST_TO_HALVE = 10  # Seconds.
_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_ALIGNED_LENGTH = 160  # Ids are padded to a multiple of this for the timestamps, so that few shapes are compiled.


@dataclasses.dataclass(eq=False)
class Source:
    """A recording in progress. `language` is None until it has been detected."""

    name: str
    language: str | None
    seconds: float = 0.0
    texts: list[str] = dataclasses.field(default_factory=list)
    segments: list[SpeechSegment] = dataclasses.field(default_factory=list)
    loops: list[float] = dataclasses.field(default_factory=list)  # Where the windows start that never stopped looping.
    error: InputError | None = None


@dataclasses.dataclass(eq=False)
class _Item:
    """A window in progress. The search fills in the fields that have defaults."""

    source: Source
    window: Window
    memory: np.ndarray
    ids: list[int] = dataclasses.field(default_factory=list)
    log_probs: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(1))  # With the end token's.
    text: str = ""
    hit_cap: bool = False

    @property
    def is_repetitive(self) -> bool:
        return len(self.text.encode()) > _MOST_COMPRESSION * len(zlib.compress(self.text.encode()))

    @property
    def confidence(self) -> float:
        """The geometric mean of its tokens' probabilities. A loop is sure of itself, so it gets 0."""
        return 0.0 if self.loops else float(np.exp(self.log_probs.mean()))

    @property
    def loops(self) -> bool:
        """People repeat themselves too, but they stop, and have a top speed."""
        is_too_fast = len(self.text) > _MOST_CHARACTERS_PER_SECOND * self.window.seconds
        return self.is_repetitive and (is_too_fast or self.hit_cap)


@dataclasses.dataclass(frozen=True)
class Recognizer:
    """The settings of one call of a `Transcriber`. `raw` turns the guards off. `has_max_length`: the caller set it."""

    engine: Engine
    tokens: SpeechTokens
    banned: np.ndarray
    options: DecodingOptions
    task: SpeechTaskName
    prompt: list[int]
    batch_size: int | None
    timestamps: bool
    raw: bool
    has_max_length: bool

    def __call__(self, windows: Sequence[tuple[Source, Window]]) -> None:
        """Appends each window's text, and on request its segments, to its source."""
        items = [item for item in self._recognize(windows) if item.text.strip()]
        for item, segments in zip(items, self._segments(items), strict=True):
            item.source.texts.append(item.text)
            item.source.segments += segments

    def _recognize(self, windows: Sequence[tuple[Source, Window]]) -> list[_Item]:
        items = self._encode(windows)
        self._detect_languages(items)
        self._search(items, self.options)
        if self.raw:
            return items
        items = self._with_speech(items)

        # A long window that repeats, or that has more tokens than the decoder takes, does better in two parts.
        failed = [item for item in items if item.is_repetitive or (item.hit_cap and not self.has_max_length)]
        halved = [item for item in failed if item.window.seconds > _SHORTEST_TO_HALVE]
        halves = [(item.source, half) for item in halved for half in item.window.halves() if not half.is_stationary()]
        parts = self._recognize(halves) if halves else []
        items = [item for item in items if item not in halved]
        for temperature in _TEMPERATURES:
            self._search([item for item in items if item.loops], self.options.changed(temperature=temperature))
        for item in items:
            if item.loops:
                item.source.loops.append(item.window.offset / SAMPLE_RATE)
                item.text = ""
        return sorted([*items, *parts], key=lambda item: item.window.offset)

    def _encode(self, windows: Sequence[tuple[Source, Window]]) -> list[_Item]:
        size = self.engine.weights.models[0].window_samples
        rows = [(np.pad(window.samples, (0, size - len(window.samples))),) for _, window in windows]
        memories = passes.for_each_row(self.engine.weights, passes.encode, rows)
        return [_Item(*window, memory) for window, memory in zip(windows, memories, strict=True)]

    def _first_tokens(self, items: Sequence[_Item]) -> dict[_Item, np.ndarray]:
        """This costs a tenth as much as the encoder, so it runs only for the windows that need it."""
        rows = [(item.memory, np.int32(self.tokens.start)) for item in items]
        return dict(zip(items, passes.for_each_row(self.engine.weights, passes.first_token, rows), strict=True))

    def _detect_languages(self, items: Sequence[_Item]) -> None:
        """A window counts by its length, and by its probability of having speech."""
        codes, ids = list(self.tokens.languages), list(self.tokens.languages.values())
        by_source = itertools.groupby((item for item in items if not item.source.language), lambda item: item.source)
        first = {source: list(of_source)[:WINDOWS_FOR_LANGUAGE] for source, of_source in by_source}
        probabilities = self._first_tokens(list(itertools.chain(*first.values())))
        for source, voters in first.items():
            source.language = codes[np.argmax(sum(probabilities[item][ids] * item.window.seconds for item in voters))]

    def _with_speech(self, items: Sequence[_Item]) -> list[_Item]:
        """Drops a window if the model is surer that it has no speech than it is of its text."""
        doubtful = self._first_tokens([item for item in items if item.confidence < _CERTAIN or self.prompt])
        no_speech = {item: probabilities[self.tokens.no_speech] for item, probabilities in doubtful.items()}

        def limit(confidence: float) -> float:
            return _NO_SPEECH_IF_GUESSED if 0 < confidence < _GUESSWORK else max(_NO_SPEECH, confidence)

        return [item for item in items if no_speech.get(item, 0) <= limit(item.confidence)]

    @property
    def _max_len(self) -> int:
        return self.engine.weights.models[0].config.max_len

    def _start_of(self, item: _Item) -> list[int]:
        return self.tokens.start_of(item.source.language or "", self.task)

    def _search(self, items: Sequence[_Item], options: DecodingOptions) -> None:
        requests, tokenizer, forced = [], self.tokens.tokenizer, 0
        for index, item in enumerate(items):
            start, *prefix = [*self.prompt, *self._start_of(item)]
            forced, key = len(prefix), (options.seed % 2**32, zlib.crc32(item.window.samples.tobytes()))
            limit = min(forced + (options.max_length or self._max_len), self._max_len - 1)
            requests.append(Request(index, item.memory, start, limit, prefix, key))
        results = self.engine.run(requests, options, self.banned, self.batch_size, prompt_length=forced)
        with contextlib.closing(results):
            for request, best in results:
                item, span = items[request.index], slice(forced, best.lengths[0])
                if not np.isfinite(best.scores[0]):
                    raise InputError(f"{item.source.name} has no transcript: the model gives NaN")
                item.ids = [token for token in best.tokens[0, span].tolist() if token != tokenizer.eos_id]
                item.log_probs, item.hit_cap = np.asarray(best.token_scores[0, span]), bool(best.hit_cap[0])
                item.text = tokenizer.decode(item.ids)

    def _segments(self, items: Sequence[_Item]) -> Iterator[list[SpeechSegment]]:
        if not (self.timestamps and items):
            yield from ([] for _ in items)
            return
        inputs = [self._start_of(item) + item.ids for item in items]
        length = min(round_up(max(map(len, inputs)), _ALIGNED_LENGTH), self._max_len)
        first, rows = len(self._start_of(items[0])) - 1, []  # The input at `first` predicts the first text token.
        for item, ids in zip(items, inputs, strict=True):
            is_timed = (first <= np.arange(length)) & (np.arange(length) < len(ids))
            rows.append((item.memory, np.pad(np.array(ids, np.int32), (0, length - len(ids))), is_timed))
        outputs = passes.for_each_row(self.engine.weights, passes.align, rows)
        for item, (_, _, is_timed), scores in zip(items, rows, outputs, strict=True):
            words = timed_words(self.tokens.tokenizer, item.ids, item.log_probs, scores[is_timed], item.window)
            yield list(group_into_segments(list(words)))
