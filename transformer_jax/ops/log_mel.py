"""Whisper's input features: a log-mel spectrogram with 100 frames a second."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

HOP = 160  # Samples from one frame to the next, at 16 kHz.
_FRAME = 400
_NYQUIST = 8000
_RANGE = 8.0  # In powers of ten. Anything further below a row's peak is raised to that floor.


def log_mel(samples: Float[Array, "batch samples"], num_bins: int = 80) -> Float[Array, "batch frames bins"]:
    """The features of 16 kHz audio, scaled to about -1 to 1. There is one frame for every 160 samples."""
    count, hops_per_frame = samples.shape[1] // HOP, -(-_FRAME // HOP)
    centered = jnp.pad(jnp.asarray(samples, jnp.float32), [(0, 0), (_FRAME // 2, _FRAME // 2)], mode="reflect")
    hops = centered[:, : (count + hops_per_frame - 1) * HOP].reshape(len(samples), -1, HOP)
    frames = jnp.concatenate([hops[:, shift : shift + count] for shift in range(hops_per_frame)], axis=-1)
    spectrum = jnp.fft.rfft(frames[..., :_FRAME] * np.hanning(_FRAME + 1)[:-1].astype(np.float32))
    power = spectrum.real**2 + spectrum.imag**2
    logs = jnp.log10(jnp.matmul(power, _mel_filters(num_bins), precision=jax.lax.Precision.HIGHEST).clip(min=1e-10))
    return jnp.maximum(logs, logs.max(axis=(1, 2), keepdims=True) - _RANGE) / 4 + 1


@functools.cache
def _mel_filters(num_bins: int) -> Float[np.ndarray, "frequencies bins"]:
    """Triangles of equal area on Slaney's mel scale, which is linear up to 1 kHz (15 mels) and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(_NYQUIST / 1000) / step, num_bins + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    frequencies = np.linspace(0, _NYQUIST, _FRAME // 2 + 1)
    triangles = [np.interp(frequencies, corners[index : index + 3], [0, 1, 0]) for index in range(num_bins)]
    return (np.stack(triangles, axis=1) * 2 / (corners[2:] - corners[:-2])).astype(np.float32)
