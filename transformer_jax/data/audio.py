"""Reading a recording, from an audio or video file or from an array, as mono float32 samples at 16 kHz."""

import contextlib
import importlib
import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from transformer_jax.errors import InputError
from transformer_jax.files import PathLike, is_stream, local_or_remote, reason_of

Recording = PathLike | ArrayLike

SAMPLE_RATE = 16_000
_BLOCK = 4 * SAMPLE_RATE
_LOUDEST = 100  # Decoders overshoot 1 a little. Far larger floats are unscaled integers.
_LONGEST_JITTER, _MOST_MISSING_SECONDS, _LONGEST_GAP = 0.1, 1.0, 3600
# FFmpeg estimates these formats' durations from the bit rate, or their timestamps may jump.
_UNRELIABLE_TIMES = {"mp3", "aac", "ac3", "eac3", "amr", "mpeg", "mpegts"}
_WITHOUT_GAPS = {"flac", "ogg"}  # Their timestamps count samples, so a gap means that data was lost.


def speech_library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(f'this needs the package {name}: pip install "transformer-jax[speech]"') from error


def is_file(recording: object) -> bool:
    return isinstance(recording, str | os.PathLike)


def read_blocks(recording: Any, name: str) -> Iterator[np.ndarray]:
    """The samples, a few seconds at a time. Raises `InputError` with `name` if there are none, or at any damage."""
    total = 0
    for block in _decoded(recording, name) if is_file(recording) else _of_array(recording, name):
        if not abs(block).max(initial=0) <= _LOUDEST:
            raise InputError(f"{name} has samples that are NaN or far outside -1 to 1; scale them to that range")
        total += len(block)
        yield block
    if not total:
        raise InputError(f"{name} has no audio samples")


def read_audio(recording: Recording) -> np.ndarray:
    """All samples of an audio or video file, as mono float32 at 16 kHz. It needs the extra `speech`."""
    return np.concatenate(list(read_blocks(recording, str(recording) if is_file(recording) else "the array")))


def declared_seconds(recording: Any) -> float:
    """The length according to a file's header, or 0 if it is unknown. It serves a progress bar."""
    if not is_file(recording):
        return getattr(recording, "size", 0) / SAMPLE_RATE
    with contextlib.suppress(InputError):
        if not is_stream(local_or_remote(recording)):
            with _opened(recording, "") as container:
                return (container.duration or 0) / 1e6
    return 0


def _of_array(samples: Any, name: str) -> Iterator[np.ndarray]:
    array = np.asarray(samples)
    if array.ndim != 1 or not (array.dtype == np.int16 or array.dtype.kind == "f"):
        raise InputError(
            f"{name} must be a path, or mono samples at 16 kHz as a 1-D array of floats or int16, "
            f"not {array.dtype} of shape {list(array.shape)}"
        )
    for start in range(0, len(array), _BLOCK):
        yield array[start : start + _BLOCK].astype(np.float32) / (2**15 if array.dtype == np.int16 else 1)


@contextlib.contextmanager
def _opened(path: PathLike, name: str) -> Iterator[Any]:
    av = speech_library("av")
    # Before version 19, which needs Python 3.12, a tag that is not UTF-8 raises an error by default.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        # With no protocol allowed, a playlist cannot make FFmpeg open another file or an address.
        with (
            local_or_remote(path).open("rb") as file,
            av.open(file, "r", options={"protocol_whitelist": "none"}, **lenient) as container,
        ):
            yield container
    except av.FFmpegError as error:
        raise InputError(f"{name} is damaged, or is not an audio or video file ({error.strerror})") from error
    except OSError as error:
        raise InputError(f"cannot read {name}: {reason_of(error)}") from error


def _frames(container: Any, name: str) -> Iterator[Any]:
    """The decoded frames of the main audio track."""
    if (stream := container.streams.best("audio")) is None:
        raise InputError(f"{name} has no audio track")
    reached, is_unreliable, failure = 0.0, container.format.name in _UNRELIABLE_TIMES, None
    for packet in container.demux():
        if packet.pts is not None:
            reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        try:
            frames = packet.decode() if packet.stream.index == stream.index else []
        except speech_library("av").FFmpegError as error:
            if not is_unreliable:
                raise
            # A stream may end in padding or in half a frame, and MP3 files that were joined have tags between them.
            frames, failure = [], failure if re.search(b"ID3|TAG", bytes(packet)) else error
        if failure and frames and packet.size:
            raise failure
        yield from frames
    declared = (container.duration or 0) / 1e6
    if declared - reached > _MOST_MISSING_SECONDS and not is_unreliable:
        raise InputError(f"{name} is cut off: it has {reached:.0f} of its {declared:.0f} seconds")


def _decoded(path: PathLike, name: str) -> Iterator[np.ndarray]:
    """Silence fills any time without sound, as when it starts after the picture, so that subtitles stay in step."""
    with _opened(path, name) as container:
        time, kind, resampler = (container.start_time or 0) / 1e6, container.format.name, None
        form: tuple = ()
        for frame in _frames(container, name):
            gap = 0 if frame.time is None or (form and kind in _UNRELIABLE_TIMES) else frame.time - time
            if gap > (_MOST_MISSING_SECONDS if kind in _WITHOUT_GAPS else _LONGEST_GAP):
                raise InputError(f"{name} is damaged: {gap:.0f} seconds are missing after {time:.0f} seconds")
            hundredths, before = round(100 * gap) if gap > _LONGEST_JITTER else 0, form
            form = frame.format.name, frame.layout.name, frame.rate  # A broadcast may change these midway.
            if hundredths or form != before:
                yield from _resampled(resampler, None)
                yield from itertools.repeat(np.zeros(SAMPLE_RATE // 100, np.float32), hundredths)
                resampler = speech_library("av").AudioResampler("flt", rate=SAMPLE_RATE, frame_size=_BLOCK)
            yield from _resampled(resampler, frame)
            time += hundredths / 100 + frame.samples / frame.rate
        yield from _resampled(resampler, None)


def _resampled(resampler: Any, frame: Any) -> Iterator[np.ndarray]:
    """The mean of the channels. A frame of None flushes the resampler."""
    for block in resampler.resample(frame) if resampler else ():
        yield block.to_ndarray().reshape(block.samples, -1).mean(axis=1)
