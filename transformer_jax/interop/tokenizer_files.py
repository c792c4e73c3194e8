"""Reading and writing the tokenizer files of transformers, and the languages that they declare."""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.checkpoints.tensor_files import read_json
from transformer_jax.data.tokenizers.languages import CODE, MARIAN_TAG, Languages
from transformer_jax.data.tokenizers.pretrained import (
    FAIRSEQ_MODEL,
    T5_MODEL,
    TOKENIZER_JSON,
    VOCAB_JSON,
    ByteVocabulary,
    JsonVocabulary,
    MappedVocabulary,
    MarianVocabulary,
    PretrainedVocabulary,
    added_token,
)
from transformer_jax.data.tokenizers.sentencepiece_vocabulary import SentencePieceVocabulary
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.data.tokenizers.vocabulary import Vocabulary
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, read_bytes
from transformer_jax.interop import tokenizer_json
from transformer_jax.model.config import TransformerConfig

Files = dict[str, bytes | dict]  # By name. A dict is written as JSON.

CONFIG, _ADDED_TOKENS, _SPECIAL_TOKENS = "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"
_TARGET_VOCAB, _LLAMA_MODEL, _CHAT_TEMPLATE = "target_vocab.json", "tokenizer.model", "chat_template.jinja"
MERGES = "merges.txt"
FILE_NAMES = (
    TOKENIZER_JSON, *MarianVocabulary.required_files, _TARGET_VOCAB, T5_MODEL, FAIRSEQ_MODEL, CONFIG, _ADDED_TOKENS,
    _SPECIAL_TOKENS, _LLAMA_MODEL, _CHAT_TEMPLATE, MERGES,
)  # fmt: skip
JSON_CLASS = {"tokenizer_class": "PreTrainedTokenizerFast"}
_MARIAN_CLASS = {"tokenizer_class": "MarianTokenizer"}
_ADDED_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


# Reading


class TokenizerFolder:
    """A model folder of transformers. `settings` are those of `tokenizer_config.json`, and `config` the model's."""

    def __init__(self, path: AnyPath, config: dict, generation: dict, special_ids: dict) -> None:
        self.path, self.config, self.generation, self.special_ids = path, config, generation, special_ids
        self.settings = self._read_json(CONFIG)
        name = self.settings.get("tokenizer_class") or config.get("tokenizer_class") or ""
        self.settings["tokenizer_class"] = str(name).removesuffix("Fast")

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def read(self, names: Iterable[str]) -> dict[str, bytes]:
        return {name: read_bytes(self.path / name) for name in names}

    def added_tokens(self) -> dict[str, dict]:
        """Each token's fields by its id. As in transformers, the older files count only if the config lists none."""
        if "added_tokens_decoder" in self.settings:
            return {
                token: {name: fields[name] for name in _ADDED_TOKEN_FIELDS if name in fields}
                for token, fields in self.settings["added_tokens_decoder"].items()
            }
        special = {
            entry.get("content") if isinstance(entry, dict) else entry
            for name, value in (self.settings | self._read_json(_SPECIAL_TOKENS)).items()
            if name.endswith(("_token", "special_tokens"))
            for entry in (value if isinstance(value, list) else [value])
        }
        return {
            str(token): {"content": content, "special": content in special, "normalized": content not in special}
            for content, token in self._read_json(_ADDED_TOKENS).items()
        }

    def tokenizer(
        self, kind: type[PretrainedVocabulary], files: dict[str, bytes], added: dict, **ids: int
    ) -> Tokenizer:
        settings = self.special_ids | ids | {"added_tokens": added, "chat_template": self._chat_template()}
        try:
            vocabulary = kind(files, settings)
            tokenizer = Tokenizer(vocabulary)
        except Exception as error:  # The tokenizers library raises the base type.
            raise InputError(f"cannot read {', '.join(kind.required_files)}: {error}") from error
        is_bpe = isinstance(vocabulary, JsonVocabulary) and vocabulary.is_bpe  # transformers never cleans up after BPE.
        return tokenizer.replace(clean_up_spaces=bool(self.settings.get("clean_up_tokenization_spaces")) and not is_bpe)

    def _chat_template(self) -> Any:
        """The file must look like a template. Otherwise a symlink could copy any private file into a saved model."""
        text = read_bytes(self.path / _CHAT_TEMPLATE).decode() if self.has(_CHAT_TEMPLATE) else ""
        return text if "{%" in text and "messages" in text else self.settings.get("chat_template")

    def _read_json(self, name: str) -> dict:
        return read_json(self.path / name) if self.has(name) else {}


def read_tokenizer(folder: TokenizerFolder) -> Tokenizer | None:
    """From Marian's files, or from a `tokenizer.json`."""
    if folder.has(_TARGET_VOCAB) and folder.settings.get("separate_vocabs"):
        return _read_separate_vocabularies(folder)
    for kind in (MarianVocabulary, JsonVocabulary):
        if folder.has(kind.required_files[0]):
            files = folder.read([*kind.required_files, *filter(folder.has, [T5_MODEL])])
            return folder.tokenizer(kind, files, folder.added_tokens())
    if any(map(folder.has, (T5_MODEL, FAIRSEQ_MODEL, _LLAMA_MODEL, "vocab.txt", MERGES))):
        raise InputError(
            "there is no tokenizer.json; make one with AutoTokenizer's from_pretrained and save_pretrained"
        )
    return None


