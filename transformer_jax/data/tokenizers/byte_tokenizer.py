"""ByT5's tokenizer, which has no file: three special ids, an id for each byte, and added tokens."""

import re
from collections.abc import Sequence
from typing import Self

from transformer_jax.data.tokenizers.pretrained import AddedTokens, Pretrained, added_token

_SPECIAL = ("<pad>", "</s>", "<unk>")
FIRST_ADDED = len(_SPECIAL) + 256


class ByteTokenizer(Pretrained):
    """As in transformers, a byte's piece is the character of that number. "</s>" in a text stays text."""

    kind = "bytes"
    file_names = ()
    unknown_id = _SPECIAL.index("<unk>")

    def _read_files(self, declared: AddedTokens) -> AddedTokens:
        added = {token: fields for token, fields in declared.items() if token >= FIRST_ADDED}
        self._added = dict(enumerate(map(added_token, _SPECIAL))) | added
        self._ids = {fields["content"]: token for token, fields in added.items()}
        self._around_added = re.compile(f"({'|'.join(map(re.escape, sorted(self._ids, key=len, reverse=True)))})")
        self.vocab_size = max(added, default=FIRST_ADDED - 1) + 1
        return added

    def _split(self, texts: list[str], *, target: bool, add_special_tokens: bool) -> list[list[int]]:
        def ids(part: str) -> list[int]:
            return [self._ids[part]] if part in self._ids else [byte + len(_SPECIAL) for byte in part.encode()]

        rows = (self._around_added.split(text) if self._ids else [text] for text in texts)
        return [[token for part in parts for token in ids(part)] + [self.eos_id] * add_special_tokens for parts in rows]

    def _decode(self, ids: list[int], keep_special: bool) -> str:
        kept = (token for token in ids if keep_special or token not in self.special_ids)
        parts = (self._piece(token).encode("utf-8" if token in self._added else "latin-1") for token in kept)
        return b"".join(parts).decode(errors="ignore")

    def _piece(self, token: int) -> str:
        if token in self._added:
            return self._added[token]["content"]
        return chr(token - len(_SPECIAL)) if token < FIRST_ADDED else f"<unused_{token}>"

    def id_of(self, piece: str) -> int | None:
        return self._ids.get(piece)

    def lacks(self, character: str) -> bool:
        return False

    def with_tokens(self, reserved: Sequence[str], tags: Sequence[str]) -> Self:
        return self._remade({}, self._added_with(reserved, tags))
