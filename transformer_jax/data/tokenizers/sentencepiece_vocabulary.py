"""The back end of the tokenizers that we train, and helpers that read and edit SentencePiece models."""

import collections
import io
import random
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, Self, get_args

import sentencepiece

from transformer_jax.data.arguments import as_int, as_texts, iterate_texts
from transformer_jax.data.tokenizers.vocabulary import Vocabulary
from transformer_jax.errors import InputError

Algorithm = Literal["bpe", "unigram"]
PieceType = Literal["NORMAL", "CONTROL", "USER_DEFINED"]

FILE_NAME = "tokenizer.model"
_NORMALIZATION = "nfc-single-spaces"
_RESERVED_PIECES = 4 + 256  # Padding, unknown, start and end, and one piece for each byte.
MIN_VOCAB_SIZE = _RESERVED_PIECES + 4
_LONGEST_SAMPLE = 1000  # In characters. SentencePiece would skip a longer line entirely.
_HARD_TO_SPELL = "\U0010fffd\x01\u200b²"
_SPACES = re.compile("[ \t]{2,}|\t")


def normalize(text: str) -> str:
    """NFC, one space for each run of spaces and tabs, and no white space at the ends. Nothing else."""
    return _SPACES.sub(" ", unicodedata.normalize("NFC", text)).strip()


class SentencePieceVocabulary(Vocabulary):
    """One SentencePiece model, which also defines the special ids."""

    kind = "sentencepiece"
    file_names = (FILE_NAME,)

    def __init__(self, files: dict[str, bytes], settings: dict) -> None:
        if settings["normalization"] != _NORMALIZATION:
            raise InputError(f"the tokenizer's normalization, {settings['normalization']!r}, is unknown")
        super().__init__(files, {"normalization": _NORMALIZATION})
        self._processor = processor = sentencepiece.SentencePieceProcessor(model_proto=files[FILE_NAME])
        self.size, self.unknown_id = processor.vocab_size(), processor.unk_id()
        self.pad_id, self.start_id, self.eos_id = processor.pad_id(), processor.bos_id(), processor.eos_id()
        controls = [token for token, is_control in enumerate(processor.is_control([*range(self.size)])) if is_control]
        unused = dict.fromkeys((self.pad_id, processor.unk_id(), self.start_id, *controls))
        self.unused_ids = tuple(token for token in unused if token != self.eos_id)
        if min(self.eos_id, *self.unused_ids) < 0:
            raise InputError("the SentencePiece model needs padding, start and end pieces")
        # A model that was trained elsewhere may lack the byte pieces, or fold and drop characters.
        self.is_lossless = _HARD_TO_SPELL in self.decode(self.encode([_HARD_TO_SPELL])[0])

    @classmethod
    def from_model(cls, model: bytes) -> Self:
        return cls({FILE_NAME: model}, {"normalization": _NORMALIZATION})

    @classmethod
    def from_any_model(cls, model: bytes) -> Self:
        """Adds the special pieces that are missing. By default, SentencePiece makes no piece for padding."""
        sentencepiece.SentencePieceProcessor().LoadFromSerializedProto(model)  # Refuses any other kind of file.
        spec = parse_model(model).trainer_spec
        special = dict.fromkeys((spec.pad_piece, spec.bos_piece, spec.eos_piece), 0.0)
        return cls.from_model(append_pieces(model, special, "CONTROL"))

    @classmethod
    def train(
        cls,
        sentences: Iterable[str],
        vocab_size: int,
        algorithm: Algorithm,
        sample_size: int,
        seed: int,
        reserved: Iterable[str],
    ) -> Self:
        reserved = checked_reserved(reserved)
        vocab_size, seed = as_int(vocab_size, "vocab_size"), as_int(seed, "seed")
        sample_size = as_int(sample_size, "sample_size", least=1)
        if not isinstance(algorithm, str) or algorithm not in get_args(Algorithm):
            raise InputError(f"algorithm must be {' or '.join(get_args(Algorithm))}, not {algorithm!r:.60}")
        if vocab_size < MIN_VOCAB_SIZE + len(reserved):
            raise InputError(
                f"vocab_size must be at least {MIN_VOCAB_SIZE + len(reserved)}, not {vocab_size}: "
                f"{_RESERVED_PIECES + len(reserved)} pieces go to bytes and special tokens"
            )
        sample = [*map(normalize, _reservoir_sample(iterate_texts(sentences, "sentences"), sample_size, seed))]
        if not sample:
            raise InputError("there is no text to train a tokenizer on")
        model = io.BytesIO()
        symbols: dict = {"user_defined_symbols": reserved} if reserved else {}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=_without_rare_characters(sample, vocab_size - len(reserved)),
            model_writer=model,
            model_type=algorithm,
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            byte_fallback=True,
            character_coverage=1.0,
            normalization_rule_name="identity",
            pad_id=0,
            unk_id=1,
            bos_id=2,
            eos_id=3,
            minloglevel=2,
            **symbols,
        )
        return cls.from_model(model.getvalue())

    def encode(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        threads = 1 if len(texts) < 100 else -1
        return self._processor.encode(list(map(normalize, texts)), add_eos=add_special_tokens, num_threads=threads)

    def decode(self, ids: list[int], keep_special_tokens: bool = False) -> str:
        return self._processor.decode(ids)

    def piece(self, token: int) -> str:
        return self._processor.id_to_piece(token)

    def id_of(self, piece: str) -> int | None:
        token = self._processor.piece_to_id(piece)
        return token if self.piece(token) == piece else None

    def normalize(self, text: str) -> str:
        return self._processor.normalize(normalize(text))

    def with_tokens(self, reserved: Sequence[str], special: Sequence[str]) -> Self:
        # No text is ever encoded as a control piece, so no text can change the translation direction.
        model = append_pieces(self.files[FILE_NAME], dict.fromkeys(reserved, 0.0), "USER_DEFINED")
        return self.from_model(append_pieces(model, dict.fromkeys(special, 0.0), "CONTROL"))

    def with_pieces(self, scores: Mapping[str, float]) -> Self:
        return self.from_model(append_pieces(self.files[FILE_NAME], scores))


def checked_reserved(tokens: Iterable[str]) -> list[str]:
    unique = list(dict.fromkeys(unicodedata.normalize("NFC", token) for token in as_texts(tokens, "reserved")))
    for token in unique:
        if not re.fullmatch(r"[^\s▁\0]+", token):
            raise InputError(f"a reserved token must be some text without spaces, not {token!r}")
        if re.fullmatch(r"</?s>|<pad>|<unk>|<0x[0-9A-F]{2}>|>>.+<<", token):
            raise InputError(f"{token} cannot be reserved, because the tokenizer's special tokens have that form")
    return unique


def _reservoir_sample(sentences: Iterable[str], size: int, seed: int) -> list[str]:
    """Gives every sentence that is not blank the same chance, in one pass and bounded memory."""
    generator = random.Random(seed)
    sample: list[str] = []
    for seen, text in enumerate(filter(str.strip, sentences), start=1):
        if seen <= size:
            sample.append(text.lstrip()[:_LONGEST_SAMPLE])
        elif (index := int(generator.random() * seen)) < size:
            sample[index] = text.lstrip()[:_LONGEST_SAMPLE]
    return sample


def _without_rare_characters(sample: list[str], vocab_size: int) -> Iterable[str]:
    """Leaves the rarest characters to the byte pieces when the alphabet would crowd out the merges.

    SentencePiece's `character_coverage` cannot go below 98%, and it fails if the rest does not fit.
    """
    counts: collections.Counter[str] = collections.Counter()
    for text in sample:
        counts.update(text)
    del counts[" "]
    room = (vocab_size - _RESERVED_PIECES) * 3 // 4
    rare = {ord(character): " " for character, _ in counts.most_common()[room:]}
    return (text.translate(rare) if rare else text for text in sample)


def parse_model(content: bytes) -> Any:
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined]