def _read_separate_vocabularies(folder: TokenizerFolder) -> Tokenizer:
    """Added tokens and language tags exist only in the source's vocabulary."""
    files = folder.read([*MarianVocabulary.required_files, _TARGET_VOCAB])
    ids = json.loads(files[VOCAB_JSON])
    added = {token: added_token(piece, False) for piece, token in ids.items() if piece[:2] + piece[-2:] == ">><<"}
    added |= {int(token): fields for token, fields in folder.added_tokens().items()}
    pad_id, eos_id = ids.get("<pad>", folder.special_ids["pad_id"]), ids.get("</s>", folder.special_ids["eos_id"])
    source_files = {FAIRSEQ_MODEL: files["source.spm"], VOCAB_JSON: files[VOCAB_JSON]}
    target_files = {FAIRSEQ_MODEL: files["target.spm"], VOCAB_JSON: files[_TARGET_VOCAB]}
    source = folder.tokenizer(MappedVocabulary, source_files, added, pad_id=pad_id, eos_id=eos_id, start_id=pad_id)
    return folder.tokenizer(MappedVocabulary, target_files, {}).replace(source=source.source, is_shared=False)


def without_unembedded_tokens(tokenizer: Tokenizer, config: TransformerConfig) -> Tokenizer:
    """Publishers add tokens without resizing the embeddings, so the tokenizer gives those tokens up.

    An ordinary piece without an embedding means that the tokenizer is another model's, which is refused later.
    """
    size, vocabulary = min(config.src_vocab_size, config.tgt_vocab_size), tokenizer.target
    if size >= tokenizer.vocab_size or not (tokenizer.is_shared and isinstance(vocabulary, PretrainedVocabulary)):
        return tokenizer
    dispensable = vocabulary.added_tokens.keys() - {*tokenizer.control_tokens, *tokenizer.forced_ids}
    return tokenizer.replace(vocab_size=size) if dispensable.issuperset(range(size, vocabulary.size)) else tokenizer


# Writing


def require_tokenizer(bundle: Bundle) -> Tokenizer:
    if bundle.tokenizer is None:
        raise InputError("this model cannot be exported without its tokenizer; pass the tokenizer to save")
    return bundle.tokenizer


def all_pieces(tokenizer: Tokenizer, size: int) -> list[str]:
    """Every id's piece, filled up to `size`, because an embedding matrix may have spare rows."""
    return tokenizer.pieces(range(tokenizer.vocab_size)) + [f"<unused_{i}>" for i in range(tokenizer.vocab_size, size)]


def write_tokenizer(tokenizer: Tokenizer, config: TransformerConfig) -> tuple[Files, dict]:
    """The files of an encoder-decoder's tokenizer, and the entries of `tokenizer_config.json` that name its class."""
    if isinstance(tokenizer.target, SentencePieceVocabulary) or not tokenizer.is_shared:
        return _write_as_marian(tokenizer, config)
    if isinstance(tokenizer.target, ByteVocabulary):
        return {}, {"tokenizer_class": "ByT5Tokenizer", "extra_ids": 0}
    if isinstance(tokenizer.target, MarianVocabulary):
        return dict(tokenizer.files()), _MARIAN_CLASS
    if isinstance(tokenizer.target, MappedVocabulary):
        return _write_as_m2m_100(tokenizer)
    return dict(tokenizer.files()), JSON_CLASS


def write_tokenizer_json(tokenizer: Tokenizer, config: TransformerConfig) -> tuple[Files, dict]:
    """`write_tokenizer`, for a family whose `AutoTokenizer` reads nothing but `tokenizer.json`."""
    if TOKENIZER_JSON in tokenizer.files():
        return write_tokenizer(tokenizer, config)
    return {TOKENIZER_JSON: tokenizer_json.serialize(tokenizer, [], [tokenizer.eos_id])}, JSON_CLASS


def _write_as_marian(tokenizer: Tokenizer, config: TransformerConfig) -> tuple[Files, dict]:
    def model(vocabulary: Vocabulary) -> bytes:
        return vocabulary.files[vocabulary.file_names[0]]

    def ids(side: Tokenizer, size: int) -> dict:
        return {piece: token for token, piece in enumerate(all_pieces(side, size))}

    files: Files = {"source.spm": model(tokenizer.source), "target.spm": model(tokenizer.target)}
    files[VOCAB_JSON] = ids(tokenizer.source_side, config.src_vocab_size)
    if tokenizer.is_shared:
        return files, _MARIAN_CLASS
    return files | {_TARGET_VOCAB: ids(tokenizer, config.tgt_vocab_size)}, _MARIAN_CLASS | {"separate_vocabs": True}


