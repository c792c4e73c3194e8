"""M2M100 and NLLB: BART with pre-norm and fairseq's sinusoids. The two differ only in their tokenizers."""

import dataclasses
import functools
import json
from typing import Any

from transformer_jax.data.tokenizers.languages import Languages
from transformer_jax.data.tokenizers.pretrained import VOCAB_JSON, MappedVocabulary, added_token
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import InputError
from transformer_jax.interop.config_mapping import Settings
from transformer_jax.interop.families import bart
from transformer_jax.interop.tokenizer_files import Convention, TokenizerFolder, read_tokenizer
from transformer_jax.interop.weight_mapping import Tensors
from transformer_jax.model.transformer import Transformer

BLOCKS: dict[str, Any] = {"positions": "fairseq", "pre_norm": True}
SETTINGS: Settings = bart.SETTINGS | {
    "attention_dropout": ("attention_dropout", 0.1),
    "activation_function": ("activation", "relu"),
    "scale_embedding": ("scale_embeddings", True),
}
_PAD_ID = 1  # In transformers, position ids start after it.
_NLLB_CODE = "[a-z]{2,}_[A-Z][a-z]{3}"
# No file has the ids of M2M100's languages: they follow those of `vocab.json`, in this order.
_CODES = {
    "m2m100": (
        "af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu ha he hi hr ht "
        "hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr ms my ne nl no ns oc or pa pl ps "
        "pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk ur uz vi wo xh yi yo zh zu"
    ),
    "wmt21": "en ha is ja cs ru zh de",
}


def _tokenizer(folder: TokenizerFolder) -> Tokenizer | None:
    if not all(map(folder.has, MappedVocabulary.required_files)):
        return read_tokenizer(folder)
    files, codes = folder.read(MappedVocabulary.required_files), _CODES[folder.settings.get("language_codes", "m2m100")]
    numbered = enumerate(codes.split(), start=len(json.loads(files[VOCAB_JSON])))
    tags = {str(token): added_token(f"__{code}__") for token, code in numbered}
    return folder.tokenizer(MappedVocabulary, files, folder.added_tokens() | tags)


def _write(model: Transformer, weights: Tensors) -> tuple[dict, Tensors]:
    settings, tensors = bart.write_as("M2M100ForConditionalGeneration", model, weights)
    del tensors["final_logits_bias"]
    return settings | {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0}, tensors


def _check_export(tokenizer: Tokenizer) -> None:
    if (pad_id := tokenizer.pad_id) != _PAD_ID:
        raise InputError(
            f"transformers' M2M100 counts positions from a padding id of {_PAD_ID}, and this tokenizer's is {pad_id}; "
            "train with model.positions=sinusoidal, or export to ctranslate2"
        )


FAMILY = dataclasses.replace(
    bart.FAMILY,
    title="M2M100",
    settings=SETTINGS,
    read=functools.partial(bart.read_with, settings_map=SETTINGS, **BLOCKS),
    read_tokenizer=_tokenizer,
    conventions=(
        Convention(Languages(tag="__{}__", source_tag="first", target_tag="forced"), r"[a-z]{2,}[\w-]*"),
        Convention(
            Languages(tag="{}", source_tag="last", target_tag="forced"),
            _NLLB_CODE,
            {"legacy_behaviour": True},
            "NllbTokenizer",
        ),
        Convention(Languages(tag="{}", source_tag="first", target_tag="forced"), _NLLB_CODE, {}, "NllbTokenizer"),
    ),
    skipped=(*bart.FAMILY.skipped, r".*\.embed_positions\.(weights|_float_tensor)"),
    only={"pad_token_id": _PAD_ID},
    blocks=BLOCKS | {"output_bias": False},
    write=_write,
    check_export=_check_export,
)
