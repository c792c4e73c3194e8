"""`Tokenizer`: a vocabulary for each side, with the languages and the prefix that frame a text for the model."""

import dataclasses
import functools
import hashlib
import json
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from transformer_jax.data.arguments import as_bool, as_ids, as_text, as_texts
from transformer_jax.data.tokenizers.languages import Languages, Side
from transformer_jax.data.tokenizers.pretrained import (
    ByteVocabulary,
    JsonVocabulary,
    MappedVocabulary,
    MarianVocabulary,
    PretrainedVocabulary,
)
from transformer_jax.data.tokenizers.sentencepiece_vocabulary import FILE_NAME, Algorithm, SentencePieceVocabulary
from transformer_jax.data.tokenizers.spelling import check_spelling
from transformer_jax.data.tokenizers.vocabulary import Vocabulary
from transformer_jax.errors import InputError
from transformer_jax.files import PathLike, local_or_remote, write_atomically

_BACK_ENDS: dict[str, type[Vocabulary]] = {
    back_end.kind: back_end
    for back_end in (SentencePieceVocabulary, JsonVocabulary, MappedVocabulary, MarianVocabulary, ByteVocabulary)
}
_SIDES: tuple[Side, Side] = ("source", "target")
_FILES_BY_KIND = {kind: back_end.file_names for kind, back_end in _BACK_ENDS.items()} | {
    "separate": tuple(
        f"{side}.{name}" for side in _SIDES for name in SentencePieceVocabulary.file_names + MappedVocabulary.file_names
    )
}
TOKENIZER_FILES = frozenset(name for names in _FILES_BY_KIND.values() for name in names)