def _write_as_m2m_100(tokenizer: Tokenizer) -> tuple[Files, dict]:
    """M2M100Tokenizer assumes that the tags' ids follow `vocab.json`, which is no longer so once that is extended."""
    files, languages = tokenizer.files(), tokenizer.languages
    if languages.tags and tokenizer.target.id_of(languages.tags[0]) == len(json.loads(files[VOCAB_JSON])):
        codes = "wmt21" if languages.tags[0] == "__en__" else "m2m100"
        return dict(files), {"tokenizer_class": "M2M100Tokenizer", "language_codes": codes}
    added = tokenizer.target.settings.get("added_tokens", {}).values()
    before = [languages.tag.format(source)] if (source := languages.default("source")) else []
    converted = tokenizer_json.from_published(files[FAIRSEQ_MODEL], all_pieces(tokenizer, 0), added, before)
    return {TOKENIZER_JSON: converted}, JSON_CLASS


# Languages


@dataclasses.dataclass(frozen=True)
class Convention:
    """One way in which a family's tokenizers mark languages.

    Attributes:
        languages: The form and the positions of the tags, without any codes.
        code: A pattern for the language codes in the vocabulary.
        needs: Entries that `tokenizer_config.json` must have. An export writes them.
        tokenizer_class: The class that an export names, if it writes a `tokenizer.json`.
        only_defaults: The only codes that this class accepts as `src_lang` when it loads, if it has such a list.
    """

    languages: Languages
    code: str
    needs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    tokenizer_class: str | None = None
    only_defaults: Sequence[str] = ()


MARIAN_TAGS = Convention(Languages(tag=MARIAN_TAG, target_tag="text"), CODE)


def with_language_tags(tokenizer: Tokenizer, conventions: Sequence[Convention], settings: dict) -> Tokenizer:
    """Follows the first convention that has tags in the vocabulary. `settings` are those of `tokenizer_config.json`."""
    if tokenizer.languages.sources:  # Its family has read them already.
        return tokenizer
    candidates = [convention for convention in conventions if convention.needs.items() <= settings.items()]
    pieces = all_pieces(tokenizer.source_side, 0) if candidates else []
    sources, targets = _declared_language(settings, "source_lang"), _declared_language(settings, "target_lang")
    for convention in candidates:
        pattern = re.compile(f"({convention.code})".join(map(re.escape, convention.languages.tag.split("{}"))))
        if codes := tuple(match[1] for match in map(pattern.fullmatch, pieces) if match):
            sources = codes if convention.languages.source_tag else sources
            languages = dataclasses.replace(convention.languages, sources=sources, targets=codes)
            return tokenizer.replace(languages=_with_defaults(languages, tokenizer.target, settings))
    return tokenizer.replace(languages=Languages(sources=sources, targets=targets))


def _declared_language(settings: dict, key: str) -> tuple[str, ...]:
    """Marian's. A longer name may be that of a group, such as ROMANCE or zle, whose members it does not list."""
    code = settings.get(key)
    return (code,) if isinstance(code, str) and re.fullmatch("[a-z]{2}", code) else ()


def _with_defaults(languages: Languages, vocabulary: Vocabulary, settings: dict) -> Languages:
    """There are defaults only if the generation settings fix the target: transformers always saves some `src_lang`."""
    fixed = {"forced": vocabulary.forced_ids, "start": (vocabulary.start_id,)}.get(languages.target_tag or "", ())
    target = next((code for code in languages.targets if vocabulary.id_of(languages.tag.format(code)) in fixed), None)
    has_source = target and settings.get("src_lang") in {*languages.sources} - {target}
    return dataclasses.replace(languages, source=settings["src_lang"] if has_source else None, target=target)


def with_task_prefixes(tokenizer: Tokenizer, tasks: Any) -> Tokenizer:
    """`tasks` are the `task_specific_params` of `config.json`, in which T5 lists the prefix of each direction."""
    prefixes = tuple(
        (match[1], match[2], task["prefix"].strip())
        for name, task in (tasks.items() if isinstance(tasks, dict) else ())
        if (match := re.fullmatch("translation_([a-z]+)_to_([a-z]+)", name))
        and isinstance(task, dict)
        and task.get("prefix")
    )
    return tokenizer.replace(languages=dataclasses.replace(tokenizer.languages, prefixes=prefixes))


def language_settings(languages: Languages, conventions: Sequence[Convention], is_json: bool) -> dict:
    """The entries of an exported `tokenizer_config.json` that concern languages."""
    source, target = languages.default("source"), languages.default("target")
    convention = next((entry for entry in conventions if entry.languages.convention == languages.convention), None)
    if convention is None or not languages.source_tag:
        declared = {"source_lang": source, "target_lang": target}
        return {} if is_json or languages.tag else {key: code for key, code in declared.items() if code}
    accepted = convention.only_defaults or languages.sources
    defaults = {key: code for key, code in (("src_lang", source), ("tgt_lang", target)) if code in accepted}
    name = {"tokenizer_class": convention.tokenizer_class} if is_json and convention.tokenizer_class else {}
    return {**convention.needs, **name, **defaults, "additional_special_tokens": languages.tags}
