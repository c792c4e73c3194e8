"""What the tokenizers of pretrained models share."""

import abc
import copy
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import ClassVar, Self

from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.data.tokenizers.sentencepiece_models import is_model
from transformer_jax.errors import InputError

SPIECE = "spiece.model"  # T5's SentencePiece model, which is kept for CTranslate2's users.

# What `clean_up_tokenization_spaces` replaces in transformers, in its order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")

# By id, the tokens that a text gets only by spelling them out, such as <mask>. Each has the fields of the tokenizers
# library's `AddedToken`.
AddedTokens = dict[int, dict]


class Pretrained(BaseTokenizer):
    """Its special ids are not in its files, but in the model's generation settings. Some added tokens may be too."""

    file_names: ClassVar[tuple[str, ...]]
    is_pretrained = True
    _added: AddedTokens

    def __init__(self, files: dict[str, bytes], settings: dict) -> None:
        # Nothing else parses this file, and a link in its place would carry any file into the next saved model.
        self._files = {name: content for name, content in files.items() if name != SPIECE or is_model(content)}
        self.pad_id, self.start_id, self.eos_id = settings["pad_id"], settings["start_id"], settings["eos_id"]
        self.unused_ids, self.forced_ids = tuple(settings["unused_ids"]), tuple(settings["forced_ids"])
        self._cleans_up_spaces = bool(settings.get("clean_up_spaces"))
        declared = {int(token): fields for token, fields in settings.get("added_tokens", {}).items()}
        self._added_to_files = self._read_files(dict(sorted(declared.items())))
        self._all_ids, self.vocab_size = self.vocab_size, settings.get("vocab_size", self.vocab_size)

    @abc.abstractmethod
    def _read_files(self, declared: AddedTokens) -> AddedTokens:
        """Returns those of the `declared` tokens that the files do not account for."""

    @classmethod
    def from_files(cls, files: dict[str, bytes], settings: dict) -> Self:
        return cls(files, settings)

    @classmethod
    def possible_files(cls) -> tuple[str, ...]:
        return (*cls.file_names, SPIECE)

    def files(self) -> dict[str, bytes]:
        return self._files

    def settings(self) -> dict:
        ids = {"pad_id": self.pad_id, "start_id": self.start_id, "eos_id": self.eos_id}
        settings: dict = {**ids, "unused_ids": list(self.unused_ids), "forced_ids": list(self.forced_ids)}
        # These are left out where they can be, so that the fingerprints of saved models stay.
        if self.vocab_size < self._all_ids:
            settings["vocab_size"] = self.vocab_size
        if self._cleans_up_spaces:
            settings["clean_up_spaces"] = True
        if self._added_to_files:
            settings["added_tokens"] = {str(token): fields for token, fields in self._added_to_files.items()}
        return settings

    def decode(self, ids: Iterable[int], *, keep_special_tokens: bool = False) -> str:
        text = super().decode(ids, keep_special_tokens=keep_special_tokens)
        for spaced in _SPACED if self._cleans_up_spaces else ():
            text = text.replace(spaced, spaced.strip())
        return text

    def without_clean_up(self) -> Self:
        changed = copy.copy(self)
        changed._cleans_up_spaces = False
        return changed

    def within(self, rows: int) -> Self:
        # Publishers add tokens and leave the table as it is. An ordinary piece past it means another model's tokenizer.
        spare = self._added.keys() - {*self.control_tokens, *self.forced_ids}
        if rows >= self.vocab_size or not spare.issuperset(range(rows, self.vocab_size)):
            return self
        changed = copy.copy(self)
        changed.vocab_size, changed.unused_ids = rows, tuple(token for token in self.unused_ids if token < rows)
        return changed

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(token for token, fields in self._added.items() if fields.get("special"))

    def _encode(self, texts: list[str], *, target: bool, add_special_tokens: bool) -> list[list[int]]:
        rows = self._split(texts, target=target, add_special_tokens=add_special_tokens)
        if self.vocab_size < self._all_ids:
            for text, ids in zip(texts, rows, strict=True):
                if (token := max(ids, default=0)) >= self.vocab_size:
                    raise InputError(
                        f"the text {text!r:.60} has {self._piece(token)}, whose id {token} is past the model's "
                        f"vocabulary of {self.vocab_size}; take it out of the text"
                    )
        return rows

    def _added_with(self, reserved: Sequence[str], tags: Sequence[str]) -> AddedTokens:
        new_ids, added = itertools.count(self._all_ids), dict(self._added_to_files)
        for text in (*reserved, *tags):
            token = self.id_of(text)
            added.setdefault(next(new_ids) if token is None else token, added_token(text, special=text in tags))
        return added

    def _remade(self, files: dict[str, bytes], added: AddedTokens) -> Self:
        settings = {name: value for name, value in self.settings().items() if name != "vocab_size"}
        return self._succeeded_by(type(self)(files, settings | {"added_tokens": added}))


def added_token(content: str, special: bool = True) -> dict:
    return {"content": content, "special": special, "normalized": False}
