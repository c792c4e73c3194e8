"""The sinusoids of fairseq, in which M2M100 and NLLB were trained."""

import functools

import numpy as np
from jaxtyping import Float

_FIRST_POSITION = 2  # It counts on from the id for padding.


@functools.lru_cache(maxsize=8)
def fairseq_positions(length: int, d_model: int) -> Float[np.ndarray, "length d_model"]:
    """Sines, then cosines. Unlike the paper's, the lowest frequency is exactly 1 / 10000."""
    angles = np.outer(_FIRST_POSITION + np.arange(length), np.geomspace(1, 1e-4, d_model // 2))
    table = np.hstack([np.sin(angles), np.cos(angles), np.zeros((length, d_model % 2))]).astype(np.float32)
    table.flags.writeable = False  # Every caller gets this same array.
    return table
