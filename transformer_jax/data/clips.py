"""Clips of speech with their transcripts: reading a table of them, and packing them into the model's windows."""

import concurrent.futures
import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from transformer_jax.data.audio import SAMPLE_RATE, read_blocks
from transformer_jax.data.readers.text import Pair
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, local_or_remote, read_bytes
from transformer_jax.progress import progress_bar

COLUMNS = ("audio", "text")


class Clip(NamedTuple):
    """One row of a table. `name` says which, in messages."""

    name: str
    path: AnyPath
    text: str


def clips_of(table: AnyPath, rows: Iterable[Pair]) -> list[Clip]:
    """A relative path starts at the table's folder. Rows are counted from 1, without the header."""
    clips = []
    for number, (audio, text) in enumerate(rows, start=1):
        name = f"{table}, row {number} ({audio:.80})"
        if not (audio and text):
            raise InputError(f"{name} has no {'text' if audio else 'audio path'}; fill it in, or remove the row")
        path = local_or_remote(audio)
        clips.append(Clip(name, path if path.is_absolute() else table.parent / audio, text))
    if not clips:
        raise InputError(f"{table} has no clips")
    return clips


def read_clip(clip: Clip, limit: int) -> np.ndarray:
    """The samples. A clip of more than `limit` is refused as soon as that is known."""
    blocks: list[np.ndarray] = []
    for block in read_blocks(clip.path, clip.name):
        blocks.append(block)
        if sum(map(len, blocks)) > limit:
            raise InputError(
                f"{clip.name} is longer than the model's window of {limit / SAMPLE_RATE:g} seconds; "
                "split it into shorter clips, each with its part of the text"
            )
    return np.concatenate(blocks)


def measure_clips(clips: Sequence[Clip], limit: int) -> tuple[list[int], str]:
    """Each clip's number of samples, and a hash of all files and texts. It finds any bad clip before training."""

    def measure(clip: Clip) -> tuple[int, bytes]:
        return len(read_clip(clip, limit)), hashlib.sha256(read_bytes(clip.path) + clip.text.encode()).digest()

    lengths, digest = [], hashlib.sha256()
    with progress_bar("Reading clips", len(clips)) as update, concurrent.futures.ThreadPoolExecutor() as threads:
        for length, of_clip in threads.map(measure, clips):
            lengths.append(length)
            digest.update(of_clip)
            update(len(lengths))
    return lengths, digest.hexdigest()


def pack_clips(sizes: np.ndarray, limits: tuple[int, int], random: np.random.Generator) -> list[list[int]]:
    """Shuffles the clips into windows. `sizes` has each one's samples and tokens, and `limits` a window's.

    The encoder costs as much for a short clip as for a full window, so several clips share one. Each window is filled
    to a random length. A model that saw only short clips would learn to stop early, and one that saw only full windows
    would learn not to stop.
    """
    windows: list[list[int]] = []
    room = np.zeros(2)
    for index in random.permutation(len(sizes)).tolist():
        if (sizes[index] > room).any():
            windows.append([])
            room = np.array([random.uniform(0, limits[0]), limits[1]])
        windows[-1].append(index)
        room -= sizes[index]
    return windows
