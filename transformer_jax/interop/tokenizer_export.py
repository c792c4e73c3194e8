"""Each kind of tokenizer as the files and the class that transformers reads for an encoder-decoder."""

import json
from collections.abc import Callable

from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.data.tokenizers.piece_tables import TABLE
from transformer_jax.interop import tokenizer_json
from transformer_jax.interop.tokenizer_import import FAIRSEQ_MODEL, TARGET_VOCABULARY
from transformer_jax.model.config import TransformerConfig

Files = dict[str, bytes | dict]  # By name. A dict is JSON, and that of `config.json` joins the family's settings.
Written = tuple[Files, dict]  # With entries of `tokenizer_config.json`.

JSON_CLASS = {"tokenizer_class": "PreTrainedTokenizerFast"}
_MARIAN_CLASS = {"tokenizer_class": "MarianTokenizer"}


def their_tokenizer(tokenizer: BaseTokenizer, config: TransformerConfig) -> Written:
    return _WRITERS[tokenizer.kind](tokenizer, config)


def vocabulary(tokenizer: BaseTokenizer, size: int) -> list[str]:
    """Every id's piece. A table may have more rows than its tokenizer has pieces."""
    return tokenizer.pieces(range(tokenizer.vocab_size)) + [f"<unused_{i}>" for i in range(tokenizer.vocab_size, size)]


def _as_marian(tokenizer: BaseTokenizer, config: TransformerConfig) -> Written:
    def model(side: BaseTokenizer) -> bytes:
        return next(content for name, content in side.files().items() if name.endswith(".model"))

    def table(side: BaseTokenizer, rows: int) -> dict:
        return {piece: token for token, piece in enumerate(vocabulary(side, rows))}

    source, target = tokenizer.source_side, tokenizer.target_side
    files: Files = {
        "source.spm": model(source),
        "target.spm": model(target),
        TABLE: table(source, config.src_vocab_size),
    }
    if source is target:
        return files, _MARIAN_CLASS
    return files | {TARGET_VOCABULARY: table(target, config.tgt_vocab_size)}, _MARIAN_CLASS | {"separate_vocabs": True}


def _as_m2m_100(tokenizer: BaseTokenizer, config: TransformerConfig) -> Written:
    """Their class takes the languages' ids to follow the table, which is no longer so once that is extended."""
    files, tags = tokenizer.files(), tokenizer.languages.tags
    if tags and tokenizer.id_of(tags[0]) == len(json.loads(files[TABLE])):
        codes = "wmt21" if tags[0] == "__en__" else "m2m100"
        return dict(files), {"tokenizer_class": "M2M100Tokenizer", "language_codes": codes}
    pieces, added = vocabulary(tokenizer, 0), tokenizer.settings().get("added_tokens", {}).values()
    source = tokenizer.languages.default("source")
    before = [tokenizer.languages.tag.format(source)] if source else []
    converted = tokenizer_json.from_published(files[FAIRSEQ_MODEL], pieces, added, before)
    return {tokenizer_json.NAME: converted}, JSON_CLASS


_WRITERS: dict[str, Callable[[BaseTokenizer, TransformerConfig], Written]] = {
    "sentencepiece": _as_marian,
    "separate": _as_marian,
    "marian": lambda tokenizer, _: (dict(tokenizer.files()), _MARIAN_CLASS),
    "piece_table": _as_m2m_100,
    "tokenizers": lambda tokenizer, _: (dict(tokenizer.files()), JSON_CLASS),
    "bytes": lambda *_: ({}, {"tokenizer_class": "ByT5Tokenizer", "extra_ids": 0}),
}
