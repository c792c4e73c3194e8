"""Reading a Hugging Face model, by name or from a folder."""

import dataclasses
import glob
import json
import warnings
from pathlib import Path
from typing import NamedTuple

from flax.traverse_util import unflatten_dict
from google.protobuf.message import DecodeError

from transformer_jax.checkpoints.description import Bundle, check_tokenizer
from transformer_jax.checkpoints.model_folder import is_model_folder
from transformer_jax.checkpoints.shapes import check_depth, weight_shapes
from transformer_jax.checkpoints.tensor_files import PlaceWeight, copy_to_host, load_all, read_json
from transformer_jax.data.tokenizers.pretrained import FAIRSEQ_MODEL, T5_MODEL, TOKENIZER_JSON, VOCAB_JSON
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.decoding.options import SHORTEST_SUMMARY, TEXT_STEPS
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, local_or_remote
from transformer_jax.interop import generation_settings, peft_import, tokenizer_files, weight_files
from transformer_jax.interop.config_mapping import unknown_settings
from transformer_jax.interop.families import FAMILIES
from transformer_jax.interop.families.family import Family, Saved
from transformer_jax.interop.hub import Repository, tokenizer_beside
from transformer_jax.interop.peft_import import Adapter
from transformer_jax.interop.tokenizer_files import with_language_tags, with_task_prefixes
from transformer_jax.interop.weight_mapping import to_weights
from transformer_jax.model.transformer import Transformer
from transformer_jax.model.variants.decoder_only import LanguageModel
from transformer_jax.model.variants.encoders import encoder_of

_CONFIG, _GENERATION = "config.json", "generation_config.json"
_VOCABULARY_FILES = (TOKENIZER_JSON, VOCAB_JSON, T5_MODEL, FAIRSEQ_MODEL)


class Pretrained(NamedTuple):
    """A model of transformers whose files are at hand, and the PEFT adapter to merge into it, if any."""

    name: str
    folder: AnyPath
    tokenizer_folder: AnyPath
    settings: dict
    family: Family
    adapter: Adapter | None
    encoder_only: bool


def import_model(
    name: str, inference_only: bool = False, place: PlaceWeight = copy_to_host, encoder_only: bool = False
) -> Bundle:
    """The model with its tokenizer and generation defaults.

    A warning names each setting that is not followed; with `inference_only`, except those that matter only in training.
    """
    return convert(open_pretrained(name, encoder_only), inference_only, place)


def open_pretrained(name: str, encoder_only: bool = False) -> Pretrained:
    """Downloads what is not in a folder here. An adapter without weights beside it brings the base that it names."""
    given = folder = _folder(name, encoder_only)
    adapter = peft_import.read_adapter(given, name) if (given / peft_import.CONFIG).exists() else None
    if adapter and not weight_files.weight_files(given):
        folder = _base_folder(adapter, name, encoder_only)
        name = f"{name} (an adapter for {adapter.base})"
    if adapter and encoder_only:
        adapter = adapter.only(weight_files.is_encoder_tensor)
    settings = _read_settings(folder, name)
    family, tokenizer_folder = _family(settings, name), _tokenizer_folder(given, folder)
    return Pretrained(name, folder, tokenizer_folder, settings, family, adapter, encoder_only or _is_encoder(settings))


