"""Subword pieces, from SentencePiece, that can spell any text."""

import collections
import io
import random
import re
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, Self, get_args

import sentencepiece

from transformer_jax.data.tokenizers import sentencepiece_models
from transformer_jax.data.tokenizers.arguments import as_texts, as_whole_number, each_text
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.data.tokenizers.spelling import survey
from transformer_jax.errors import InputError
from transformer_jax.files import PathLike, local_or_remote, write_whole

Algorithm = Literal["bpe", "unigram"]

FILE_NAME = "tokenizer.model"
NORMALIZATION = "nfc-single-spaces"
_RESERVED_PIECES = 4 + 256  # Padding, unknown, start and end, and one piece for each byte.
MIN_VOCAB_SIZE = _RESERVED_PIECES + 4
_LONGEST_SAMPLE = 1000  # In characters. SentencePiece would skip a longer line whole.
_HARD_TO_SPELL = "\U0010fffd\x01\u200b²"
_SPACES = re.compile("[ \t]{2,}|\t")


def normalize(text: str) -> str:
    """NFC, one space for each run of spaces and tabs, and no white space at the ends. Nothing else."""
    return _SPACES.sub(" ", unicodedata.normalize("NFC", text)).strip()


class Tokenizer(BaseTokenizer):
    """Turns text into ids and back, with one vocabulary for both languages.

    A character without a piece is spelled in bytes, so nothing is ever unknown. Get one from `train`,
    `load` or `transformer_jax.load`.

    Attributes:
        vocab_size: How many ids there are.
        pad_id, start_id, eos_id: What fills rows up, the decoder's first input, and what ends every sentence.
    """

    kind = "sentencepiece"

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.vocab_size = self._pieces.vocab_size()
        self.pad_id = self._pieces.pad_id()
        self.start_id = self._pieces.bos_id()
        self.eos_id = self._pieces.eos_id()
        self.unknown_id = self._pieces.unk_id()
        controls = [
            token for token, is_control in enumerate(self._pieces.is_control([*range(self.vocab_size)])) if is_control
        ]
        unused = dict.fromkeys((self.pad_id, self._pieces.unk_id(), self.start_id, *controls))
        self.unused_ids = tuple(token for token in unused if token != self.eos_id)
        if min(self.eos_id, *self.unused_ids) < 0:
            raise InputError("the SentencePiece model needs padding, start and end pieces")
        # A model that was trained elsewhere may lack the byte pieces, or fold and drop characters.
        self.spells_everything = not survey([_HARD_TO_SPELL], self, target=True).lost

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
        """Learns up to `vocab_size` pieces from a seeded, even sample of at most `sample_size` sentences.

        Each of `reserved`, such as `<br>`, is one piece wherever it stands.
        """
        reserved = checked_reserved(reserved)
        vocab_size, seed = as_whole_number(vocab_size, "vocab_size"), as_whole_number(seed, "seed")
        sample_size = as_whole_number(sample_size, "sample_size", least=1)
        if not isinstance(algorithm, str) or algorithm not in (*get_args(Algorithm), "char", "word"):
            raise InputError(f"algorithm must be {' or '.join(get_args(Algorithm))}, not {algorithm!r:.60}")
        if algorithm == "word":  # type: ignore[comparison-overlap]  # Release 1 took all of SentencePiece's.
            warnings.warn("whole words cannot spell new text; take the algorithm bpe or unigram", stacklevel=2)
        if vocab_size < MIN_VOCAB_SIZE + len(reserved):
            raise InputError(
                f"vocab_size must be at least {MIN_VOCAB_SIZE + len(reserved)}, not {vocab_size}: "
                f"{_RESERVED_PIECES + len(reserved)} pieces go to bytes and special tokens"
            )
        sample = [normalize(text) for text in _reservoir_sample(each_text(sentences, "sentences"), sample_size, seed)]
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
        return cls(model.getvalue())

    @classmethod
    def load(cls, path: PathLike) -> "Tokenizer":
        """Reads any SentencePiece model. If it lacks pieces for padding, start or end, they get new ids."""
        try:
            content = local_or_remote(path).read_bytes()
            sentencepiece.SentencePieceProcessor().LoadFromSerializedProto(content)  # It refuses other files.
            return cls(sentencepiece_models.with_special_pieces(content))
        except (OSError, RuntimeError, InputError) as error:
            raise InputError(f"cannot read {path} as a tokenizer: {error}") from error

    def save(self, path: PathLike) -> None:
        """Writes the SentencePiece model."""
        if (file := local_or_remote(path)).is_dir():
            raise InputError(f"{path} is a folder; name a file, such as {FILE_NAME}")
        if self.source_prefix or self.languages.sources or self.languages.targets:
            warnings.warn("the file holds no source prefix or languages; transformer_jax.save keeps them", stacklevel=2)
        write_whole(file, self._model, follow_link=True)

    @classmethod
    def from_files(cls, files: dict[str, bytes], settings: dict) -> "Tokenizer":
        if settings["normalization"] != NORMALIZATION:
            raise InputError(f"the tokenizer's normalization, {settings['normalization']!r}, is unknown")
        return cls(files[FILE_NAME])

    @classmethod
    def possible_files(cls) -> tuple[str, ...]:
        return (FILE_NAME,)

    def files(self) -> dict[str, bytes]:
        return {FILE_NAME: self._model}

    def settings(self) -> dict:
        return {"normalization": NORMALIZATION}

    def _split(self, texts: list[str], *, target: bool, add_special_tokens: bool) -> list[list[int]]:
        threads = 1 if len(texts) < 100 else -1
        return self._pieces.encode([normalize(text) for text in texts], add_eos=add_special_tokens, num_threads=threads)

    def _decode(self, ids: list[int], keep_special: bool) -> str:
        return self._pieces.decode(ids)

    def _piece(self, token: int) -> str:
        return self._pieces.id_to_piece(token)

    def id_of(self, piece: str) -> int | None:
        token = self._pieces.piece_to_id(piece)
        return token if self._piece(token) == piece else None

    def normalized(self, text: str, target: bool) -> str:
        return self._pieces.normalize(normalize(text))

    def with_tokens(self, reserved: Sequence[str], tags: Sequence[str]) -> Self:
        # No text spells a control piece, so none can change the direction.
        model = sentencepiece_models.with_pieces(self._model, dict.fromkeys(reserved, 0.0), "USER_DEFINED")
        model = sentencepiece_models.with_pieces(model, dict.fromkeys(tags, 0.0), "CONTROL")
        return self._succeeded_by(type(self)(model))

    def with_pieces(self, scores: Mapping[str, float], target: bool) -> Self:
        return self._succeeded_by(type(self)(sentencepiece_models.with_pieces(self._model, scores)))


