"""The `tokenizer.json` of the tokenizers library, which most pretrained models have."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

from transformer_jax.data.tokenizers.extension import NotExtensible
from transformer_jax.data.tokenizers.pretrained import AddedTokens, Pretrained, added_token
from transformer_jax.data.tokenizers.sentencepiece_models import merges

NAME = "tokenizer.json"


class JsonTokenizer(Pretrained):
    kind = "tokenizers"
    file_names = (NAME,)

    def _read_files(self, declared: AddedTokens) -> AddedTokens:
        import tokenizers

        self._tokenizer = tokenizers.Tokenizer.from_buffer(self._files[NAME])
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
        self._cleans_up_spaces &= not isinstance(self._tokenizer.model, tokenizers.models.BPE)  # As in transformers.
        if isinstance(self._tokenizer.model, tokenizers.models.Unigram):  # It has no attribute for this.
            self.unknown_id = json.loads(self._files[NAME])["model"].get("unk_id")
        elif unknown := self._tokenizer.model.unk_token:
            self.unknown_id = self._tokenizer.token_to_id(unknown)
        return lacking

    def _split(self, texts: list[str], *, target: bool, add_special_tokens: bool) -> list[list[int]]:
        return [
            encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        ]

    def _decode(self, ids: list[int], keep_special: bool) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=not keep_special)

    def _piece(self, token: int) -> str:
        return self._tokenizer.id_to_token(token) or f"<unused_{token}>"

    def id_of(self, piece: str) -> int | None:
        return self._tokenizer.token_to_id(piece)

    def normalized(self, text: str, target: bool) -> str:
        normalizer = self._tokenizer.normalizer
        return normalizer.normalize_str(text) if normalizer else text

    def lacks(self, character: str) -> bool:
        return not self._is_byte_level and super().lacks(character)

    def with_tokens(self, reserved: Sequence[str], tags: Sequence[str]) -> Self:
        import tokenizers

        changed = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        new = [added_token(text, special=False) for text in reserved] + [added_token(tag) for tag in tags]
        changed.add_tokens([tokenizers.AddedToken(**fields) for fields in new])
        return self._remade({NAME: changed.to_str().encode()}, {})

    def with_pieces(self, scores: Mapping[str, float], target: bool) -> Self:
        whole = json.loads(self._tokenizer.to_str())
        model = whole["model"]
        # Added tokens count from the end of the model's own pieces, so they join those, to keep their ids.
        new = {self._piece(token): 0.0 for token in range(len(model["vocab"]), self._all_ids)}
        new |= (learned := {piece: score for piece, score in scores.items() if self.id_of(piece) is None})
        if model["type"] == "Unigram":
            model["vocab"] += new.items()
        elif model["type"] == "BPE" and not (model["continuing_subword_prefix"] or model["end_of_word_suffix"]):
            model["vocab"] |= {piece: token for token, piece in enumerate(new, start=len(model["vocab"]))}
            model["merges"] += merges(learned, model["vocab"])
        else:
            raise NotExtensible(f"tokenizer.extend cannot add characters to this {model['type']} tokenizer")
        return self._remade({NAME: json.dumps(whole, ensure_ascii=False).encode()}, {})

    @functools.cached_property
    def _is_byte_level(self) -> bool:
        # It spells every character, in pieces for its bytes.
        steps: Any = self._tokenizer.pre_tokenizer
        return steps is not None and b'"ByteLevel"' in steps.__getstate__()