def convert(pretrained: Pretrained, inference_only: bool = False, place: PlaceWeight = copy_to_host) -> Bundle:
    name, folder, tokenizer_folder, settings, family, adapter, encoder_only = pretrained
    stored = weight_files.read_weights(folder, name, encoder_only)
    tensors = {key.removeprefix(family.prefix): tensor for key, tensor in stored.items()}
    given = _without_nulls(settings)
    generation = {key: value for key, value in given.items() if key in generation_settings.KEYS}
    if (folder / _GENERATION).exists():
        generation = _without_nulls(read_json(folder / _GENERATION))
    try:
        if adapter:
            has_tied_output = settings.get("tie_word_embeddings", True) and not encoder_only
            tensors = peft_import.merge(adapter, tensors, family, has_tied_output)
        ids = generation_settings.special_ids(generation, given)
        files = tokenizer_files.TokenizerFolder(tokenizer_folder, given, generation, ids)
        tokenizer = _read_tokenizer(family, files)
        tokenizer = tokenizer and with_language_tags(tokenizer, family.conventions, files.settings)
        tokenizer = tokenizer and with_task_prefixes(tokenizer, given.get("task_specific_params"))
        model, tensors = family.read(Saved(settings, tensors, tokenizer, generation))
        for key in family.followed_generation_keys(generation, tokenizer):
            generation.pop(key, None)
            given.pop(key, None)
        tokenizer = tokenizer and tokenizer_files.without_unembedded_tokens(tokenizer, model.config)
        check_tokenizer(model, tokenizer)
        if tokenizer and getattr(model, "has_encoder", False) and str(given.get("prefix", "")).strip():
            tokenizer = tokenizer.with_source_prefix(given.pop("prefix"))  # As transformers' pipelines do.
        if encoder_only:
            model, generation = encoder_of(model), {}
        elif isinstance(model, Transformer) and all(map(weight_files.is_encoder_tensor, stored)):
            raise InputError("the weights of its decoder are missing; tj.load takes the rest with encoder_only=True")
        forces_a_tag = bool(tokenizer and tokenizer.languages.target_tag == "forced")
        has_prompt = isinstance(model, LanguageModel)
        decoding = generation_settings.decoding_options(generation, ids, model.config.max_len, forces_a_tag, has_prompt)
        if tokenizer and _translates(settings["model_type"], tokenizer, decoding.min_length):
            decoding = dataclasses.replace(decoding, text_steps=TEXT_STEPS)
    except KeyError as error:
        raise InputError(f"{name}: config.json has no {error}") from error
    except (InputError, TypeError) as error:
        raise InputError(f"{name}: {error}") from error
    check_depth(model, len(tensors), name)
    names = {path: theirs.removeprefix(family.prefix) for path, theirs in family.names.items()}
    weights = to_weights(weight_shapes(model), tensors, names, family.skipped, name)

    known = {*family.settings, *family.only, *family.known, *generation_settings.KEYS}
    reasons = unknown_settings(given, known)
    if hasattr(model, "decode_step"):
        overruled = dict.fromkeys(generation_settings.overruled(given, generation), "ignored")
        _warn(f"{name}: as in transformers, {_GENERATION} overrules {_CONFIG}", overruled, given)
        reasons |= generation_settings.not_followed(generation, ids, has_prompt)
    _warn(f"{name}: the output may differ from that of transformers", reasons, given | generation)
    if not inference_only:
        _warn(f"{name}: training differs from that in transformers", family.unlike_in_training(given), given)
    return Bundle(model, {"params": unflatten_dict(load_all(weights, place), sep="/")}, tokenizer, decoding)


def _translates(model_type: str, tokenizer: Tokenizer, min_length: int) -> bool:
    """Multilingual models are also fine-tuned to summarize, and then they have a high `min_length`."""
    languages = tokenizer.languages
    is_one_language = len(languages.targets) == 1 and languages.sources == languages.targets
    return (model_type == "marian" or bool(languages.tag)) and not is_one_language and min_length < SHORTEST_SUMMARY


def _read_tokenizer(family: Family, files: tokenizer_files.TokenizerFolder) -> Tokenizer | None:
    try:
        return family.read_tokenizer(files)
    except (json.JSONDecodeError, UnicodeDecodeError, DecodeError) as error:
        raise InputError(f"a file of its tokenizer is cut off or damaged ({error}); fetch it again") from error


def _warn(consequence: str, reasons: dict[str, str], settings: dict) -> None:
    if reasons:
        named = (f"{key}={settings[key]!r:.40} ({reason})" for key, reason in reasons.items())
        warnings.warn(f"{consequence}: {', '.join(named)}", stacklevel=3)


