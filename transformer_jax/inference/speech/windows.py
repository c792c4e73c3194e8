"""Cutting a recording at its pauses, into windows that the model takes whole. Windows never overlap."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from transformer_jax.data.audio import SAMPLE_RATE
from transformer_jax.model.variants.whisper import SAMPLES_PER_POSITION as FRAME

FRAMES_PER_SECOND = SAMPLE_RATE // FRAME
_BANDS = np.array([100, 600, 1500, 3500]) // FRAMES_PER_SECOND  # Where each starts, from Hz to bins of the spectrum.
_SMOOTHING, _STATIONARY_SMOOTHING = 5, 10  # Frames.
# Within a second, speech varies by more than this many decibels in some band, even in noise that is twice as loud.
_STATIONARY_RANGE = 3.5
# Decibels below the loudest third of a second, so that one bang does not make all speech count as quiet.
_QUIET = 30
_LONG_PAUSE = 4 * FRAMES_PER_SECOND  # After such a pause, Whisper tends to stop and lose the rest of its window.
_MARGINS = np.array([15, 75])  # The least and the most frames of a long pause that stay with the speech beside it.
_SHORT_PAUSE = FRAMES_PER_SECOND // 3


class Window(NamedTuple):
    """A stretch of a recording, whose first sample has the index `offset`."""

    offset: int
    samples: np.ndarray

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE

    def cut_at(self, index: int) -> tuple["Window", "Window"]:
        return Window(self.offset, self.samples[:index]), Window(self.offset + index, self.samples[index:])

    def halves(self) -> tuple["Window", "Window"]:
        """Cuts at the quietest moment of the middle half."""
        power = _band_power(self.samples)
        return self.cut_at(FRAME * _quietest(power, len(power) // 4, 3 * len(power) // 4))

    def is_stationary(self) -> bool:
        """Whether it has only silence or constant noise."""
        stationary = _stationary_frames(_band_power(self.samples))
        # Noise alone may disturb a few frames. The shortest word disturbs more, because of the smoothing.
        return int(np.count_nonzero(~stationary)) <= min(_STATIONARY_SMOOTHING, len(stationary) // 50)

    def pauses(self) -> np.ndarray:
        """True for each frame of 20 ms that is stationary, or far quieter than the loud ones."""
        return _pause_frames(_band_power(self.samples))


def cut_into_windows(blocks: Iterable[np.ndarray], size: int) -> Iterator[Window]:
    """Windows of up to `size` samples, which together are the whole recording. A long pause gets windows of its own."""
    rest = Window(0, np.zeros(0, np.float32))
    for block in blocks:
        rest = Window(rest.offset, np.concatenate([rest.samples, block]))
        while len(rest.samples) > size:
            window, rest = rest.cut_at(_first_cut(rest.cut_at(size)[0], is_last=False))
            yield window
    while len(rest.samples):
        window, rest = rest.cut_at(_first_cut(rest, is_last=True))
        yield window


def _first_cut(window: Window, is_last: bool) -> int:
    power = _band_power(window.samples)
    pauses = _pause_frames(power)
    starts, ends = np.flatnonzero(np.diff(pauses, prepend=False, append=False)).reshape(-1, 2).T
    for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
        if end - start >= _LONG_PAUSE and not (is_last and end == len(pauses)):
            return FRAME * _quietest(power, *(start + _MARGINS if start else end - _MARGINS[::-1]).tolist())
    if is_last:
        return len(window.samples)
    return FRAME * _quietest(power, 2 * len(pauses) // 3, len(pauses))


def _band_power(samples: np.ndarray) -> np.ndarray:
    """`[frames, bands]`. Differencing the samples first keeps hum and rumble from leaking into the bands."""
    frames = np.resize(np.diff(samples, append=samples[-1]), (max(1, len(samples) // FRAME), FRAME))
    return np.add.reduceat(np.square(abs(np.fft.rfft(frames, norm="forward"))), _BANDS, axis=1)


def _decibels(power: np.ndarray, smoothing: int) -> np.ndarray:
    """Anything below the rounding noise of 16-bit audio counts as that noise."""
    return 10 * np.log10(_moving_mean(power, smoothing) + 1e-10)


def _moving_mean(values: np.ndarray, width: int) -> np.ndarray:
    padding = [(width // 2, (width - 1) // 2)] + [(0, 0)] * (values.ndim - 1)
    return sliding_window_view(np.pad(values, padding, mode="symmetric"), width, axis=0).mean(axis=-1)


def _stationary_frames(power: np.ndarray) -> np.ndarray:
    """True for each frame that is part of a second in which no band's level changes much."""
    span = min(FRAMES_PER_SECOND, len(power))
    smoothing = (
        _STATIONARY_SMOOTHING if span == FRAMES_PER_SECOND else 1
    )  # Smoothing would flatten a single short word.
    ranges = np.ptp(sliding_window_view(_decibels(power, smoothing), span, axis=0), axis=-1)
    return np.convolve(ranges.max(axis=1) < _STATIONARY_RANGE, np.ones(span)) > 0


def _pause_frames(power: np.ndarray) -> np.ndarray:
    levels = _decibels(power.sum(axis=1), _SMOOTHING)
    return _stationary_frames(power) | (levels < np.sort(levels)[-_SHORT_PAUSE:][0] - _QUIET)


def _quietest(power: np.ndarray, start: int, end: int) -> int:
    """The middle of the quietest third of a second, which is longer than the gaps within a word."""
    return start + int(_moving_mean(_decibels(power.sum(axis=1), _SMOOTHING), _SHORT_PAUSE)[start:end].argmin())