def is_model(content: bytes) -> bool:
    try:
        sentencepiece.SentencePieceProcessor().LoadFromSerializedProto(content)
    except RuntimeError:
        return False
    return True


def is_bpe(model: Any) -> bool:
    return model.trainer_spec.model_type == model.trainer_spec.BPE


def append_pieces(content: bytes, scores: Mapping[str, float], piece_type: PieceType = "NORMAL") -> bytes:
    """Existing pieces keep their ids. In BPE a score is a rank, so the new pieces rank after all others."""
    model = parse_model(content)
    old, last = {entry.piece for entry in model.pieces}, min(entry.score for entry in model.pieces)
    new = [piece for piece in scores if piece not in old]
    # Segmentation may pass over an ordinary piece, so a piece that becomes reserved must change its type.
    entries = model.pieces if piece_type == "USER_DEFINED" else ()
    reserved = [entry for entry in entries if entry.piece in scores and entry.type == entry.NORMAL]
    for entry in reserved:
        entry.type = entry.USER_DEFINED
    for rank, piece in enumerate(new, start=1):
        score = last - rank if is_bpe(model) and piece_type == "NORMAL" else scores[piece]
        model.pieces.add(piece=piece, score=score, type=getattr(model.SentencePiece, piece_type))
    return model.SerializeToString() if new or reserved else content


def bpe_merges(pieces: Iterable[str], vocabulary: Collection[str]) -> list[tuple[str, str]]:
    """SentencePiece stores no merges: it joins any two neighbours that form one of `pieces`, in their order."""
    return [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
