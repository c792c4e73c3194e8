"""Reading a Hugging Face model, by name or from a folder, without PyTorch."""

import re
import warnings
from pathlib import Path

from flax.traverse_util import unflatten_dict

from transformer_jax.checkpoints.description import Bundle, Model, check_tokenizer
from transformer_jax.checkpoints.shapes import check_depth, weight_shapes
from transformer_jax.checkpoints.tensor_files import read_json, read_tensors
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.data.tokenizers.pretrained import JsonTokenizer, MarianTokenizer
from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.errors import InputError
from transformer_jax.files import read_bytes
from transformer_jax.interop import added_tokens
from transformer_jax.interop.families import FAMILIES
from transformer_jax.interop.families.family import Family, Saved
from transformer_jax.interop.names import Tensors, to_weights

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SPIECE = "spiece.model"
# Generation settings that would change the text and that our search lacks, each with its neutral value.
_UNSUPPORTED_GENERATION = {
    "num_beam_groups": 1, "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1.0, "typical_p": 1.0,
    "min_p": None, "penalty_alpha": None, "sequence_bias": None, "begin_suppress_tokens": None,
    "forced_decoder_ids": None, "exponential_decay_length_penalty": None,
}  # fmt: skip


def import_model(name: str) -> Bundle:
    """The model with its tokenizer and generation defaults, and with its weights as NumPy arrays."""
    local = Path(name).expanduser()
    folder = local if local.is_dir() else _download(name, ["config.json"])
    settings = read_json(folder / "config.json")
    family = _family(settings, name)
    assert family.read
    if not local.is_dir():
        tokenizer_files = [*JsonTokenizer.file_names, *MarianTokenizer.file_names, _SPIECE, *added_tokens.FILE_NAMES]
        folder = _download(name, ["*config.json", "model*.safetensors", _INDEX, *tokenizer_files])
    tensors = {key.removeprefix(family.prefix): tensor for key, tensor in _read_weights(folder, name).items()}
    generation = folder / "generation_config.json"
    generation_settings = _without_nulls(read_json(generation) if generation.exists() else settings)
    try:
        tokenizer = _tokenizer(folder, _special_ids(_without_nulls(settings) | generation_settings))
        model, tensors = family.read(Saved(settings, tensors, tokenizer))
        tokenizer = tokenizer and tokenizer.within(min(model.config.src_vocab_size, model.config.tgt_vocab_size))
        check_tokenizer(model, tokenizer)
        decoding = _decoding(generation_settings, model, tokenizer)
    except KeyError as error:
        raise InputError(f"{name}: config.json has no {error}") from error
    except (InputError, TypeError) as error:
        raise InputError(f"{name}: {error}") from error
    check_depth(model, len(tensors), name)
    names = {path: theirs.removeprefix(family.prefix) for path, theirs in family.names.items()}
    weights = to_weights(weight_shapes(model), tensors, names, family.skipped, name)
    return Bundle(model, {"params": unflatten_dict(weights, sep="/")}, tokenizer, decoding)


def _family(settings: dict, name: str) -> Family:
    model_type = settings.get("model_type")
    if model_type is None:
        raise InputError(f"{name}: config.json has neither our format_version nor Hugging Face's model_type")
    known = [key for key, family in FAMILIES.items() if family.read]
    if model_type not in known:
        raise InputError(f"{name}: model_type {model_type} is not supported, only {', '.join(known)}")
    for setting, value in FAMILIES[model_type].only.items():
        if settings.get(setting, value) != value:
            raise InputError(f"{name}: {setting}={settings[setting]} is not supported, only {value}")
    return FAMILIES[model_type]


def _download(name: str, patterns: list[str]) -> Path:
    # A mistyped path should not be sent to the Hub.
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or ("/" in name and Path(name).parent.is_dir()):
        raise InputError(f"{name} does not exist")
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"{name} is not a folder here, and the Hugging Face Hub did not give it: {reason}") from error


