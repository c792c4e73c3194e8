"""What every tokenizer offers, whether it was trained here or came with a pretrained model."""

import abc
import copy
import functools
import hashlib
import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from transformer_jax.data.tokenizers.arguments import as_ids, as_switch, as_text, as_texts
from transformer_jax.data.tokenizers.language_codes import is_same_language, listed
from transformer_jax.data.tokenizers.languages import Languages
from transformer_jax.data.tokenizers.spelling import survey
from transformer_jax.errors import InputError


class BaseTokenizer(abc.ABC):
    """Turns text into ids and back.

    Attributes:
        vocab_size: How many ids there are; with separate vocabularies, the target's.
        pad_id: Fills rows up.
        start_id: The decoder's first input.
        eos_id: Ends every sentence.
        unknown_id: Stands for characters that have no piece.
        spells_everything: Whether every text is sure to be passed on as text, so that none needs checking.
        unused_ids: Ids that a search must not choose.
        forced_ids: Ids that every output starts with.
        source_prefix: Text that goes before every source, such as T5's task.
        languages: The model's, with those that `with_languages` chose.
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
    languages: Languages = Languages()
    decoding: Any = None
    is_pretrained: bool = False

    def encode(self, text: str) -> list[int]:
        """The ids that the encoder takes, with the source prefix and the special tokens."""
        return self.encode_all([as_text(text, "text")])[0]

    def encode_target(self, text: str) -> list[int]:
        """The ids that the decoder should give. Its input is `[start_id, *ids[:-1]]`."""
        return self.encode_all([as_text(text, "text")], target=True)[0]

    def encode_all(self, texts: Iterable[str], *, target: bool = False) -> list[list[int]]:
        """`encode`, or `encode_target`, for many texts, on all cores."""
        texts, target = as_texts(texts, "texts"), as_switch(target, "target")
        side = self if target else self.source_side
        if prefix := "" if target else side._prefix:
            texts = [f"{prefix} {text}" if text.strip() else prefix for text in texts]
        if frame := side._frame(target):
            return [
                [*frame[0], *ids, *frame[1]] for ids in side._encode(texts, target=target, add_special_tokens=False)
            ]
        return side._encode(texts, target=target, add_special_tokens=True)

    def encode_batch(self, texts: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
        """Padded ids `[batch, longest]`, and a mask that is true on the real ones."""
        return pad(self.encode_all(texts), self.source_side.pad_id)

    def encode_phrase(self, text: str) -> list[int]:
        """The ids of the first words of a target, with no special tokens."""
        return self._encode([text], target=True, add_special_tokens=False)[0]

    def encode_plain(self, texts: Iterable[str]) -> list[list[int]]:
        # As a language model takes them: with no special token and no prefix.
        return self._encode(as_texts(texts, "texts"), target=True, add_special_tokens=False)

    def decode(self, ids: Iterable[int], *, keep_special_tokens: bool = False) -> str:
        """The text of these ids. Padding, start and end ids and language tags stand for nothing.

        Nor do a pretrained tokenizer's other special tokens, such as `<extra_id_0>`, without `keep_special_tokens`.
        """
        ids = [token for token in self._checked(ids) if token not in self._silent_tags]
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

    def with_languages(self, source_lang: str | None = None, target_lang: str | None = None) -> Self:
        """A copy for one direction: `encode`, `encode_target` and `start_id` have the tags that the model expects.

        A code such as `de` finds the model's own. A side that has one language, or a default, needs none.
        T5 gets its prefix for the direction.
        """
        if target_lang is not None and self.languages.prefixes and not self.languages.targets:
            return self._with_prefix_for(source_lang, as_text(target_lang, "target_lang"))
        chosen = self.languages.chosen(source_lang, target_lang)
        if source_lang is not None and chosen.source is None:
            warnings.warn("source_lang has no effect: the model has no stored source language", stacklevel=2)
        if reason := chosen.why_unreliable(target_lang):
            warnings.warn(reason, stacklevel=2)
        return self.speaking(chosen)

    @property
    def prefixed_directions(self) -> tuple[tuple[str, str], ...]:
        # Those that T5's own prefixes offer, or the one that its source prefix has chosen.
        offered = () if self.languages.targets else self.languages.prefixes
        return tuple((source, target) for source, target, prefix in offered if self.source_prefix in ("", prefix))

    def _with_prefix_for(self, source_lang: str | None, target_lang: str) -> Self:
        for source, target, prefix in self.languages.prefixes:
            fits = is_same_language(target, target_lang) and is_same_language(source, source_lang or source)
            if fits and self.source_prefix in ("", prefix):
                return self.with_source_prefix(prefix)
        asked = f"{source_lang} to {target_lang}" if source_lang else f"into {target_lang}"
        if self.source_prefix:
            raise InputError(f"the source prefix {self.source_prefix!r} is not for translating {asked}; give only one")
        offered = listed([f"{source} to {target}" for source, target in self.prefixed_directions])
        raise InputError(f"the model does not translate {asked}, only {offered}; for another task, set source_prefix")

    @property
    def source_languages(self) -> tuple[str, ...]:
        """The model's codes. There are none if it takes any."""
        return self.languages.sources

    @property
    def target_languages(self) -> tuple[str, ...]:
        """The same for its output."""
        return self.languages.targets

    def speaking(self, languages: Languages) -> Self:
        changed = copy.copy(self)
        changed.languages = languages
        if languages.tags != self.languages.tags:
            for cached in ("control_tokens", "_silent_tags"):
                vars(changed).pop(cached, None)
        has_target = languages.default("target") is not None
        if languages.target_tag == "start":
            changed.start_id = changed._tag_id("target") if has_target else self.eos_id
        if languages.target_tag == "forced":
            changed.forced_ids = (changed._tag_id("target"),) if has_target else ()
        return changed

    def written_tag(self, source: str) -> str | None:
        # The target language's, if the user has put it in the text or the source prefix.
        return self.languages.written_tag(self.source_prefix or source)

    def cut(self, source: list[int], limit: int) -> list[int]:
        # It keeps its end token, and a tag after that.
        closing = 1 + (self.languages.source_tag == "last")
        return source if len(source) <= limit else source[: limit - closing] + source[-closing:]

    @property
    def source_side(self) -> "BaseTokenizer":
        return self

    @property
    def target_side(self) -> "BaseTokenizer":
        return self

    @functools.cached_property
    def control_tokens(self) -> dict[int, str]:
        # The piece of each id that gives a text its frame, or that stands for what is unknown.
        around_a_text = self._split([""], target=True, add_special_tokens=True)[0]
        ids = (self.pad_id, self.start_id, self.eos_id, self.unknown_id, *around_a_text, *self._silent_tags)
        return {token: self._piece(token) for token in ids if token is not None}

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        # Those that `keep_special_tokens` may bring into a text.
        return frozenset()

    def within(self, rows: int) -> Self:
        # The tokenizer for a table of so many rows. Only a pretrained one can give up ids.
        return self

    def without_clean_up(self) -> Self:
        # A copy that keeps a space before punctuation, which some pretrained tokenizers remove in `decode`.
        return self

    def description(self) -> dict:
        """With `files`, all that defines the tokenizer."""
        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in self.files().items()}
        described = {"kind": self.kind, "source_prefix": self.source_prefix, "sha256": hashes, **self.settings()}
        # They are left out where there are none, so that the fingerprints of saved models stay.
        languages = {name: own for name, own in vars(self.languages).items() if own or name != "prefixes"}
        return described | ({} if self.languages == Languages() else {"languages": languages})

    @property
    def fingerprint(self) -> str:
        """A hash that tells two tokenizers of one size apart."""
        return hashlib.sha256(json.dumps(self.description(), sort_keys=True).encode()).hexdigest()

    @property
    def vocabulary_fingerprint(self) -> str:
        # The same for models that differ only in their default languages, or in the clean-up of spaces.
        tag, source_tag, target_tag = self.languages.convention
        languages = Languages(tag=tag, source_tag=source_tag, target_tag=target_tag)
        return self.without_clean_up().speaking(languages).fingerprint

    @classmethod
    @abc.abstractmethod
    def from_files(cls, files: dict[str, bytes], settings: dict) -> "BaseTokenizer": ...

    @classmethod
    def possible_files(cls) -> tuple[str, ...]:
        """Every name that `files` may have."""
        return ()

    @abc.abstractmethod
    def files(self) -> dict[str, bytes]: ...

    @abc.abstractmethod
    def settings(self) -> dict: ...

    @abc.abstractmethod
    def _split(self, texts: list[str], *, target: bool, add_special_tokens: bool) -> list[list[int]]:
        """Each text's ids, with or without the special tokens around it."""

    @abc.abstractmethod
    def _decode(self, ids: list[int], keep_special: bool) -> str: ...

    @abc.abstractmethod
    def _piece(self, token: int) -> str: ...

    @abc.abstractmethod
    def id_of(self, piece: str) -> int | None: ...

    @abc.abstractmethod
    def with_tokens(self, reserved: Sequence[str], tags: Sequence[str]) -> Self:
        # A copy in which each of these is one token. Old ids stay, here and in `with_pieces`.
        ...

    def with_pieces(self, scores: Mapping[str, float], target: bool) -> Self:
        # Only a tokenizer that `lacks` a character is asked. A score is a log-probability.
        raise NotImplementedError

    def lacks(self, character: str) -> bool:
        return self.id_of(character) is None

    def normalized(self, text: str, target: bool) -> str:
        # As it is when it is cut into pieces.
        return text

    def _succeeded_by(self, other: Self) -> Self:
        other.source_prefix, other.decoding = self.source_prefix, self.decoding
        return other.speaking(self.languages)

    @property
    def _prefix(self) -> str:
        has_tag = self.languages.target_tag == "text" and self.languages.target
        return f"{self.languages.chosen_tag('target')} {self.source_prefix}".strip() if has_tag else self.source_prefix

    def _frame(self, target: bool) -> tuple[list[int], list[int]] | None:
        """The ids before and after a text, if language tags are among them."""
        source_tag, target_tag = self.languages.source_tag, self.languages.target_tag
        if target_tag in (None, "text") or (target and target_tag == "source"):
            return None
        if target or target_tag == "source":
            tag = self._tag_id("target")
            return [] if target_tag == "start" else [tag], [self.eos_id]
        tag = self._tag_id("source")
        return ([tag], [self.eos_id]) if source_tag == "first" else ([], [self.eos_id, tag])

    def _tag_id(self, side: Any) -> int:
        tag = self.languages.chosen_tag(side)
        if (token := self.id_of(tag)) is None:
            raise InputError(f"the tokenizer has no token {tag} for its {side} language")
        return token

    @functools.cached_property
    def _silent_tags(self) -> frozenset[int]:
        tags = () if self.languages.target_tag == "text" else map(self.id_of, self.languages.tags)
        return frozenset(token for token in tags if token is not None)

    def _encode(self, texts: list[str], *, target: bool, add_special_tokens: bool) -> list[list[int]]:
        return self._split(texts, target=target, add_special_tokens=add_special_tokens)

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