# What `clean_up_tokenization_spaces` replaces in transformers, in its order.
_CLEANED_UP = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tokenizer:
    """Turns text into ids and back. It is immutable. Get one from `train`, `load` or `transformer_jax.load`.

    `model` is the content of a SentencePiece model file. It serves both sides unless there is a `source_model`.

    Attributes:
        vocab_size: How many ids there are; with a vocabulary for each side, the target's.
        pad_id, start_id, eos_id: The ids of padding, of the decoder's first input, and of the end of a sequence.
        source_prefix: Text that goes before every source, such as T5's task.
    """

    source: Vocabulary
    target: Vocabulary
    is_shared: bool  # Whether both sides have the same ids.
    vocab_size: int  # Less than `target.size` if a publisher added tokens that the model has no embeddings for.
    languages: Languages = Languages()  # noqa: RUF009  # It is frozen.
    source_prefix: str = ""
    clean_up_spaces: bool = False  # Whether `decode` removes a space before punctuation, as transformers may.
    decoding: Any = None  # The `DecodingOptions` of the model that it was loaded with.

    def __init__(self, model: bytes | Vocabulary, source_model: bytes | Vocabulary | None = None) -> None:
        target = _as_vocabulary(model)
        source = target.for_sources if source_model is None else _as_vocabulary(source_model)
        vars(self).update(source=source, target=target, vocab_size=target.size, is_shared=source_model is None)

    def replace(self, **changes: Any) -> "Tokenizer":
        """A copy with other values for some fields."""
        fields = {field.name: changes.pop(field.name, getattr(self, field.name)) for field in dataclasses.fields(self)}
        if changes:
            raise TypeError(f"Tokenizer has no field {', '.join(changes)}")
        copy = object.__new__(type(self))
        vars(copy).update(fields)
        return copy

    # From text to ids and back

    def encode(self, text: str) -> list[int]:
        """The ids that the encoder takes, with the source prefix and the special tokens."""
        return self.encode_all([as_text(text, "text")])[0]

    def encode_target(self, text: str) -> list[int]:
        """The ids that the decoder should predict. The decoder's input is `[start_id, *ids[:-1]]`."""
        return self.encode_all([as_text(text, "text")], target=True)[0]

    def encode_all(self, texts: Iterable[str], *, target: bool = False) -> list[list[int]]:
        """`encode`, or `encode_target`, for many texts, on all cores."""
        texts, target = as_texts(texts, "texts"), as_bool(target, "target")
        vocabulary = self.target if target else self.source
        if prefix := "" if target else f"{self.languages.tag_in_text} {self.source_prefix}".strip():
            texts = [f"{prefix} {text}" if text.strip() else prefix for text in texts]
        frame = self.languages.frame(vocabulary, target)
        if not frame and target and self._adds_no_end_token:
            frame = [], [self.eos_id]
        if not frame:
            return self._encode(vocabulary, texts, add_special_tokens=True)
        return [[*frame[0], *ids, *frame[1]] for ids in self._encode(vocabulary, texts)]

    def encode_batch(self, texts: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
        """Padded ids `[batch, longest]`, and a mask that is false on the padding."""
        return pad(self.encode_all(texts), self.source.pad_id)

    def encode_plain(self, texts: Iterable[str]) -> list[list[int]]:
        # The target's ids with no special token and no prefix, as a language model takes them.
        return self._encode(self.target, as_texts(texts, "texts"))

    def encode_documents(self, texts: Iterable[str]) -> list[list[int]]:
        # The labels of a language model. A chat template writes the start token, which is an input and no label.
        start = [self.start_id] * ("chat_template" in self.target.settings)
        return [[*(ids[len(start) :] if ids[:1] == start else ids), self.eos_id] for ids in self.encode_plain(texts)]

    def decode(self, ids: Iterable[int], *, keep_special_tokens: bool = False) -> str:
        """The text of these ids. Padding, start and end ids and language tags are skipped.

        A pretrained tokenizer's other special tokens, such as `<extra_id_0>`, are skipped unless `keep_special_tokens`.
        """
        skipped = self._tag_ids
        if keep := as_bool(keep_special_tokens, "keep_special_tokens"):
            skipped |= (self.control_tokens.keys() & self.target.special_ids) - {self.unknown_id}
        text = self.target.decode([token for token in self._checked(ids) if token not in skipped], keep)
        for spaced in _CLEANED_UP if self.clean_up_spaces else ():
            text = text.replace(spaced, spaced.strip())
        return text

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """Each id's entry in the vocabulary."""
        return list(map(self.target.piece, self._checked(ids)))

    def truncate(self, source_ids: list[int], limit: int) -> list[int]:
        # The end token stays, and so does a language tag after it.
        closing = 1 + (self.languages.source_tag == "last")
        return source_ids if len(source_ids) <= limit else source_ids[: limit - closing] + source_ids[-closing:]

    def _encode(self, vocabulary: Vocabulary, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        rows = vocabulary.encode(texts, add_special_tokens)
        for text, ids in zip(texts, rows, strict=True) if self.vocab_size < self.target.size else ():
            if (token := max(ids, default=0)) >= self.vocab_size:
                raise InputError(
                    f"the text {text!r:.60} has {vocabulary.piece(token)}, whose id {token} is past the model's "
                    f"vocabulary of {self.vocab_size}; take it out of the text"
                )
        return rows

    @functools.cached_property
    def _adds_no_end_token(self) -> bool:
        """Gemma's tokenizer adds no end token to a text, and a target needs one."""
        return self.eos_id not in self.target.encode([""], add_special_tokens=True)[0]

    def _checked(self, ids: Iterable[int]) -> list[int]:
        ids = as_ids(ids, "ids")
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise InputError(f"id {token} is outside the tokenizer's vocabulary of {self.vocab_size}")
        return ids

    # Special ids

    @functools.cached_property
    def pad_id(self) -> int:
        return self.target.pad_id

    @functools.cached_property
    def eos_id(self) -> int:
        return self.target.eos_id

    @functools.cached_property
    def unknown_id(self) -> int | None:
        return self.target.unknown_id

    @functools.cached_property
    def start_id(self) -> int:
        if self.languages.target_tag != "start":
            return self.target.start_id
        return self.languages.tag_id("target", self.target) if self.languages.default("target") else self.eos_id

    @functools.cached_property
    def forced_ids(self) -> tuple[int, ...]:
        if self.languages.target_tag != "forced":
            return self.target.forced_ids
        return (self.languages.tag_id("target", self.target),) if self.languages.default("target") else ()

    @property
    def unused_ids(self) -> tuple[int, ...]:
        return tuple(token for token in self.target.unused_ids if not self.vocab_size <= token < self.target.size)

    @functools.cached_property
    def control_tokens(self) -> dict[int, str]:
        # The pieces of the unknown token, and of all tokens that pad or frame a text.
        [framing] = self.target.encode([""], add_special_tokens=True)
        ids = (self.pad_id, self.start_id, self.eos_id, self.unknown_id, *framing, *self._tag_ids)
        return {token: self.target.piece(token) for token in ids if token is not None}

    # Sides, languages and the prefix

    @property
    def source_side(self) -> "Tokenizer":
        # A tokenizer whose `vocab_size`, `decode` and `pieces` are the source's.
        return self if self.is_shared else self.replace(target=self.source, vocab_size=self.source.size, is_shared=True)

    @property
    def is_pretrained(self) -> bool:
        return isinstance(self.source, PretrainedVocabulary)

    @property
    def source_languages(self) -> tuple[str, ...]:
        """The model's codes for its source languages. Empty if it takes any language."""
        return self.languages.sources

    @property
    def target_languages(self) -> tuple[str, ...]:
        """The model's codes for its target languages."""
        return self.languages.targets

    @property
    def prefixed_directions(self) -> tuple[tuple[str, str], ...]:
        return tuple(self.languages.prefixed_directions(self.source_prefix))

    def with_source_prefix(self, prefix: str) -> "Tokenizer":
        """A copy that puts `prefix` and one space before every source."""
        prefix = as_text(prefix, "the source prefix").strip()
        # These flaws are not refused, because a model may have been fine-tuned with just such a prefix.
        report = check_spelling([prefix], self, target=False)
        if report.lost:
            message = f"the tokenizer cannot spell {report.lost} in the source prefix, so the model does not see it"
            warnings.warn(f"{message}; choose another prefix", stacklevel=2)
        if report.controls:
            warnings.warn(f"{report.controls} in the source prefix is read as a control token", stacklevel=2)
        return self.replace(source_prefix=prefix)

    def with_languages(self, source_lang: str | None = None, target_lang: str | None = None) -> "Tokenizer":
        """A copy for one direction: `encode`, `encode_target` and `start_id` have the tags that the model expects.

        A code such as `de` is matched to the model's code. A side that has one language, or a default, needs no code.
        T5 gets its prefix for the direction.
        """
        if target_lang is not None and self.languages.uses_prefixes:
            return self.with_source_prefix(self.languages.prefix_for(source_lang, target_lang, self.source_prefix))
        chosen = self.languages.chosen(source_lang, target_lang)
        if source_lang is not None and chosen.source is None:
            warnings.warn("source_lang has no effect: the model has no stored source language", stacklevel=2)
        if reason := chosen.why_unreliable(target_lang):
            warnings.warn(reason, stacklevel=2)
        return self if chosen == self.languages else self.replace(languages=chosen)

    def written_tag(self, source: str) -> str | None:
        # The target language's tag, if the user has put it at the start of the source or of the source prefix.
        return self.languages.written_tag(self.source_prefix or source)

    @functools.cached_property
    def _tag_ids(self) -> frozenset[int]:
        """The language tags that `decode` skips. A tag that is part of the source's text is not skipped."""
        tags = () if self.languages.target_tag == "text" else map(self.target.id_of, self.languages.tags)
        return frozenset(token for token in tags if token is not None)

    # Training and storage

    @classmethod
    def train(
        cls,
        sentences: Iterable[str],
        vocab_size: int = 8000,
        *,
        algorithm: Algorithm = "bpe",
        sample_size: int = 1_000_000,
        seed: int = 0,
        reserved: Iterable[str] = (),
    ) -> "Tokenizer":
        """Learns up to `vocab_size` pieces from a seeded, uniform sample of at most `sample_size` sentences.

        A character without a piece is spelled in bytes, so no text is unknown. Each of `reserved`, such as `<br>`, is
        one piece wherever it occurs.
        """
        return cls(SentencePieceVocabulary.train(sentences, vocab_size, algorithm, sample_size, seed, reserved))

    @classmethod
    def load(cls, path: PathLike) -> "Tokenizer":
        """Reads any SentencePiece model. If it lacks pieces for padding, start or end, they get new ids."""
        try:
            return cls(SentencePieceVocabulary.from_any_model(local_or_remote(path).read_bytes()))
        except (OSError, RuntimeError, InputError) as error:
            raise InputError(f"cannot read {path} as a tokenizer: {error}") from error

    def save(self, path: PathLike) -> None:
        """Writes the SentencePiece model of a tokenizer that came from `train` or `load`."""
        if FILE_NAME not in self.files():
            raise InputError("this tokenizer is not one SentencePiece model; transformer_jax.save stores any tokenizer")
        if (file := local_or_remote(path)).is_dir():
            raise InputError(f"{path} is a folder; name a file, such as {FILE_NAME}")
        if self.source_prefix or self.languages.sources or self.languages.targets:
            warnings.warn("the file holds no source prefix or languages; transformer_jax.save keeps them", stacklevel=2)
        write_atomically(file, self.files()[FILE_NAME], follow_link=True)

    def files(self) -> dict[str, bytes]:
        if self.is_shared:
            return self.target.files
        return {f"{side}.{name}": content for side in _SIDES for name, content in getattr(self, side).files.items()}

    def description(self) -> dict:
        # JSON that defines the tokenizer together with `files`. Entries at their defaults are left out, so that a new
        # entry does not change the fingerprints of saved models.
        def settings(vocabulary: Vocabulary) -> dict:
            clean_up = {"clean_up_spaces": True} if self.clean_up_spaces else {}
            return {"kind": vocabulary.kind, **vocabulary.settings, **clean_up}

        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in self.files().items()}
        description: dict = {"source_prefix": self.source_prefix, "sha256": hashes}
        if self.is_shared:
            ids = {"start_id": self.start_id, "forced_ids": [*self.forced_ids], "unused_ids": [*self.unused_ids]}
            description |= settings(self.target) | (ids if self.is_pretrained else {})
        else:
            description |= {"kind": "separate", "source": settings(self.source), "target": settings(self.target)}
        if self.vocab_size < self.target.size:
            description["vocab_size"] = self.vocab_size
        if self.languages != Languages():
            description["languages"] = self.languages.to_json()
        return description

    @classmethod
    def from_description(cls, description: dict, read: Callable[[str], bytes]) -> "Tokenizer":
        # The inverse of `description`. `read` gives a file's content by name.
        kind, hashes = description["kind"], description["sha256"]
        # These names are read now, and written by every later save.
        if unknown := sorted(hashes.keys() - set(_FILES_BY_KIND[kind])):
            raise InputError(
                f"tokenizer.sha256 lists {unknown[0]!r}, which is not a file of a {kind} tokenizer; "
                "get the model again from a source that you trust"
            )
        files = {name: read(name) for name in hashes}
        for name, content in files.items():
            if hashlib.sha256(content).hexdigest() != hashes[name]:
                raise InputError(f"{name} is not the tokenizer that the model was saved with")

        def vocabulary(settings: dict, prefix: str = "") -> Vocabulary:
            of_side = {name.removeprefix(prefix): content for name, content in files.items() if name.startswith(prefix)}
            return _BACK_ENDS[settings["kind"]](of_side, settings)

        if kind == "separate":
            settings = description["target"]
            tokenizer = cls(vocabulary(settings, "target."), vocabulary(description["source"], "source."))
        else:
            settings = description
            tokenizer = cls(vocabulary(settings))
        return tokenizer.replace(
            vocab_size=description.get("vocab_size", tokenizer.vocab_size),
            languages=Languages.from_json(description.get("languages", {})),
            source_prefix=description["source_prefix"].strip(),
            clean_up_spaces=bool(settings.get("clean_up_spaces")),
        )

    @property
    def fingerprint(self) -> str:
        # A hash that tells two tokenizers of one size apart.
        return hashlib.sha256(json.dumps(self.description(), sort_keys=True).encode()).hexdigest()


def _as_vocabulary(model: bytes | Vocabulary) -> Vocabulary:
    return model if isinstance(model, Vocabulary) else SentencePieceVocabulary.from_model(model)


def pad(rows: Sequence[Sequence[int]], pad_id: int, length: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The rows as one array, as long as the longest unless `length` is given, and a mask that is false on padding."""
    lengths = np.array([len(row) for row in rows], int)
    mask = np.arange(lengths.max(initial=0) if length is None else length) < lengths[:, None]
    ids = np.full(mask.shape, pad_id, np.int32)
    ids[mask] = [token for row in rows for token in row]
    return ids, mask
