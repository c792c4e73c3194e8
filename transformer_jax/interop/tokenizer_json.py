"""Converting a SentencePiece model or a byte-level BPE to the `tokenizer.json` of the tokenizers library."""

import json
import re
import sys
from collections.abc import Iterable, Sequence

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from transformer_jax.data.tokenizers.pretrained import TOKENIZER_JSON
from transformer_jax.data.tokenizers.sentencepiece_vocabulary import FILE_NAME, bpe_merges, is_bpe, parse_model
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.data.tokenizers.vocabulary import SPACE
from transformer_jax.errors import InputError

# Spaces, a ligature, an accent that NFC joins, characters without a piece, and what looks like a special piece.
_HARD_TEXTS = ("", " A  dog,\tand a cat. ", "\ufb01ne e\u0301\u00a0\U0001f9a9 \u732b\n1", "a<s>b </s> <0x41>")


def serialize(tokenizer: Tokenizer, before: Sequence[int], after: Sequence[int]) -> bytes:
    """`before` and `after` are the special ids that the result puts around a text."""
    files = tokenizer.files()
    if TOKENIZER_JSON in files:
        result = tokenizers.Tokenizer.from_buffer(files[TOKENIZER_JSON])
    elif FILE_NAME in files:
        result = _from_sentencepiece(files[FILE_NAME])
        _check_same_ids(result, tokenizer)
    else:
        raise InputError(f"this tokenizer cannot be written as {TOKENIZER_JSON}; train with another tokenizer")
    # The template calls the special tokens by number, because it would misread a piece that has a colon or a space.
    special = [
        {"id": f"#{token}", "ids": [token], "tokens": tokenizer.pieces([token])} for token in sorted({*before, *after})
    ]
    first, second = ([*(f"#{t}" for t in before), text, *(f"#{t}" for t in after)] for text in ("$A", "$B"))
    result.post_processor = processors.TemplateProcessing(first, first + second, special)
    return result.to_str().encode()


def from_published(content: bytes, pieces: list[str], added: Iterable[dict], before: Sequence[str] = ()) -> bytes:
    """A pretrained model's SentencePiece model, with `pieces` in the order of their ids.

    As in transformers, its byte pieces are not used.
    """
    model = parse_model(content)
    scores = {entry.piece: entry.score for entry in model.pieces}
    ids = {piece: token for token, piece in enumerate(pieces)}
    if is_bpe(model):
        merges = _merges({piece: score for piece, score in scores.items() if piece in ids})
        result = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True))
    else:
        result = tokenizers.Tokenizer(
            models.Unigram([(piece, scores.get(piece, 0.0)) for piece in pieces], ids["<unk>"])
        )
    if rules := model.normalizer_spec.precompiled_charsmap:
        result.normalizer = normalizers.Precompiled(rules)
    result.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    result.decoder = decoders.Metaspace()
    result.add_special_tokens([piece for piece in ("<s>", "<pad>", "</s>", "<unk>") if piece in ids])
    result.add_tokens([tokenizers.AddedToken(**fields) for fields in added])
    special = [(piece, ids[piece]) for piece in (*before, "</s>")]
    result.post_processor = processors.TemplateProcessing([*before, "$A", "</s>"], special_tokens=special)
    return result.to_str().encode()


def from_byte_level_bpe(vocabulary: bytes, merges: bytes, end_token: str) -> bytes:
    """From the contents of `vocab.json` and `merges.txt`."""
    pairs = re.findall(r"^(?!#version)(\S+) (\S+)\r?$", merges.decode(), re.MULTILINE | re.ASCII)
    try:
        result = tokenizers.Tokenizer(models.BPE(json.loads(vocabulary), pairs))
    except Exception as error:  # The tokenizers library raises the base type.
        raise InputError(f"cannot read vocab.json and merges.txt: {error}") from error
    result.pre_tokenizer, result.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    result.add_special_tokens([end_token])
    return result.to_str().encode()


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    return bpe_merges(sorted(scores, key=lambda piece: -scores[piece]), scores)


def _from_sentencepiece(content: bytes) -> tokenizers.Tokenizer:
    model = parse_model(content)
    kinds = model.SentencePiece
    special = [entry.piece for entry in model.pieces if entry.type in (kinds.CONTROL, kinds.UNKNOWN)]
    reserved = [entry.piece for entry in model.pieces if entry.type == kinds.USER_DEFINED]
    unknown = next(token for token, entry in enumerate(model.pieces) if entry.type == kinds.UNKNOWN)
    byte_fallback = model.trainer_spec.byte_fallback
    if is_bpe(model):
        ids = {entry.piece: token for token, entry in enumerate(model.pieces)}
        merges = _merges({entry.piece: entry.score for entry in model.pieces if entry.type == kinds.NORMAL})
        options = {"unk_token": model.pieces[unknown].piece, "fuse_unk": True, "ignore_merges": bool(reserved)}
        result = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=byte_fallback, **options))
    else:
        scores = [(entry.piece, entry.score) for entry in model.pieces]
        result = tokenizers.Tokenizer(models.Unigram(scores, unknown, byte_fallback))
    result.normalizer = _normalizer()
    # SentencePiece never takes a special or a byte piece from text that spells it, so such text is cut in two.
    spelled = "|".join([*(re.escape(piece[:-1]) for piece in special), "<0x[0-9A-F][0-9A-F]"])
    cuts = [pre_tokenizers.Split(Regex(f"(?<={spelled})>"), "merged_with_next")]
    if reserved:
        longest_first = "|".join(map(re.escape, sorted(reserved, key=len, reverse=True)))
        cuts.insert(0, pre_tokenizers.Split(Regex(longest_first), "isolated"))
    result.pre_tokenizer = pre_tokenizers.Sequence(cuts)
    without_first_spaces = decoders.Replace(Regex(r"\A +"), "")
    result.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), without_first_spaces]
    )
    result.add_special_tokens(special)
    return result


def _normalizer() -> normalizers.Normalizer:
    """Our `normalize`, and then SentencePiece's marks for spaces."""
    white = "".join(f"\\x{{{code:x}}}" for code in range(sys.maxunicode) if chr(code).isspace())
    return normalizers.Sequence(
        [
            normalizers.NFC(),
            normalizers.Replace(Regex(rf"\A[{white}]+|[{white}]+\z"), ""),
            normalizers.Replace(Regex("[ \t]+"), SPACE),
            normalizers.Prepend(SPACE),
            normalizers.Replace(Regex(rf"{SPACE}+\z"), ""),
        ]
    )


def _check_same_ids(converted: tokenizers.Tokenizer, tokenizer: Tokenizer) -> None:
    """A SentencePiece model that was trained elsewhere may have rules that the conversion lacks."""
    texts = [*_HARD_TEXTS, *(piece.replace(SPACE, " ") for piece in tokenizer.pieces(range(tokenizer.vocab_size)))]
    converted.encode_special_tokens = True
    for text, ids in zip(texts, tokenizer.encode_plain(texts), strict=True):
        # Equal scores may put the same pieces in another order.
        if sorted(converted.encode(text).ids) != sorted(ids):
            raise InputError(
                f"as {TOKENIZER_JSON}, this SentencePiece model would split {text!r} differently; "
                "train with a tokenizer from Tokenizer.train, or with a pretrained model's"
            )
