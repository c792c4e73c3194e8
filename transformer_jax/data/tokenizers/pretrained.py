"""The tokenizers that come with pretrained models."""

import abc
import copy
import json
from typing import Self

import sentencepiece

from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.errors import InputError


class _Pretrained(BaseTokenizer):
    """Its special ids are not in its files, but in the model's generation settings."""

    _added: dict[int, str]  # The tokens that a text gets only by spelling them out, such as <mask>.

    def __init__(self, files: dict[str, bytes], settings: dict) -> None:
        self._files = files
        self.pad_id, self.start_id, self.eos_id = settings["pad_id"], settings["start_id"], settings["eos_id"]
        self.unused_ids, self.forced_ids = tuple(settings["unused_ids"]), tuple(settings["forced_ids"])
        self._read_files()
        self._all_ids, self.vocab_size = self.vocab_size, settings.get("vocab_size", self.vocab_size)

    @abc.abstractmethod
    def _read_files(self) -> None: ...

    @abc.abstractmethod
    def _split(self, texts: list[str], *, target: bool, whole: bool) -> list[list[int]]: ...

    @classmethod
    def from_files(cls, files: dict[str, bytes], settings: dict) -> Self:
        return cls(files, settings)

    def files(self) -> dict[str, bytes]:
        return self._files

    def settings(self) -> dict:
        ids = {"pad_id": self.pad_id, "start_id": self.start_id, "eos_id": self.eos_id}
        size = {"vocab_size": self.vocab_size} if self.vocab_size < self._all_ids else {}
        return {**ids, "unused_ids": list(self.unused_ids), "forced_ids": list(self.forced_ids), **size}

    def within(self, rows: int) -> Self:
        # Publishers add tokens and leave the table as it is. An ordinary piece past it means another model's tokenizer.
        spare = self._added.keys() - {self.pad_id, self.start_id, self.eos_id, *self.forced_ids, *self.encode("")}
        if rows >= self.vocab_size or not spare.issuperset(range(rows, self.vocab_size)):
            return self
        changed = copy.copy(self)
        changed.vocab_size, changed.unused_ids = rows, tuple(token for token in self.unused_ids if token < rows)
        return changed

    def _encode(self, texts: list[str], *, target: bool, whole: bool) -> list[list[int]]:
        rows = self._split(texts, target=target, whole=whole)
        if self.vocab_size < self._all_ids:
            for text, ids in zip(texts, rows, strict=True):
                if (token := max(ids, default=0)) >= self.vocab_size:
                    raise InputError(
                        f"the text {text!r:.60} has {self._piece(token)}, whose id {token} is past the model's "
                        f"vocabulary of {self.vocab_size}; take it out of the text"
                    )
        return rows


class JsonTokenizer(_Pretrained):
    """A `tokenizer.json` of the tokenizers library."""

    kind = "tokenizers"
    file_names = ("tokenizer.json",)

    def _read_files(self) -> None:
        import tokenizers

        self._tokenizer = tokenizers.Tokenizer.from_buffer(self._files["tokenizer.json"])
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self.vocab_size = self._tokenizer.get_vocab_size()
        self._added = {token: added.content for token, added in self._tokenizer.get_added_tokens_decoder().items()}

    def _split(self, texts: list[str], *, target: bool, whole: bool) -> list[list[int]]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=whole)]

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def _piece(self, token: int) -> str:
        return self._tokenizer.id_to_token(token) or f"<unused_{token}>"


class MarianTokenizer(_Pretrained):
    """A SentencePiece model for each side, and one table from their pieces to ids."""

    kind = "marian"
    file_names = ("source.spm", "target.spm", "vocab.json")

    def _read_files(self) -> None:
        self._source, self._target = (
            sentencepiece.SentencePieceProcessor(model_proto=self._files[name]) for name in self.file_names[:2]
        )
        self._ids: dict[str, int] = json.loads(self._files["vocab.json"])
        self._pieces = {token: piece for piece, token in self._ids.items()}
        self._unknown_id = self._ids["<unk>"]
        self.vocab_size = max(self._pieces) + 1
        self._added = {}

    def _split(self, texts: list[str], *, target: bool, whole: bool) -> list[list[int]]:
        splitter = self._target if target else self._source
        codes, texts = [], list(texts)
        for index, text in enumerate(texts):
            # A multilingual model is told the target language by a token such as >>de<<.
            code, end, rest = text.partition("<<") if text.startswith(">>") else ("", "", text)
            codes.append([code + end] if end else [])
            texts[index] = rest if end else text
        return [
            [self._ids.get(piece, self._unknown_id) for piece in code + pieces] + [self.eos_id] * whole
            for code, pieces in zip(codes, splitter.encode(texts, out_type=str), strict=True)
        ]

    def _decode(self, ids: list[int]) -> str:
        silent = (self.pad_id, self.start_id, self.eos_id, self._unknown_id)
        pieces = [self._piece(token) for token in ids if token not in silent]
        # A piece that only the source side knows comes back with its space marker.
        return self._target.decode_pieces(pieces).replace("▁", " ").strip() if pieces else ""

    def _piece(self, token: int) -> str:
        return self._pieces.get(token, "<unk>")
