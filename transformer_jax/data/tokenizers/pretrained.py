"""The tokenizers that come with pretrained models."""

import abc
import copy
import functools
import json
import re
from typing import Self

import sentencepiece

from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.errors import InputError

# By id, the tokens that a text gets only by spelling them out, such as <mask>. Each has the fields of the tokenizers
# library's `AddedToken`.
AddedTokens = dict[int, dict]


class _Pretrained(BaseTokenizer):
    """Its special ids are not in its files, but in the model's generation settings. Some added tokens may be too."""

    _added: AddedTokens

    def __init__(self, files: dict[str, bytes], settings: dict) -> None:
        self._files = files
        self.pad_id, self.start_id, self.eos_id = settings["pad_id"], settings["start_id"], settings["eos_id"]
        self.unused_ids, self.forced_ids = tuple(settings["unused_ids"]), tuple(settings["forced_ids"])
        declared = {int(token): fields for token, fields in settings.get("added_tokens", {}).items()}
        self._added_to_files = self._read_files(dict(sorted(declared.items())))
        self._all_ids, self.vocab_size = self.vocab_size, settings.get("vocab_size", self.vocab_size)

    @abc.abstractmethod
    def _read_files(self, declared: AddedTokens) -> AddedTokens:
        """Returns those of the `declared` tokens that the files do not account for."""

    @classmethod
    def from_files(cls, files: dict[str, bytes], settings: dict) -> Self:
        return cls(files, settings)

    def files(self) -> dict[str, bytes]:
        return self._files

    def settings(self) -> dict:
        ids = {"pad_id": self.pad_id, "start_id": self.start_id, "eos_id": self.eos_id}
        settings: dict = {**ids, "unused_ids": list(self.unused_ids), "forced_ids": list(self.forced_ids)}
        # These are left out where they can be, so that the fingerprints of saved models stay.
        if self.vocab_size < self._all_ids:
            settings["vocab_size"] = self.vocab_size
        if self._added_to_files:
            settings["added_tokens"] = {str(token): fields for token, fields in self._added_to_files.items()}
        return settings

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

    def _read_files(self, declared: AddedTokens) -> AddedTokens:
        import tokenizers

        self._tokenizer = tokenizers.Tokenizer.from_buffer(self._files["tokenizer.json"])
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        own = {added.content for added in self._tokenizer.get_added_tokens_decoder().values()}
        lacking = {token: fields for token, fields in declared.items() if fields["content"] not in own}
        self._tokenizer.add_tokens([tokenizers.AddedToken(**fields) for fields in lacking.values()])
        self._added = {
            token: {"content": added.content, "special": added.special}
            for token, added in self._tokenizer.get_added_tokens_decoder().items()
        }
        self.vocab_size = self._tokenizer.get_vocab_size()
        if isinstance(self._tokenizer.model, tokenizers.models.Unigram):  # It has no attribute for this.
            self.unknown_id = json.loads(self._files["tokenizer.json"])["model"].get("unk_id")
        elif unknown := self._tokenizer.model.unk_token:
            self.unknown_id = self._tokenizer.token_to_id(unknown)
        return lacking

    def _split(self, texts: list[str], *, target: bool, whole: bool) -> list[list[int]]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=whole)]

    def _decode(self, ids: list[int], keep_special: bool) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=not keep_special)

    def _piece(self, token: int) -> str:
        return self._tokenizer.id_to_token(token) or f"<unused_{token}>"


class MarianTokenizer(_Pretrained):
    """A SentencePiece model for each side, and one table from their pieces to ids."""

    kind = "marian"
    file_names = ("source.spm", "target.spm", "vocab.json")
    unknown_id: int

    def _read_files(self, declared: AddedTokens) -> AddedTokens:
        self._source, self._target = (
            sentencepiece.SentencePieceProcessor(model_proto=self._files[name]) for name in self.file_names[:2]
        )
        self._ids: dict[str, int] = json.loads(self._files["vocab.json"])
        self.unknown_id = self._ids["<unk>"]
        # "</s>" in a text stays text, as with our own tokenizer.
        controls = (self.pad_id, self.start_id, self.eos_id, self.unknown_id, self._ids.get("<s>"))
        self._added = {token: fields for token, fields in declared.items() if token not in controls}
        self._ids |= {fields["content"]: token for token, fields in self._added.items()}
        self._pieces = {token: piece for piece, token in self._ids.items()}
        self.vocab_size = max(self._pieces) + 1
        longest_first = sorted(self._added.values(), key=lambda fields: -len(fields["content"]))
        self._around_added = re.compile(f"({'|'.join(map(_pattern, longest_first))})")
        return self._added

    def _split(self, texts: list[str], *, target: bool, whole: bool) -> list[list[int]]:
        parts = [self._parts(text) for text in texts]
        plain = [part for own in parts for part, is_token in own if not is_token]
        pieces = iter((self._target if target else self._source).encode(plain, out_type=str))
        rows = [[piece for part, is_token in own for piece in ([part] if is_token else next(pieces))] for own in parts]
        return [[self._ids.get(piece, self.unknown_id) for piece in row] + [self.eos_id] * whole for row in rows]

    def _parts(self, text: str) -> list[tuple[str, bool]]:
        """Stretches of the text, each with whether it is one token."""
        parts = []
        for place, part in enumerate(self._around_added.split(text) if self._added else [text]):
            # A multilingual model is told the target language by a token such as >>de<<.
            if place % 2 == 0 and part.startswith(">>") and "<<" in part:
                code, end, rest = part.partition("<<")
                parts += [(code + end, True), (rest, False)]
            else:
                parts.append((part, place % 2 == 1))
        return parts

    def _decode(self, ids: list[int], keep_special: bool) -> str:
        silent = {self.pad_id, self.start_id, self.eos_id}
        if not keep_special:
            silent |= {self.unknown_id, *self.special_ids}
        # SentencePiece would write its own sign for "<unk>", but passes on what it does not know.
        pieces = ["▁<unk>" if token == self.unknown_id else self._piece(token) for token in ids if token not in silent]
        # A piece that only the source side knows comes back with its space marker.
        return self._target.decode_pieces(pieces).replace("▁", " ").strip() if pieces else ""

    def _piece(self, token: int) -> str:
        return self._pieces.get(token, "<unk>")


def _pattern(added: dict) -> str:
    content = re.escape(added["content"])
    return f"(?<![^ ]){content}(?![^ ])" if added.get("single_word") else content