def _read_settings(folder: AnyPath, name: str) -> dict:
    if not (folder / _CONFIG).exists():
        raise InputError(f"{name} has no {_CONFIG}, which describes the model; save_pretrained writes one")
    return read_json(folder / _CONFIG)


def _family(settings: dict, name: str) -> Family:
    model_type = settings.get("model_type")
    if model_type is None and "format_version" in settings:
        fix = "" if local_or_remote(name).is_dir() else ", which loads from a folder; fetch it with `hf download`"
        raise InputError(f"{name} is a transformer-jax model{fix}")
    if model_type is None:
        raise InputError(f"{name}: config.json has neither our format_version nor Hugging Face's model_type")
    if not (isinstance(model_type, str) and model_type in FAMILIES):
        raise InputError(f"{name}: model_type {model_type} is not supported, only {', '.join(FAMILIES)}")
    for setting, value in FAMILIES[model_type].only.items():
        if settings.get(setting, value) != value:
            raise InputError(f"{name}: {setting}={settings[setting]} is not supported, only {value}")
    return FAMILIES[model_type]


def _is_encoder(settings: dict) -> bool:
    """Whether a class such as T5EncoderModel saved it."""
    return "EncoderModel" in str(settings.get("architectures"))


def _tokenizer_folder(given: AnyPath, base: AnyPath) -> AnyPath:
    """An adapter may bring a tokenizer in place of its base's. A diffusion pipeline has a folder for the tokenizer."""
    for folder in (given, base):
        if any((folder / file).exists() for file in _VOCABULARY_FILES):
            return folder
    beside = tokenizer_beside(base.name)
    return base.parent / beside if beside and (base.parent / beside).is_dir() else base


def _folder(name: str, encoder_only: bool) -> AnyPath:
    folder = local_or_remote(name)
    return folder if folder.is_dir() else _download(name, encoder_only)


def _base_folder(adapter: Adapter, name: str, encoder_only: bool) -> AnyPath:
    try:
        folder = _folder(adapter.base, encoder_only)
        if (folder / peft_import.CONFIG).exists() or is_model_folder(folder):
            raise InputError(f"{adapter.base} must be in transformers' format, and without an adapter")
    except InputError as error:
        raise InputError(f"{name} is a PEFT adapter whose base_model_name_or_path cannot be loaded: {error}") from error
    return folder


def _download(name: str, encoder_only: bool) -> Path:
    repository, configs = Repository(name), [_CONFIG, peft_import.CONFIG]
    folder = repository.fetch(configs)
    has_config, has_adapter = ((folder / file).exists() for file in configs)
    if not (has_config or has_adapter):
        repository.file_names()  # Raises a clear error if the Hub is the cause.
    # What is not supported is refused before gigabytes are fetched.
    if has_adapter:
        peft_import.read_adapter_settings(folder, name)
    else:
        _family(_read_settings(folder, name), name)
    patterns = ["*config.json", *tokenizer_files.FILE_NAMES, *weight_files.USUAL_FILES, peft_import.SAFE_WEIGHTS]
    folder = repository.fetch(patterns)
    if has_adapter and not (folder / peft_import.SAFE_WEIGHTS).exists():
        repository.fetch([peft_import.PICKLED_WEIGHTS])
    if has_config and not weight_files.weight_files(folder):
        file_names = repository.file_names()
        if not has_adapter or weight_files.preferred_file(file_names):
            repository.fetch([weight_files.require_weights(file_names, name)])
    if missing := [shard for shard in weight_files.weight_files(folder, encoder_only) if not shard.exists()]:
        repository.file_names()  # As above.
        repository.fetch([glob.escape(shard.name) for shard in missing])
    return folder


def _without_nulls(settings: dict) -> dict:
    return {key: value for key, value in settings.items() if value is not None}
