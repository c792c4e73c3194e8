"""SentencePiece cuts the text, and a table of its own gives each piece's id: M2M100's and Marian's tokenizers."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

import sentencepiece

from transformer_jax.data.tokenizers import sentencepiece_models
from transformer_jax.data.tokenizers.pretrained import AddedTokens, Pretrained
from transformer_jax.data.tokenizers.sentencepiece_models import SPACE

TABLE = "vocab.json"


class TableTokenizer(Pretrained):
    """`file_names` are the source's model, the target's if that is another, and the table."""

    kind = "piece_table"
    file_names: ClassVar[tuple[str, ...]] = ("sentencepiece.bpe.model", TABLE)
    unknown_id: int

    def _read_files(self, declared: AddedTokens) -> AddedTokens:
        self._source, self._target = (
            sentencepiece.SentencePieceProcessor(model_proto=self._files[self._model_name(target)])
            for target in (False, True)
        )
        self._ids: dict[str, int] = json.loads(self._files[TABLE])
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

    def _split(self, texts: list[str], *, target: bool, add_special_tokens: bool) -> list[list[int]]:
        parts = [self._parts(text) for text in texts]
        plain = [part for own in parts for part, is_token in own if not is_token]
        pieces = iter((self._target if target else self._source).encode(plain, out_type=str))
        rows = [[piece for part, is_token in own for piece in ([part] if is_token else next(pieces))] for own in parts]
        return [
            [self._ids.get(piece, self.unknown_id) for piece in row] + [self.eos_id] * add_special_tokens
            for row in rows
        ]

    def _parts(self, text: str) -> list[tuple[str, bool]]:
        """Stretches of the text, each with whether it is one token."""
        parts = self._around_added.split(text) if self._added else [text]
        return [(part, place % 2 == 1) for place, part in enumerate(parts)]

    def _decode(self, ids: list[int], keep_special: bool) -> str:
        silent = {self.pad_id, self.start_id, self.eos_id}
        if not keep_special:
            silent |= {self.unknown_id, *self.special_ids}
        # SentencePiece would write its own sign for "<unk>", but passes on what it does not know.
        pieces = ["▁<unk>" if token == self.unknown_id else self._piece(token) for token in ids if token not in silent]
        # A piece that only the source side knows comes back with its space marker.
        return self._target.decode_pieces(pieces).replace(SPACE, " ").strip() if pieces else ""

    def _piece(self, token: int) -> str:
        return self._pieces.get(token, "<unk>")

    def id_of(self, piece: str) -> int | None:
        return self._ids.get(piece)

    def normalized(self, text: str, target: bool) -> str:
        return (self._target if target else self._source).normalize(text)

    def with_pieces(self, scores: Mapping[str, float], target: bool) -> Self:
        name, alphabet = self._model_name(target), {SPACE, *"".join(scores)}
        model = sentencepiece_models.with_pieces(self._files[name], scores)
        # The table may also lack pieces that the model has always had.
        entries = sentencepiece_models.parse(model).pieces
        usable = [entry.piece for entry in entries if entry.type == entry.NORMAL and alphabet.issuperset(entry.piece)]
        return self._remade(self._files | {name: model, TABLE: self._table_with(usable)}, self._added)

    def with_tokens(self, reserved: Sequence[str], tags: Sequence[str]) -> Self:
        files = self._files | {TABLE: self._table_with([*reserved, *tags])}
        return self._remade(files, self._added_with(reserved, tags))

    def _table_with(self, pieces: Sequence[str]) -> bytes:
        new = enumerate((piece for piece in pieces if piece not in self._ids), start=self._all_ids)
        table = json.loads(self._files[TABLE]) | {piece: token for token, piece in new}
        return json.dumps(table, ensure_ascii=False).encode()

    def _model_name(self, target: bool) -> str:
        return self.file_names[-2 if target else 0]


class MarianTokenizer(TableTokenizer):
    """It has a SentencePiece model for each side, and takes a tag such as `>>de<<` at the start as one token."""

    kind = "marian"
    file_names = ("source.spm", "target.spm", TABLE)

    def _parts(self, text: str) -> list[tuple[str, bool]]:
        parts = []
        for part, is_token in super()._parts(text):
            if not is_token and part.startswith(">>") and "<<" in part:
                code, end, rest = part.partition("<<")
                parts += [(code + end, True), (rest, False)]
            else:
                parts.append((part, is_token))
        return parts


def _pattern(added: dict) -> str:
    content = re.escape(added["content"])
    return f"(?<![^ ]){content}(?![^ ])" if added.get("single_word") else content
