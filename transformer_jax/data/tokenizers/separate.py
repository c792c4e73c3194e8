"""A vocabulary for each side."""

import copy
from collections.abc import Mapping, Sequence
from typing import Self

from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.data.tokenizers.learned import Tokenizer
from transformer_jax.data.tokenizers.piece_tables import TableTokenizer

_KINDS = {kind.kind: kind for kind in (Tokenizer, TableTokenizer)}


class SeparateTokenizers(BaseTokenizer):
    """Its ids, pieces and sizes are the target's, and those of `source_side` the source's."""

    kind = "separate"

    def __init__(self, source: BaseTokenizer, target: BaseTokenizer) -> None:
        self.sides = {"source": source, "target": target}
        self.vocab_size, self.unknown_id, self.unused_ids = target.vocab_size, target.unknown_id, target.unused_ids
        self.pad_id, self.start_id, self.eos_id = target.pad_id, target.start_id, target.eos_id
        self.spells_everything = source.spells_everything and target.spells_everything
        self.forced_ids, self.special_ids = target.forced_ids, target.special_ids
        self.is_pretrained = source.is_pretrained

    @property
    def source_side(self) -> BaseTokenizer:
        side = copy.copy(self.sides["source"])
        side.source_prefix = self.source_prefix
        return side.speaking(self.languages)

    @property
    def target_side(self) -> BaseTokenizer:
        return self.sides["target"]

    @classmethod
    def from_files(cls, files: dict[str, bytes], settings: dict) -> Self:
        def read(side: str) -> BaseTokenizer:
            own = {name.partition(".")[2]: content for name, content in files.items() if name.startswith(f"{side}.")}
            return _KINDS[settings[side]["kind"]].from_files(own, settings[side])

        return cls(read("source"), read("target"))

    @classmethod
    def possible_files(cls) -> tuple[str, ...]:
        names = [name for kind in _KINDS.values() for name in kind.possible_files()]
        return tuple(f"{side}.{name}" for side in ("source", "target") for name in names)

    def files(self) -> dict[str, bytes]:
        return {f"{side}.{name}": content for side, own in self.sides.items() for name, content in own.files().items()}

    def settings(self) -> dict:
        return {side: {"kind": own.kind, **own.settings()} for side, own in self.sides.items()}

    def _split(self, texts: list[str], *, target: bool, add_special_tokens: bool) -> list[list[int]]:
        return self.sides["target" if target else "source"]._split(
            texts, target=target, add_special_tokens=add_special_tokens
        )

    def _decode(self, ids: list[int], keep_special: bool) -> str:
        return self.target_side.decode(ids, keep_special_tokens=keep_special)

    def _piece(self, token: int) -> str:
        return self.target_side._piece(token)

    def id_of(self, piece: str) -> int | None:
        return self.target_side.id_of(piece)

    def without_clean_up(self) -> Self:
        changed = copy.copy(self)
        changed.sides = {name: side.without_clean_up() for name, side in self.sides.items()}
        return changed

    def with_tokens(self, reserved: Sequence[str], tags: Sequence[str]) -> Self:
        source, target = self.sides["source"].with_tokens(reserved, tags), self.target_side.with_tokens(reserved, ())
        return self._succeeded_by(type(self)(source, target))

    def with_pieces(self, scores: Mapping[str, float], target: bool) -> Self:
        side = "target" if target else "source"
        return self._succeeded_by(type(self)(**self.sides | {side: self.sides[side].with_pieces(scores, target)}))
