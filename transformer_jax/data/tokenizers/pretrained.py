"""The vocabulary back ends of pretrained models: `tokenizer.json`, SentencePiece with `vocab.json`, and bytes."""

import abc
import copy
import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import sentencepiece

from transformer_jax.data.tokenizers.sentencepiece_vocabulary import append_pieces, bpe_merges, is_model, parse_model
from transformer_jax.data.tokenizers.vocabulary import SPACE, NotExtensible, Vocabulary

TOKENIZER_JSON, VOCAB_JSON, FAIRSEQ_MODEL = "tokenizer.json", "vocab.json", "sentencepiece.bpe.model"
T5_MODEL = "spiece.model"  # Never used here, but kept for CTranslate2's users.

# The tokens that are matched in a text before it is segmented, such as <mask>, by id. Each has the fields of the
# tokenizers library's `AddedToken`.
AddedTokens = dict[int, dict]


def added_token(content: str, special: bool = True) -> dict:
    return {"content": content, "special": special, "normalized": False}


class PretrainedVocabulary(Vocabulary):
    """Its special ids come from the model's generation settings, not from its files. So may some added tokens.

    Attributes:
        added_tokens: All of them, whether they come from the files or from the settings.
    """

    required_files: ClassVar[tuple[str, ...]]
    added_tokens: AddedTokens

    def __init_subclass__(cls) -> None:
        cls.file_names = (*cls.required_files, T5_MODEL)

    def __init__(self, files: dict[str, bytes], settings: dict) -> None:
        # Nothing else parses T5's file, and a link in its place would carry any file into the next saved model.
        files = {name: content for name, content in files.items() if name != T5_MODEL or is_model(content)}
        self.pad_id, self.start_id, self.eos_id = settings["pad_id"], settings["start_id"], settings["eos_id"]
        self.unused_ids, self.forced_ids = tuple(settings["unused_ids"]), tuple(settings["forced_ids"])
        ids = {name: settings[name] for name in ("pad_id", "start_id", "eos_id", "unused_ids", "forced_ids")}
        super().__init__(files, ids)
        if template := settings.get("chat_template"):  # It is never run here, but an export needs it.
            self.settings["chat_template"] = template
        declared = {int(token): fields for token, fields in settings.get("added_tokens", {}).items()}
        if extra := self._load(dict(sorted(declared.items()))):
            self.settings["added_tokens"] = {str(token): fields for token, fields in extra.items()}
        self.special_ids = frozenset(token for token, fields in self.added_tokens.items() if fields.get("special"))

    @abc.abstractmethod
    def _load(self, declared: AddedTokens) -> AddedTokens:
        """Reads the files, and returns the `declared` tokens that the files alone do not define."""

    def _rebuilt(self, files: dict[str, bytes], added_tokens: AddedTokens) -> Self:
        return type(self)(files, self.settings | {"added_tokens": added_tokens})

    def _declared_with(self, reserved: Sequence[str], special: Sequence[str]) -> AddedTokens:
        """The added tokens of the settings, and these new tokens."""
        declared = {int(token): fields for token, fields in self.settings.get("added_tokens", {}).items()}
        new_ids = itertools.count(self.size)
        for text in (*reserved, *special):
            token = self.id_of(text)
            declared.setdefault(next(new_ids) if token is None else token, added_token(text, text in special))
        return declared