def _read_weights(folder: Path, name: str) -> Tensors:
    if (folder / _WEIGHTS).exists():
        return read_tensors(folder / _WEIGHTS)
    if not (folder / _INDEX).exists():
        raise InputError(
            f"{name} has no {_WEIGHTS}, and pickled weights (pytorch_model.bin) are never read; convert them with "
            "transformers: call from_pretrained on the model and its tokenizer, then save_pretrained on both"
        )
    shards = sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values()))
    return {key: tensor for shard in shards for key, tensor in read_tensors(folder / Path(shard).name).items()}


def _without_nulls(settings: dict) -> dict:
    return {key: value for key, value in settings.items() if value is not None}


def _special_ids(settings: dict) -> dict:
    end, bad_words = settings.get("eos_token_id", 0), settings.get("bad_words_ids", [])
    if isinstance(end, list) and len(end) > 1:
        raise InputError("more than one eos_token_id is not supported")
    if any(len(word) > 1 for word in bad_words):
        raise InputError("bad_words_ids of more than one token are not supported")
    end = end[0] if isinstance(end, list) else end
    pad = settings.get("pad_token_id", end)
    return {
        "pad_id": pad,
        "start_id": settings.get("decoder_start_token_id", settings.get("bos_token_id", pad)),
        "eos_id": end,
        "unused_ids": sorted({*settings.get("suppress_tokens", []), *(word[0] for word in bad_words)} - {end}),
        "forced_ids": [settings["forced_bos_token_id"]] if "forced_bos_token_id" in settings else [],
    }


def _tokenizer(folder: Path, special_ids: dict) -> BaseTokenizer | None:
    for kind in (MarianTokenizer, JsonTokenizer):
        if (folder / kind.file_names[0]).exists():
            if (folder / "target_vocab.json").exists():
                raise InputError("a tokenizer with separate_vocabs is not supported")
            # T5's SentencePiece model is kept for CTranslate2's users.
            names = [*kind.file_names, *([_SPIECE] if (folder / _SPIECE).exists() else [])]
            files = {name: read_bytes(folder / name) for name in names}
            try:
                return kind(files, special_ids | {"added_tokens": added_tokens.read_added_tokens(folder)})
            except Exception as error:  # The tokenizers library raises the base type.
                raise InputError(f"cannot read {', '.join(kind.file_names)}: {error}") from error
    if any((folder / name).exists() for name in (_SPIECE, "vocab.txt", "merges.txt")):
        raise InputError(
            "there is no tokenizer.json; make one with AutoTokenizer's from_pretrained and save_pretrained"
        )
    return None


def _decoding(settings: dict, model: Model, tokenizer: BaseTokenizer | None) -> DecodingOptions:
    for setting, neutral in _UNSUPPORTED_GENERATION.items():
        if settings.get(setting, neutral) != neutral:
            raise InputError(f"the generation setting {setting}={settings[setting]} is not supported")
    # Their lengths count the decoder's start token, and 20 is the value that they write when none was chosen.
    longest = settings.get("max_new_tokens") or (
        settings["max_length"] - 1 if settings.get("max_length", 20) != 20 else None
    )
    shortest = settings.get("min_new_tokens") or settings.get("min_length", 0) - 1
    if settings.get("repetition_penalty", 1) != 1 and settings.get("num_beams", 1) == 1:
        message = "repetition_penalty acts on log-probabilities here, so the text may differ from that of transformers"
        warnings.warn(message, stacklevel=2)
    sampling = {}
    if settings.get("do_sample"):
        sampling = {"temperature": settings.get("temperature", 1.0), "top_k": settings.get("top_k", 50) or None}
        sampling["top_p"] = settings.get("top_p")
    return DecodingOptions(
        beam_size=settings.get("num_beams", 1),
        length_penalty=settings.get("length_penalty", 1.0),
        length_offset=0.0,
        min_length=max(shortest, 1 + len(tokenizer.forced_ids if tokenizer else ())),
        max_length=longest and min(longest, model.config.max_len),
        repetition_penalty=settings.get("repetition_penalty", 1.0),
        no_repeat_ngram=settings.get("no_repeat_ngram_size", 0),
        **sampling,
    )
