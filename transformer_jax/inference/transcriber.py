"""From recordings to their transcripts."""

import concurrent.futures
import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Unpack

import numpy as np

from transformer_jax.checkpoints.description import check_tokenizer
from transformer_jax.data.arguments import as_bool, as_int, as_iterable, as_text
from transformer_jax.data.audio import SAMPLE_RATE, Recording, declared_seconds, is_file, read_blocks
from transformer_jax.data.tokenizers.speech_tokens import SpeechTaskName, SpeechTokens
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.decoding.engine import Engine
from transformer_jax.decoding.options import DecodingOptions, NBestOverrides, chosen_options, defaults_of
from transformer_jax.decoding.weights import DecodingWeights
from transformer_jax.errors import InputError
from transformer_jax.files import PathLike
from transformer_jax.inference.load_model import load_bundle
from transformer_jax.inference.probes import require_cached_decoding
from transformer_jax.inference.speech.recognition import WINDOWS_FOR_LANGUAGE, Recognizer, Source
from transformer_jax.inference.speech.transcript import Transcript, joined
from transformer_jax.inference.speech.windows import Window, cut_into_windows
from transformer_jax.model.base import Model
from transformer_jax.model.variants.whisper import Whisper
from transformer_jax.progress import progress_bar
from transformer_jax.runtime.allocator import release_freed_memory
from transformer_jax.runtime.mesh import no_context_mesh, on_auto_mesh
from transformer_jax.runtime.precision import Precision

_FOR_TEXT = dict.fromkeys(("max_source_tokens", "summarizes", "text_steps"), "the source is audio")
_WINDOWS_PER_SLOT = 2  # With more windows than slots, a slot that finishes early is refilled.


class TranscribeArguments(NBestOverrides, total=False):
    """The keyword arguments of `Transcriber.stream`, for type checkers."""

    language: str | None
    task: SpeechTaskName | None
    prompt: str | None
    batch_size: int | None
    raw: bool
    show_progress: bool


class UnreadableRecordings(InputError):
    """Some recordings were refused. `results` has the others' results in their places, and None for these."""

    def __init__(self, message: str, results: Sequence = ()) -> None:
        super().__init__(message)
        self.results = list(results)