class JsonVocabulary(PretrainedVocabulary):
    """The `tokenizer.json` of the tokenizers library, which most pretrained models have."""

    kind = "tokenizers"
    required_files = (TOKENIZER_JSON,)

    def _load(self, declared: AddedTokens) -> AddedTokens:
        import tokenizers

        self._tokenizer = tokenizer = tokenizers.Tokenizer.from_buffer(self.files[TOKENIZER_JSON])
        tokenizer.no_padding()
        tokenizer.no_truncation()
        in_file = {added.content for added in tokenizer.get_added_tokens_decoder().values()}
        extra = {token: fields for token, fields in declared.items() if fields["content"] not in in_file}
        tokenizer.add_tokens([tokenizers.AddedToken(**fields) for fields in extra.values()])
        self.added_tokens = {
            token: {"content": added.content, "special": added.special}
            for token, added in tokenizer.get_added_tokens_decoder().items()
        }
        self.size, self.is_bpe = tokenizer.get_vocab_size(), isinstance(tokenizer.model, tokenizers.models.BPE)
        if isinstance(tokenizer.model, tokenizers.models.Unigram):  # It has no attribute for the unknown token.
            self.unknown_id = json.loads(self.files[TOKENIZER_JSON])["model"].get("unk_id")
        elif unknown := tokenizer.model.unk_token:
            self.unknown_id = tokenizer.token_to_id(unknown)
        return extra

    def encode(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        return [row.ids for row in self._tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)]

    def decode(self, ids: list[int], keep_special_tokens: bool = False) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=not keep_special_tokens)

    def piece(self, token: int) -> str:
        piece = self._tokenizer.id_to_token(token)  # CTranslate2 knows a multilingual Whisper by its empty piece.
        return f"<unused_{token}>" if piece is None else piece

    def id_of(self, piece: str) -> int | None:
        return self._tokenizer.token_to_id(piece)

    def normalize(self, text: str) -> str:
        normalizer = self._tokenizer.normalizer
        return normalizer.normalize_str(text) if normalizer else text

    def lacks(self, character: str) -> bool:
        return not self._is_byte_level and super().lacks(character)

    @functools.cached_property
    def _is_byte_level(self) -> bool:
        steps: Any = self._tokenizer.pre_tokenizer
        return steps is not None and b'"ByteLevel"' in steps.__getstate__()

    def with_tokens(self, reserved: Sequence[str], special: Sequence[str]) -> Self:
        import tokenizers

        changed = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        new = [added_token(text, special=False) for text in reserved] + [added_token(text) for text in special]
        changed.add_tokens([tokenizers.AddedToken(**fields) for fields in new])
        return self._rebuilt({TOKENIZER_JSON: changed.to_str().encode()}, {})

    def with_pieces(self, scores: Mapping[str, float]) -> Self:
        content = json.loads(self._tokenizer.to_str())
        model = content["model"]
        # The ids of added tokens follow the model's pieces. To keep their ids, they become pieces too.
        new = {self.piece(token): 0.0 for token in range(len(model["vocab"]), self.size)}
        new |= (learned := {piece: score for piece, score in scores.items() if self.id_of(piece) is None})
        if model["type"] == "Unigram":
            model["vocab"] += new.items()
        elif model["type"] == "BPE" and not (model["continuing_subword_prefix"] or model["end_of_word_suffix"]):
            model["vocab"] |= {piece: token for token, piece in enumerate(new, start=len(model["vocab"]))}
            model["merges"] += bpe_merges(learned, model["vocab"])
        else:
            raise NotExtensible(f"tokenizer.extend cannot add characters to this {model['type']} tokenizer")
        return self._rebuilt({TOKENIZER_JSON: json.dumps(content, ensure_ascii=False).encode()}, {})


