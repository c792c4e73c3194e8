"""Reading a Hugging Face model, by name or from a folder."""

import dataclasses
import json
import warnings
from pathlib import Path

from flax.traverse_util import unflatten_dict
from google.protobuf.message import DecodeError

from transformer_jax.checkpoints.description import Bundle, check_tokenizer
from transformer_jax.checkpoints.shapes import check_depth, weight_shapes
from transformer_jax.checkpoints.tensor_files import PlaceWeight, copy_to_host, load_all, read_json
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.decoding.options import SHORTEST_SUMMARY, TEXT_STEPS
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, local_or_remote
from transformer_jax.interop import generation_settings, tokenizer_files, weight_files
from transformer_jax.interop.config_mapping import unknown_settings
from transformer_jax.interop.families import FAMILIES
from transformer_jax.interop.families.family import Family, Saved
from transformer_jax.interop.hub import Repository
from transformer_jax.interop.tokenizer_files import with_language_tags, with_task_prefixes
from transformer_jax.interop.weight_mapping import to_weights

_CONFIG, _GENERATION = "config.json", "generation_config.json"


def import_model(name: str, inference_only: bool = False, place: PlaceWeight = copy_to_host) -> Bundle:
    """The model with its tokenizer and generation defaults.

    A warning names each setting that is not followed; with `inference_only`, except those that matter only in training.
    """
    given_folder = local_or_remote(name)
    folder = given_folder if given_folder.is_dir() else _download(name)
    settings = _read_settings(folder, name)
    family = _family(settings, name)
    assert family.read
    tensors = {key.removeprefix(family.prefix): value for key, value in weight_files.read_weights(folder, name).items()}
    given = _without_nulls(settings)
    generation = {key: value for key, value in given.items() if key in generation_settings.KEYS}
    if (folder / _GENERATION).exists():
        generation = _without_nulls(read_json(folder / _GENERATION))
    try:
        ids = generation_settings.special_ids(generation, given)
        files = tokenizer_files.TokenizerFolder(folder, given, ids)
        tokenizer = _read_tokenizer(family, files)
        tokenizer = tokenizer and with_language_tags(tokenizer, family.conventions, files.settings)
        tokenizer = tokenizer and with_task_prefixes(tokenizer, given.get("task_specific_params"))
        model, tensors = family.read(Saved(settings, tensors, tokenizer))
        tokenizer = tokenizer and tokenizer_files.without_unembedded_tokens(tokenizer, model.config)
        check_tokenizer(model, tokenizer)
        if tokenizer and getattr(model, "has_encoder", False) and str(given.get("prefix", "")).strip():
            tokenizer = tokenizer.with_source_prefix(given.pop("prefix"))  # As transformers' pipelines do.
        forces_a_tag = bool(tokenizer and tokenizer.languages.target_tag == "forced")
        decoding = generation_settings.decoding_options(generation, ids, model.config.max_len, forces_a_tag)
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
        reasons |= generation_settings.not_followed(generation, ids, has_prompt=not model.has_encoder)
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
    weight_files.refuse_adapter(folder, name)
    if not (folder / _CONFIG).exists():
        raise InputError(f"{name} has no {_CONFIG}, which describes the model; save_pretrained writes one")
    return read_json(folder / _CONFIG)


def _family(settings: dict, name: str) -> Family:
    model_type = settings.get("model_type")
    if model_type is None and "format_version" in settings:
        raise InputError(f"{name} is a transformer-jax model, which loads from a folder; fetch it with `hf download`")
    if model_type is None:
        raise InputError(f"{name}: config.json has neither our format_version nor Hugging Face's model_type")
    known = [key for key, family in FAMILIES.items() if family.read]
    if model_type not in known:
        raise InputError(f"{name}: model_type {model_type} is not supported, only {', '.join(known)}")
    for setting, value in FAMILIES[model_type].only.items():
        if settings.get(setting, value) != value:
            raise InputError(f"{name}: {setting}={settings[setting]} is not supported, only {value}")
    return FAMILIES[model_type]


def _download(name: str) -> Path:
    repository = Repository(name)
    folder = repository.fetch([_CONFIG, weight_files.ADAPTER])
    if not any((folder / file).exists() for file in (_CONFIG, weight_files.ADAPTER)):
        repository.file_names()  # Raises a clear error if the Hub is the cause.
    _family(_read_settings(folder, name), name)  # Before gigabytes are fetched.
    patterns = ["*config.json", *tokenizer_files.FILE_NAMES, *weight_files.SAFE_PATTERNS]
    folder = repository.fetch(patterns)
    files = weight_files.weight_files(folder)
    if files and all(file.exists() for file in files):
        return folder
    weight_files.require_weights(repository.file_names(), name)
    return repository.fetch([*patterns, *weight_files.PICKLED_PATTERNS])


def _without_nulls(settings: dict) -> dict:
    return {key: value for key, value in settings.items() if value is not None}