class Transcriber:
    """Turns recordings of any length into text with a Whisper model, on all local devices.

    A recording is the path of an audio or video file, or a 1-D array of mono samples at 16 kHz.

    Attributes:
        tokenizer: The model's tokenizer.
        options: The defaults that each call's keyword arguments change.
    """

    @no_context_mesh()
    def __init__(
        self, model: Model, variables: dict, tokenizer: Tokenizer | None, options: DecodingOptions | None = None
    ) -> None:
        if not isinstance(model, Whisper):
            raise InputError(f"a {type(model).__name__} model cannot transcribe; take one such as openai/whisper-tiny")
        if tokenizer is None:
            raise InputError("the model has no tokenizer, so it cannot write text; save it with one")
        check_tokenizer(model, tokenizer)
        self.tokenizer, self.options = tokenizer, options or defaults_of(tokenizer)
        variables = on_auto_mesh(variables)
        require_cached_decoding(model, variables)
        self._model, self._tokens = model, SpeechTokens(tokenizer)
        self._engine = Engine(DecodingWeights(model, variables), tokenizer.eos_id, memory_length=model.source_positions)
        ids = np.arange(model.config.tgt_vocab_size)
        self._banned = (ids > tokenizer.eos_id) | np.isin(ids, tokenizer.unused_ids)

    @property
    def default_task(self) -> SpeechTaskName:
        return self._tokens.find_task(None)

    @classmethod
    @no_context_mesh()
    def load(cls, path: PathLike, *, step: int | None = None, precision: Precision = "auto") -> "Transcriber":
        """Opens what `transformer_jax.load` opens. `precision` is as in `Translator.load`."""
        return cls(*load_bundle(path, step, precision=precision))

    def transcribe(self, recordings: Iterable[Recording], **options: Unpack[TranscribeArguments]) -> list[str]:
        """The text of each recording. Takes the arguments of `stream`.

        If some cannot be read, it finishes the others, and raises `UnreadableRecordings` with their results.
        """
        results = self.stream(recordings, timestamps=False, **options)
        return _all_or_error([result if isinstance(result, InputError) else result.text for result in results])

    def search(self, recordings: Iterable[Recording], **options: Unpack[TranscribeArguments]) -> list[Transcript]:
        """As `transcribe`, with each recording's language and the times of its segments and words."""
        return _all_or_error(list(self.stream(recordings, **options)))

    def stream(
        self,
        recordings: Iterable[Recording],
        *,
        language: str | None = None,
        task: SpeechTaskName | None = None,
        prompt: str | None = None,
        timestamps: bool = True,
        batch_size: int | None = None,
        raw: bool = False,
        show_progress: bool = True,
        **options: Unpack[NBestOverrides],
    ) -> Iterator[Transcript | InputError]:
        """Yields each recording's transcript as soon as it is complete, in order, or the error that refused it.

        Args:
            recordings: Paths or arrays. Their windows are decoded together, in batches.
            language: The spoken language, as a code such as `en`, or "auto" to detect it in each recording. If unset,
                it is the language that the model was fine-tuned on, and otherwise detected.
            task: "translate" writes English, whatever the spoken language. If unset, it is "transcribe", unless the
                model was fine-tuned only to translate.
            prompt: Text that is taken to precede every window. Names and terms in it are more often spelled its way.
            timestamps: If false, `segments` stays empty, which saves a pass of the decoder.
            batch_size: The most windows in progress at once on each device. Unset, it follows the free memory.
            raw: Return what the model writes for every window, even for silence, and even if it loops.
            show_progress: Draw a progress bar, if standard error is a terminal and INFO messages are enabled.
            **options: Fields of `DecodingOptions`, such as `beam_size`. Lengths count the tokens of one window.
        """
        if is_file(recordings) or (getattr(recordings, "ndim", 0) == 1 and recordings.dtype.kind in "fi"):  # type: ignore[attr-defined]
            raise InputError("recordings: expected a list but got one recording; pass [recording]")
        settings = chosen_options(self.options, options, _FOR_TEXT)
        if settings.candidates > 1:
            raise InputError("a transcriber gives one text for each recording, so it takes neither n_best nor mbr")
        task = self._tokens.find_task(task)
        batch_size = None if batch_size is None else as_int(batch_size, "batch_size", least=1)
        switches = as_bool(timestamps, "timestamps"), as_bool(raw, "raw"), options.get("max_length") is not None
        recognize = Recognizer(
            self._engine, self._tokens, self._banned, settings, task, self._prompt_ids(prompt), batch_size, *switches
        )
        items = list(as_iterable(recordings, "recordings"))
        return self._stream(items, self._tokens.find_language(language), recognize, show_progress)

    def _prompt_ids(self, prompt: str | None) -> list[int]:
        ids = [] if prompt is None else self._tokens.encode(as_text(prompt, "prompt"), "the prompt")
        if len(ids) > (limit := self._model.config.max_len // 2 - 1):
            raise InputError(f"the prompt has {len(ids)} tokens, and the model takes up to {limit}; shorten it")
        return [self._tokens.previous, *ids] if ids else []

    def _stream(
        self, recordings: list[Recording], language: str | None, recognize: Recognizer, show_progress: bool
    ) -> Iterator[Transcript | InputError]:
        with no_context_mesh():
            size = _WINDOWS_PER_SLOT * self._engine.capacity(recognize.options, recognize.batch_size)
        batches, done = _batches(recordings, language, self._model.window_samples, size, recognize.raw), 0.0
        total = round(sum(map(declared_seconds, recordings))) if show_progress else 0
        with (
            progress_bar("Seconds transcribed", total or None, shown=show_progress) as update,
            contextlib.closing(batches),
            concurrent.futures.ThreadPoolExecutor(1, "audio") as reader,
        ):
            upcoming = reader.submit(next, batches, None)
            while batch := upcoming.result():
                upcoming, (windows, finished, seconds) = reader.submit(next, batches, None), batch
                if done:  # The gaps that each batch leaves in the heap would add up over a long recording.
                    release_freed_memory()
                with no_context_mesh():
                    recognize(windows)
                windows.clear()
                update(round(done := done + seconds))
                yield from map(_result_of, finished)


def _batches(recordings: list[Recording], language: str | None, window_size: int, size: int, raw: bool) -> Any:
    """Yields about `size` windows, the recordings that end with them, and the seconds read since the last batch."""
    windows: list[tuple[Source, Window]] = []
    finished: list[Source] = []
    seconds = 0.0
    for index, recording in enumerate(recordings):
        source = Source(os.fspath(recording) if is_file(recording) else f"recordings[{index}]", language)  # type: ignore[arg-type]
        count = 0
        try:
            for window in cut_into_windows(read_blocks(recording, source.name), window_size):
                # The windows that decide a recording's language stay in one batch.
                if len(windows) >= size and not 0 < count < WINDOWS_FOR_LANGUAGE:
                    yield windows, finished, seconds
                    windows, finished, seconds = [], [], 0.0
                source.seconds, seconds = (window.offset + len(window.samples)) / SAMPLE_RATE, seconds + window.seconds
                if raw or not window.is_stationary():
                    windows.append((source, window))
                    count += 1
        except InputError as error:
            source.error = error
        finished.append(source)
    yield windows, finished, seconds


def _result_of(source: Source) -> Transcript | InputError:
    if source.loops and not source.error:
        times = ", ".join(f"{seconds:.0f}" for seconds in sorted(source.loops))
        message = f"{source.name}: the model loops in every search of the audio at {times} s, so that text is left out"
        warnings.warn(message, stacklevel=2)
    return source.error or Transcript(joined(source.texts), source.language, source.seconds, tuple(source.segments))


def _all_or_error(results: list) -> list:
    if errors := [str(result) for result in results if isinstance(result, InputError)]:
        kept = [None if isinstance(result, InputError) else result for result in results]
        others = " (the others' results are in this error's `results`)" * (len(errors) < len(results))
        raise UnreadableRecordings("; ".join(errors[:5]) + "; ..." * (len(errors) > 5) + others, kept)
    return results