class MappedVocabulary(PretrainedVocabulary):
    """SentencePiece segments the text, and `vocab.json` maps each piece to its id, as in M2M100."""

    kind = "piece_table"
    required_files: ClassVar[tuple[str, ...]] = (FAIRSEQ_MODEL, VOCAB_JSON)
    unknown_id: int
    _model_name = FAIRSEQ_MODEL

    def _load(self, declared: AddedTokens) -> AddedTokens:
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=self.files[self._model_name])
        self._ids: dict[str, int] = json.loads(self.files[VOCAB_JSON])
        self.unknown_id = self._ids["<unk>"]
        # "</s>" in a text stays text, as it does with SentencePiece alone.
        controls = (self.pad_id, self.start_id, self.eos_id, self.unknown_id, self._ids.get("<s>"))
        self.added_tokens = {token: fields for token, fields in declared.items() if token not in controls}
        self._ids |= {fields["content"]: token for token, fields in self.added_tokens.items()}
        self._pieces = {token: piece for piece, token in self._ids.items()}
        self.size = max(self._pieces) + 1
        patterns = [
            ("(?<![^ ]){}(?![^ ])" if fields.get("single_word") else "{}").format(re.escape(fields["content"]))
            for fields in sorted(self.added_tokens.values(), key=lambda fields: -len(fields["content"]))
        ]
        self._added_pattern = re.compile(f"({'|'.join(patterns)})")
        return self.added_tokens

    def encode(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        split = [self._split(text) for text in texts]
        plain = [part for parts in split for part, is_token in parts if not is_token]
        segmented, end = iter(self._processor.encode(plain, out_type=str)), [self.eos_id] * add_special_tokens
        rows = [[p for part, is_token in parts for p in ([part] if is_token else next(segmented))] for parts in split]
        return [[self._ids.get(piece, self.unknown_id) for piece in row] + end for row in rows]

    def _split(self, text: str) -> list[tuple[str, bool]]:
        """The parts of the text, each with whether it is one token."""
        parts = self._added_pattern.split(text) if self.added_tokens else [text]
        return [(part, index % 2 == 1) for index, part in enumerate(parts)]

    def decode(self, ids: list[int], keep_special_tokens: bool = False) -> str:
        skipped = {self.pad_id, self.start_id, self.eos_id}
        if not keep_special_tokens:
            skipped |= {self.unknown_id, *self.special_ids}
        # SentencePiece would write "⁇" for "<unk>", but copies a piece that it does not know.
        pieces = ["▁<unk>" if token == self.unknown_id else self.piece(token) for token in ids if token not in skipped]
        # A piece that only the source side knows comes back with its space marker.
        return self._processor.decode_pieces(pieces).replace(SPACE, " ").strip() if pieces else ""

    def piece(self, token: int) -> str:
        return self._pieces.get(token, "<unk>")

    def id_of(self, piece: str) -> int | None:
        return self._ids.get(piece)

    def normalize(self, text: str) -> str:
        return self._processor.normalize(text)

    def with_tokens(self, reserved: Sequence[str], special: Sequence[str]) -> Self:
        files = self.files | {VOCAB_JSON: self._mapping_with([*reserved, *special])}
        return self._rebuilt(files, self._declared_with(reserved, special))

    def with_pieces(self, scores: Mapping[str, float]) -> Self:
        model, alphabet = append_pieces(self.files[self._model_name], scores), {SPACE, *"".join(scores)}
        # The mapping may also lack pieces that the SentencePiece model has always had.
        entries = parse_model(model).pieces
        usable = [entry.piece for entry in entries if entry.type == entry.NORMAL and alphabet.issuperset(entry.piece)]
        files = self.files | {self._model_name: model, VOCAB_JSON: self._mapping_with(usable)}
        return self._rebuilt(files, self.added_tokens)

    def _mapping_with(self, pieces: Sequence[str]) -> bytes:
        new = enumerate((piece for piece in pieces if piece not in self._ids), start=self.size)
        mapping = json.loads(self.files[VOCAB_JSON]) | {piece: token for token, piece in new}
        return json.dumps(mapping, ensure_ascii=False).encode()


class MarianVocabulary(MappedVocabulary):
    """Each side has its SentencePiece model, and both share the ids. A leading tag such as `>>de<<` is one token."""

    kind = "marian"
    required_files = ("source.spm", "target.spm", VOCAB_JSON)
    _model_name = "target.spm"

    @property
    def for_sources(self) -> Self:
        source = copy.copy(self)
        source._model_name = "source.spm"
        source._processor = sentencepiece.SentencePieceProcessor(model_proto=self.files["source.spm"])
        return source

    def _split(self, text: str) -> list[tuple[str, bool]]:
        parts = []
        for part, is_token in super()._split(text):
            if not is_token and part.startswith(">>") and "<<" in part:
                code, end, rest = part.partition("<<")
                parts += [(code + end, True), (rest, False)]
            else:
                parts.append((part, is_token))
        return parts


class ByteVocabulary(PretrainedVocabulary):
    """ByT5's, which has no file: three special ids, an id for each byte, and added tokens.

    As in transformers, a byte's piece is the character with that code point. "</s>" in a text stays text.
    """

    kind = "bytes"
    required_files = ()
    _SPECIAL = ("<pad>", "</s>", "<unk>")
    FIRST_ADDED = len(_SPECIAL) + 256
    unknown_id = _SPECIAL.index("<unk>")

    def _load(self, declared: AddedTokens) -> AddedTokens:
        extra = {token: fields for token, fields in declared.items() if token >= self.FIRST_ADDED}
        self.added_tokens = dict(enumerate(map(added_token, self._SPECIAL))) | extra
        self._ids = {fields["content"]: token for token, fields in extra.items()}
        self._added_pattern = re.compile(f"({'|'.join(map(re.escape, sorted(self._ids, key=len, reverse=True)))})")
        self.size = max(extra, default=self.FIRST_ADDED - 1) + 1
        return extra

    def encode(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        def ids(part: str) -> list[int]:
            return [self._ids[part]] if part in self._ids else [byte + len(self._SPECIAL) for byte in part.encode()]

        rows = (self._added_pattern.split(text) if self._ids else [text] for text in texts)
        return [[token for part in parts for token in ids(part)] + [self.eos_id] * add_special_tokens for parts in rows]

    def decode(self, ids: list[int], keep_special_tokens: bool = False) -> str:
        kept = (token for token in ids if keep_special_tokens or token not in self.special_ids)
        parts = (self.piece(token).encode("utf-8" if token in self.added_tokens else "latin-1") for token in kept)
        return b"".join(parts).decode(errors="ignore")

    def piece(self, token: int) -> str:
        if token in self.added_tokens:
            return self.added_tokens[token]["content"]
        return chr(token - len(self._SPECIAL)) if token < self.FIRST_ADDED else f"<unused_{token}>"

    def id_of(self, piece: str) -> int | None:
        return self._ids.get(piece)

    def lacks(self, character: str) -> bool:
        return False

    def with_tokens(self, reserved: Sequence[str], special: Sequence[str]) -> Self:
        return self._rebuilt({}, self._declared_with(reserved, special))
