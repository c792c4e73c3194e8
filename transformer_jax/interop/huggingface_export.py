"""Writing a folder that transformers loads, as the family that can express the model."""

import dataclasses

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.checkpoints.tensor_files import write_json, write_tensors
from transformer_jax.data.tokenizers.pretrained import TOKENIZER_JSON
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, new_folder
from transformer_jax.interop import tokenizer_files, tokenizer_json
from transformer_jax.interop.config_mapping import fields_of, from_config, refuse_unsupported, unsupported_options
from transformer_jax.interop.families import FAMILIES
from transformer_jax.interop.families.family import Family
from transformer_jax.interop.generation_settings import for_transformers
from transformer_jax.interop.tokenizer_files import Files, require_tokenizer
from transformer_jax.interop.weight_files import is_encoder_tensor
from transformer_jax.interop.weight_mapping import (
    SHARED_EMBEDDING,
    SOURCE_EMBEDDING,
    Tensors,
    flat_weights,
    repeat_kv_heads,
)
from transformer_jax.model.base import Model
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.transformer import Transformer
from transformer_jax.model.variants.decoder_only import LanguageModel
from transformer_jax.model.variants.encoders import Bert, TextEncoder

_CONFIG, _GENERATION = "config.json", "generation_config.json"
# transformers has no length limit that follows the source, and would otherwise stop after 20 tokens.
_DEFAULT_MAX_LENGTH = 512
_DEFAULT_NEW_TOKENS = 50  # As in our `generate`.


def export_huggingface(bundle: Bundle, path: AnyPath) -> None:
    model, weights, is_encoder = bundle.model, flat_weights(bundle.variables), type(bundle.model) is TextEncoder
    if is_encoder:
        model, weights = _as_encoder_decoder(model.config, weights)
    config = model.config
    model_type = _model_type(model, config)
    family = FAMILIES[model_type]
    if "num_kv_heads" not in (*fields_of(family.settings).values(), *family.carried):
        weights = repeat_kv_heads(config, weights)
    family_settings, tensors = family.write(model, weights)
    settings = {"model_type": model_type, **from_config(config, family.settings), **family_settings}
    if is_encoder:
        architecture = settings["architectures"][0].replace("ForConditionalGeneration", "EncoderModel")
        settings |= {"architectures": [architecture], "is_encoder_decoder": False}
        tensors = {name: tensors[name] for name in filter(is_encoder_tensor, tensors)}
    files, special_ids, tokenizer_settings = _text_files(bundle, family)
    files[_CONFIG] = family.with_special_ids(settings, special_ids)
    for name, entries in family.more_files(bundle).items():
        files[name] = {**files.get(name, {}), **entries}  # type: ignore[dict-item]
    if (tokenizer := bundle.tokenizer) and tokenizer_settings:
        family.check_export(tokenizer)
        languages = tokenizer_files.language_settings(tokenizer.languages, family.conventions, TOKENIZER_JSON in files)
        files[tokenizer_files.CONFIG] = tokenizer_settings | languages
    with new_folder(path, last=_CONFIG) as folder:
        write_tensors(folder / "model.safetensors", tensors, {"format": "pt"})
        for name, content in files.items():
            if isinstance(content, dict):
                write_json(folder / name, content)
            else:
                (folder / name).write_bytes(content)


def _as_encoder_decoder(config: TransformerConfig, weights: Tensors) -> tuple[Transformer, Tensors]:
    """An encoder-decoder with this encoder, whose other options are those that T5 needs."""
    if config.positions != "relative":
        raise InputError("transformers has classes for the encoder of T5 and umT5 alone; export the whole model")
    config = dataclasses.replace(config, tgt_vocab_size=config.src_vocab_size, share_embeddings=True)
    model = Transformer(dataclasses.replace(config, tie_output=True, scale_output=True, output_bias=False))
    return model, {SHARED_EMBEDDING if path == SOURCE_EMBEDDING else path: weight for path, weight in weights.items()}


def _model_type(model: Model, config: TransformerConfig) -> str:
    """The family that can express the model. If none can, the error is about the nearest family."""
    unsupported = {
        name: unsupported_options(
            config, [*fields_of(family.settings).values(), *family.carried, "num_kv_heads"], family.blocks
        )
        for name, family in FAMILIES.items()
        if type(model) in family.models
    }
    if not unsupported:
        known = dict.fromkeys(kind.__name__ for family in FAMILIES.values() for kind in family.models)
        raise InputError(
            f"transformers has no model that runs the code of a {type(model).__name__}; "
            f"export takes exactly our classes {', '.join(known)}, and jax.export takes any"
        )
    nearest = min(unsupported, key=lambda name: ("positions" in unsupported[name], len(unsupported[name])))
    refuse_unsupported(f"transformers' {FAMILIES[nearest].title}", unsupported[nearest])
    return nearest


