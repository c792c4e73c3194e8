"""What every tokenizer offers, whether it was trained here or came with a pretrained model."""

import abc
import copy
import functools
import hashlib
import json
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from transformer_jax.data.tokenizers.arguments import as_ids, as_switch, as_text, as_texts
from transformer_jax.data.tokenizers.spelling import survey
from transformer_jax.errors import InputError


class BaseTokenizer(abc.ABC):
    """Turns text into ids and back.

    Attributes:
        vocab_size: How many ids there are.
        pad_id: Fills rows up.
        start_id: The decoder's first input.
        eos_id: Ends every sentence.
        unknown_id: Stands for characters that have no piece.
        spells_everything: Whether every text is sure to be passed on as text, so that none needs checking.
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
    unknown_id: int | None = None
    spells_everything: bool = False
    unused_ids: tuple[int, ...] = ()
    forced_ids: tuple[int, ...] = ()
    source_prefix: str = ""
    decoding: Any = None

    def encode(self, text: str) -> list[int]:
        """The ids that the encoder takes, with the source prefix and the special tokens."""
        return self.encode_all([as_text(text, "text")])[0]

    def encode_target(self, text: str) -> list[int]:
        """The ids that the decoder should give. Its input is `[start_id, *ids[:-1]]`."""
        return self.encode_all([as_text(text, "text")], target=True)[0]

    def encode_all(self, texts: Iterable[str], *, target: bool = False) -> list[list[int]]:
        """`encode`, or `encode_target`, for many texts, on all cores."""
        texts, target = as_texts(texts, "texts"), as_switch(target, "target")
        if self.source_prefix and not target:
            texts = [f"{self.source_prefix} {text}" if text.strip() else self.source_prefix for text in texts]
        return self._encode(texts, target=target, whole=True)

    def encode_batch(self, texts: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
        """Padded ids `[batch, longest]`, and a mask that is true on the real ones."""
        return pad(self.encode_all(texts), self.pad_id)

    def encode_phrase(self, text: str) -> list[int]:
        """The ids of the first words of a target, with no special tokens."""
        return self._encode([text], target=True, whole=False)[0]

    def encode_plain(self, texts: Iterable[str]) -> list[list[int]]:
        # As a language model takes them: with no special token and no prefix.
        return self._encode(as_texts(texts, "texts"), target=True, whole=False)

    def decode(self, ids: Iterable[int], *, keep_special_tokens: bool = False) -> str:
        """The text of these ids. Padding, start and end ids stand for nothing.

        Nor do a pretrained tokenizer's other special tokens, such as `<extra_id_0>`, without `keep_special_tokens`.
        """
        ids = self._checked(ids)
        if not as_switch(keep_special_tokens, "keep_special_tokens"):
            return self._decode(ids, keep_special=False)
        silent = (self.control_tokens.keys() & self.special_ids) - {self.unknown_id}
        return self._decode([token for token in ids if token not in silent], keep_special=True)

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """Each id's entry in the vocabulary."""
        return [self._piece(token) for token in self._checked(ids)]

    def with_source_prefix(self, prefix: str) -> Self:
        """A copy that puts `prefix` and one space before every source."""
        changed = copy.copy(self)
        changed.source_prefix = as_text(prefix, "the source prefix").strip()
        # These are not refused, because a model may have been fine-tuned with just such a prefix.
        found = survey([changed.source_prefix], self, target=False)
        if found.lost:
            message = f"the tokenizer cannot spell {found.lost} in the source prefix, so the model does not see it"
            warnings.warn(f"{message}; choose another prefix", stacklevel=2)
        if found.controls:
            warnings.warn(f"{found.controls} in the source prefix is read as a control token", stacklevel=2)
        return changed

    @functools.cached_property
    def control_tokens(self) -> dict[int, str]:
        # The piece of each id that gives a text its frame, or that stands for what is unknown.
        around_a_text = self._split([""], target=False, whole=True)[0]
        ids = (self.pad_id, self.start_id, self.eos_id, self.unknown_id, *around_a_text)
        return {token: self._piece(token) for token in ids if token is not None}

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        # Those that `keep_special_tokens` may bring into a text.
        return frozenset()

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
    def _split(self, texts: list[str], *, target: bool, whole: bool) -> list[list[int]]: ...

    @abc.abstractmethod
    def _decode(self, ids: list[int], keep_special: bool) -> str: ...

    @abc.abstractmethod
    def _piece(self, token: int) -> str: ...

    def _encode(self, texts: list[str], *, target: bool, whole: bool) -> list[list[int]]:
        return self._split(texts, target=target, whole=whole)

    def _checked(self, ids: Iterable[int]) -> list[int]:
        ids = as_ids(ids, "ids")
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
