"""Reading a SentencePiece model's pieces, and appending to them. Old pieces keep their ids."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal

import sentencepiece

SPACE = "▁"
Kind = Literal["NORMAL", "CONTROL", "USER_DEFINED"]


def parse(content: bytes) -> Any:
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


def with_pieces(content: bytes, scores: Mapping[str, float], kind: Kind = "NORMAL") -> bytes:
    """Those that it has keep their ids. In BPE, a score is a rank, so the new ones come after all others."""
    model = parse(content)
    old, last = {entry.piece for entry in model.pieces}, min(entry.score for entry in model.pieces)
    new = [piece for piece in scores if piece not in old]
    # An ordinary piece can be passed over for others, which one that is reserved must never be.
    entries = model.pieces if kind == "USER_DEFINED" else ()
    reserved = [entry for entry in entries if entry.piece in scores and entry.type == entry.NORMAL]
    for entry in reserved:
        entry.type = entry.USER_DEFINED
    for rank, piece in enumerate(new, start=1):
        score = last - rank if is_bpe(model) and kind == "NORMAL" else scores[piece]
        model.pieces.add(piece=piece, score=score, type=getattr(model.SentencePiece, kind))
    return model.SerializeToString() if new or reserved else content


def with_special_pieces(content: bytes) -> bytes:
    """With the pieces for padding, start and end. By default, SentencePiece makes none for padding."""
    spec = parse(content).trainer_spec
    return with_pieces(content, dict.fromkeys((spec.pad_piece, spec.bos_piece, spec.eos_piece), 0.0), "CONTROL")


def merges(pieces: Iterable[str], vocabulary: Collection[str]) -> list[tuple[str, str]]:
    """SentencePiece stores no merges: it joins any two neighbours that make one of `pieces`, the first one first."""
    return [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