def _text_files(bundle: Bundle, family: Family) -> tuple[Files, dict, dict]:
    """The tokenizer's and the generation files, entries for `config.json`, and entries for `tokenizer_config.json`."""
    if isinstance(bundle.model, Transformer):
        return _encoder_decoder_files(bundle, require_tokenizer(bundle), family)
    if isinstance(bundle.model, LanguageModel):
        return _language_model_files(bundle, require_tokenizer(bundle), bundle.model.start_token)
    if isinstance(bundle.model, Bert) and bundle.tokenizer:
        return _encoder_files(bundle, bundle.tokenizer)
    if isinstance(bundle.model, TextEncoder) and bundle.tokenizer:
        files, ids, settings = _encoder_decoder_files(bundle, bundle.tokenizer.source_side, family)
        del files[_GENERATION], ids["is_encoder_decoder"]
        return files, ids, settings
    return {}, {}, {}


def _encoder_decoder_files(bundle: Bundle, tokenizer: Tokenizer, family: Family) -> tuple[Files, dict, dict]:
    config, options = bundle.model.config, bundle.decoding
    files, tokenizer_class = family.write_tokenizer(tokenizer, config)
    ids = _special_ids(tokenizer, start="decoder_start_token_id")
    longest = min(options.max_length or _DEFAULT_MAX_LENGTH, config.max_len)
    generation = ids | {"max_length": 1 + longest, "min_length": 1 + options.min_length}
    if tokenizer.forced_ids:
        generation["forced_bos_token_id"] = tokenizer.forced_ids[0]
    files[_GENERATION] = generation | for_transformers(options, tokenizer, config.tgt_vocab_size, has_prompt=False)
    return files, {"is_encoder_decoder": True, **ids}, _tokenizer_settings(tokenizer, files, config) | tokenizer_class


def _language_model_files(bundle: Bundle, tokenizer: Tokenizer, has_start_token: bool) -> tuple[Files, dict, dict]:
    """The exported tokenizer encodes a prompt, so it never adds an end token."""
    config, options = bundle.model.config, bundle.decoding
    files: Files = {TOKENIZER_JSON: tokenizer_json.serialize(tokenizer, [tokenizer.start_id] * has_start_token, [])}
    ids = _special_ids(tokenizer, start="bos_token_id")
    longest = min(options.max_length or _DEFAULT_NEW_TOKENS, config.max_len)
    generation = ids | {"max_new_tokens": longest, "min_new_tokens": options.min_length}
    files[_GENERATION] = generation | for_transformers(options, tokenizer, config.tgt_vocab_size, has_prompt=True)
    settings = {"bos_token": tokenizer.target.piece(tokenizer.start_id), "padding_side": "left"}
    return files, ids, _tokenizer_settings(tokenizer, files, config) | settings


def _encoder_files(bundle: Bundle, tokenizer: Tokenizer) -> tuple[Files, dict, dict]:
    # A pretrained tokenizer stays as it is, because it knows how to mark a pair of texts.
    content = tokenizer.files().get(TOKENIZER_JSON) or tokenizer_json.serialize(tokenizer, [], [tokenizer.eos_id])
    files: Files = {TOKENIZER_JSON: content}
    settings = _tokenizer_settings(tokenizer, files, bundle.model.config)
    settings["model_input_names"].append("token_type_ids")
    if tokenizer.eos_id == tokenizer.pad_id:  # It has no end token, like the original BERT's.
        del settings["eos_token"]
        return files, {"pad_token_id": tokenizer.pad_id}, settings
    return files, _special_ids(tokenizer, start="bos_token_id"), settings


def _special_ids(tokenizer: Tokenizer, start: str) -> dict:
    return {"pad_token_id": tokenizer.pad_id, "eos_token_id": tokenizer.eos_id, start: tokenizer.start_id}


def _tokenizer_settings(tokenizer: Tokenizer, files: Files, config: TransformerConfig) -> dict:
    pad, end, start = tokenizer.pieces([tokenizer.pad_id, tokenizer.eos_id, tokenizer.start_id])
    return {
        **tokenizer_files.JSON_CLASS,
        "pad_token": pad,
        "eos_token": end,
        **({} if start in (pad, end, *tokenizer.languages.tags) else {"bos_token": start}),
        **({"added_tokens_decoder": added} if (added := tokenizer.source.settings.get("added_tokens")) else {}),
        **({"chat_template": template} if (template := tokenizer.source.settings.get("chat_template")) else {}),
        "model_max_length": config.max_len,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": tokenizer.clean_up_spaces,
        # SentencePiece reads "</s>" in a text as ordinary characters.
        **({"split_special_tokens": True} if TOKENIZER_JSON in files and not tokenizer.is_pretrained else {}),
    }