def checked_reserved(tokens: Iterable[str]) -> list[str]:
    found = list(dict.fromkeys(unicodedata.normalize("NFC", token) for token in as_texts(tokens, "reserved")))
    for token in found:
        if not re.fullmatch(r"[^\s▁\0]+", token):
            raise InputError(f"a reserved token must be some text without spaces, not {token!r}")
        if re.fullmatch(r"</?s>|<pad>|<unk>|<0x[0-9A-F]{2}>|>>.+<<", token):
            raise InputError(f"{token} cannot be reserved, for the tokenizer's own tokens are written so")
    return found


def _reservoir_sample(sentences: Iterable[str], size: int, seed: int) -> list[str]:
    """Gives every sentence that is not blank the same chance, in one pass and bounded memory."""
    generator = random.Random(seed)
    sample: list[str] = []
    for seen, text in enumerate(filter(str.strip, sentences), start=1):
        if seen <= size:
            sample.append(text.lstrip()[:_LONGEST_SAMPLE])
        elif (slot := int(generator.random() * seen)) < size:
            sample[slot] = text.lstrip()[:_LONGEST_SAMPLE]
    return sample


def _without_rare_characters(sample: list[str], vocab_size: int) -> Iterable[str]:
    """Leaves the rarest characters to the byte pieces when the alphabet would crowd out the merges.

    SentencePiece's own `character_coverage` cannot go below 98%, and it fails if the rest does not fit.
    """
    counts: collections.Counter[str] = collections.Counter()
    for text in sample:
        counts.update(text)
    del counts[" "]
    room = (vocab_size - _RESERVED_PIECES) * 3 // 4
    rare = {ord(character): " " for character, _ in counts.most_common()[room:]}
    return (text.translate(rare) if rare else text for text in sample)
