"""What every tokenizer offers, whether it was trained here or came with a pretrained model."""

import abc
import copy
import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from transformer_jax.errors import InputError


class BaseTokenizer(abc.ABC):
    """Turns text into ids and back.

    Attributes:
        vocab_size: How many ids there are.
        pad_id: Fills rows up.
        start_id: The decoder's first input.
        eos_id: Ends every sentence.
        unused_ids: Ids that a search must not choose.
        forced_ids: Ids that every output starts with.
        source_prefix: Text that goes before every source, such as T5's task.
        decoding: The stored `DecodingOptions` of the model that `load` returned it with.
    """

    kind: ClassVar[str]
    vocab_size: int
    pad_id: int
    start_id: int
    eos_id: int
    unused_ids: tuple[int, ...] = ()
    forced_ids: tuple[int, ...] = ()
    source_prefix: str = ""
    decoding: Any = None

    def encode(self, text: str) -> list[int]:
        """The ids that the encoder takes, with the source prefix and the special tokens."""
        return self.encode_all([text])[0]

    def encode_target(self, text: str) -> list[int]:
        """The ids that the decoder should give. Its input is `[start_id, *ids[:-1]]`."""
        return self.encode_all([text], target=True)[0]

    def encode_all(self, texts: Iterable[str], *, target: bool = False) -> list[list[int]]:
        """`encode`, or `encode_target`, for many texts, on all cores."""
        refuse_one_string(texts)
        texts = list(texts)
        if self.source_prefix and not target:
            texts = [f"{self.source_prefix} {text}" if text.strip() else self.source_prefix for text in texts]
        return self._encode(texts, target=target, whole=True)

    def encode_batch(self, texts: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
        """Padded ids `[batch, longest]`, and a mask that is true on the real ones."""
        return pad(self.encode_all(texts), self.pad_id)

    def encode_phrase(self, text: str) -> list[int]:
        """The ids of some words of a target, with no special tokens."""
        return self._encode([text], target=True, whole=False)[0]

    def encode_plain(self, texts: Iterable[str]) -> list[list[int]]:
        # As a language model takes them: with no special token and no prefix.
        refuse_one_string(texts)
        return self._encode(list(texts), target=True, whole=False)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of these ids. Padding, start and end ids stand for nothing."""
        return self._decode(self._checked(ids))

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """Each id's entry in the vocabulary."""
        return [self._piece(token) for token in self._checked(ids)]

    def with_source_prefix(self, prefix: str) -> Self:
        """A copy that puts `prefix` and one space before every source."""
        changed = copy.copy(self)
        changed.source_prefix = prefix.strip()
        return changed

    def within(self, rows: int) -> Self:
        # The tokenizer for a table of so many rows. Only a pretrained one can give up ids.
        return self

    def description(self) -> dict:
        """With `files`, all that defines the tokenizer."""
        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in self.files().items()}
        return {"kind": self.kind, "source_prefix": self.source_prefix, "sha256": hashes, **self.settings()}

    @property
    def fingerprint(self) -> str:
        """A hash that tells two tokenizers of one size apart."""
        return hashlib.sha256(json.dumps(self.description(), sort_keys=True).encode()).hexdigest()

    @classmethod
    @abc.abstractmethod
    def from_files(cls, files: dict[str, bytes], settings: dict) -> "BaseTokenizer": ...

    @abc.abstractmethod
    def files(self) -> dict[str, bytes]: ...

    @abc.abstractmethod
    def settings(self) -> dict: ...

    @abc.abstractmethod
    def _encode(self, texts: list[str], *, target: bool, whole: bool) -> list[list[int]]: ...

    @abc.abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @abc.abstractmethod
    def _piece(self, token: int) -> str: ...

    def _checked(self, ids: Iterable[int]) -> list[int]:
        ids = [int(token) for token in ids]
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise InputError(f"id {token} is outside the tokenizer's vocabulary of {self.vocab_size}")
        return ids


def pad(rows: Sequence[Sequence[int]], pad_id: int, length: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The rows as one array, as long as the longest unless `length` is given, and its mask of real ids."""
    lengths = np.array([len(row) for row in rows], int)
    is_real = np.arange(lengths.max(initial=0) if length is None else length) < lengths[:, None]
    ids = np.full(is_real.shape, pad_id, np.int32)
    ids[is_real] = [token for row in rows for token in row]
    return ids, is_real


def refuse_one_string(texts: Iterable[str]) -> None:
    if isinstance(texts, str):
        raise InputError("expected a list of sentences but got one string; pass [text]")
