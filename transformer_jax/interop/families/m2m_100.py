"""M2M100 and NLLB: BART with pre-norm and fairseq's sinusoids. The two differ only in their tokenizers."""

import dataclasses
import functools
import json
from typing import Any

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.data.tokenizers.languages import Languages
from transformer_jax.data.tokenizers.piece_tables import TABLE, TableTokenizer
from transformer_jax.data.tokenizers.pretrained import added_token
from transformer_jax.errors import InputError
from transformer_jax.interop import text_files
from transformer_jax.interop.conventions import Convention
from transformer_jax.interop.families import bart
from transformer_jax.interop.names import Tensors
from transformer_jax.interop.settings import Settings
from transformer_jax.interop.tokenizer_export import Files
from transformer_jax.interop.tokenizer_import import TokenizerFolder, usual_tokenizer
from transformer_jax.model.transformer import Transformer

BLOCKS: dict[str, Any] = {"positions": "fairseq", "pre_norm": True}
SETTINGS: Settings = bart.SETTINGS | {
    "attention_dropout": ("attention_dropout", 0.1),
    "activation_function": ("activation", "relu"),
    "scale_embedding": ("scale_embeddings", True),
}
_PAD_ID = 1  # Their positions count on from it.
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


def _tokenizer(folder: TokenizerFolder) -> BaseTokenizer | None:
    if not all(map(folder.has, TableTokenizer.file_names)):
        return usual_tokenizer(folder)
    files, codes = folder.read(TableTokenizer.file_names), _CODES[folder.settings.get("language_codes", "m2m100")]
    numbered = enumerate(codes.split(), start=len(json.loads(files[TABLE])))
    tags = {str(token): added_token(f"__{code}__") for token, code in numbered}
    return folder.tokenizer(TableTokenizer, files, folder.added_tokens() | tags)


def _write(model: Transformer, weights: Tensors) -> tuple[dict, Tensors]:
    settings, tensors = bart.write_as("M2M100ForConditionalGeneration", model, weights)
    del tensors["final_logits_bias"]
    return settings | {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0}, tensors


def _text_files(bundle: Bundle) -> Files:
    if (pad_id := text_files.tokenizer_of(bundle).pad_id) != _PAD_ID:
        raise InputError(
            f"transformers' M2M100 counts positions from a padding id of {_PAD_ID}, and this tokenizer's is {pad_id}; "
            "train with model.positions=sinusoidal, or export to ctranslate2"
        )
    return text_files.of_encoder_decoder(bundle)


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
    text_files=_text_files,
)
