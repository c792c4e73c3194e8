"""Reading the tokenizer of a folder of transformers."""

import json
from collections.abc import Iterable

from transformer_jax.checkpoints.tensor_files import read_json
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.data.tokenizers.json_tokenizer import JsonTokenizer
from transformer_jax.data.tokenizers.piece_tables import TABLE, MarianTokenizer, TableTokenizer
from transformer_jax.data.tokenizers.pretrained import SPIECE, Pretrained, added_token
from transformer_jax.data.tokenizers.separate import SeparateTokenizers
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, read_bytes
from transformer_jax.interop import added_tokens

CONFIG, TARGET_VOCABULARY = "tokenizer_config.json", "target_vocab.json"
FAIRSEQ_MODEL = TableTokenizer.file_names[0]
FILE_NAMES = (
    *JsonTokenizer.file_names, *MarianTokenizer.file_names, TARGET_VOCABULARY, SPIECE, FAIRSEQ_MODEL,
    *added_tokens.FILE_NAMES,
)  # fmt: skip


class TokenizerFolder:
    """`settings` are those of `tokenizer_config.json`. `config.json` may name the class in its place."""

    def __init__(self, path: AnyPath, config: dict, special_ids: dict) -> None:
        self.path, self.special_ids = path, special_ids
        self.settings = read_json(path / CONFIG) if self.has(CONFIG) else {}
        name = self.settings.get("tokenizer_class") or config.get("tokenizer_class") or ""
        self.settings["tokenizer_class"] = str(name).removesuffix("Fast")

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def read(self, names: Iterable[str]) -> dict[str, bytes]:
        return {name: read_bytes(self.path / name) for name in names}

    def added_tokens(self) -> dict:
        return added_tokens.read_added_tokens(self.path)

    def tokenizer(self, kind: type[Pretrained], files: dict[str, bytes], added: dict, **ids: int) -> Pretrained:
        settings = {"added_tokens": added, "clean_up_spaces": self.settings.get("clean_up_tokenization_spaces")}
        try:
            return kind(files, self.special_ids | ids | settings)
        except Exception as error:  # The tokenizers library raises the base type.
            raise InputError(f"cannot read {', '.join(kind.file_names)}: {error}") from error


def usual_tokenizer(folder: TokenizerFolder) -> BaseTokenizer | None:
    """Marian's files, or a `tokenizer.json`."""
    if folder.has(TARGET_VOCABULARY) and folder.settings.get("separate_vocabs"):
        return _separate(folder)
    for kind in (MarianTokenizer, JsonTokenizer):
        if folder.has(kind.file_names[0]):
            files = folder.read([*kind.file_names, *filter(folder.has, [SPIECE])])
            return folder.tokenizer(kind, files, folder.added_tokens())
    if any(map(folder.has, (SPIECE, FAIRSEQ_MODEL, "vocab.txt", "merges.txt"))):
        raise InputError(
            "there is no tokenizer.json; make one with AutoTokenizer's from_pretrained and save_pretrained"
        )
    return None


def _separate(folder: TokenizerFolder) -> SeparateTokenizers:
    """Added tokens have their ids in the source's table alone."""
    source_model, target_model, source_table, target_table = folder.read(
        [*MarianTokenizer.file_names, TARGET_VOCABULARY]
    ).values()
    ids = json.loads(source_table)
    tags = {
        token: added_token(piece, special=False)
        for piece, token in ids.items()
        if piece.startswith(">>") and piece.endswith("<<")
    }
    own = {name: ids.get(piece, folder.special_ids[name]) for name, piece in (("pad_id", "<pad>"), ("eos_id", "</s>"))}
    added = tags | {int(token): fields for token, fields in folder.added_tokens().items()}
    source_files, target_files = (
        {FAIRSEQ_MODEL: source_model, TABLE: source_table},
        {FAIRSEQ_MODEL: target_model, TABLE: target_table},
    )
    source = folder.tokenizer(TableTokenizer, source_files, added, **own, start_id=own["pad_id"])
    return SeparateTokenizers(source, folder.tokenizer(TableTokenizer, target_files, {}))
