"""Whisper. Its layers have BART's names, and its generation settings also describe its task and language tokens."""

import contextlib
from typing import Any

import langcodes
import numpy as np

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.data.audio import SAMPLE_RATE
from transformer_jax.data.tokenizers.languages import Languages, matching_codes
from transformer_jax.data.tokenizers.pretrained import TOKENIZER_JSON, VOCAB_JSON, JsonVocabulary
from transformer_jax.data.tokenizers.speech_tokens import LANGUAGE_TAG, TASKS, SpeechTokens, with_defaults
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.interop import tokenizer_json
from transformer_jax.interop.config_mapping import Settings, to_config
from transformer_jax.interop.families import bart
from transformer_jax.interop.families.family import Family, Saved
from transformer_jax.interop.tokenizer_files import MERGES, TokenizerFolder, read_tokenizer, require_tokenizer
from transformer_jax.interop.weight_mapping import Tensors, to_tensors
from transformer_jax.model.variants.whisper import Whisper

PREPROCESSOR = "preprocessor_config.json"
BLOCKS: dict[str, Any] = {"positions": "learned", "pre_norm": True, "output_bias": False, "scale_embeddings": False}
_NOT_AS_IN_BART = ("max_position_embeddings", "scale_embedding")
SETTINGS: Settings = {key: field for key, field in bart.SETTINGS.items() if key not in _NOT_AS_IN_BART} | {
    "max_target_positions": "max_len",
    "dropout": ("dropout", 0.0),
}
NAMES = {
    "conv1": "model.encoder.conv1",
    "conv2": "model.encoder.conv2",
    "frame_positions": "model.encoder.embed_positions",
    **{path: name for path, name in bart.NAMES.items() if path.startswith(("encoder/", "tgt_embedding/", "decoder/"))},
    "output": "proj_out",
}
_CONVOLUTIONS = ("encoder.conv1.weight", "encoder.conv2.weight")
_SPEC_AUGMENT = (
    "apply_spec_augment", "mask_time_prob", "mask_time_length", "mask_time_min_masks", "mask_feature_prob",
    "mask_feature_length", "mask_feature_min_masks",
)  # fmt: skip
# `Transcriber` builds the decoder's prompt and finds the timestamps by itself.
_GENERATION_KEYS = (
    "forced_decoder_ids", "begin_suppress_tokens", "lang_to_id", "task_to_id", "is_multilingual", "alignment_heads",
    "no_timestamps_token_id", "prev_sot_token_id", "max_initial_timestamp_index", "return_timestamps", "task",
)  # fmt: skip
_ENGLISH_ONLY_VOCAB_SIZE, _END_OF_TEXT = 51864, "<|endoftext|>"


def _read(saved: Saved) -> tuple[Whisper, Tensors]:
    settings, tensors = saved.settings, dict(saved.tensors)
    tied = settings.get("tie_word_embeddings", True) and saved.is_copy("proj_out.weight", "decoder.embed_tokens.weight")
    for name, tensor in saved.tensors.items():
        if name in _CONVOLUTIONS:
            tensors[name] = tensor.swapaxes(1, 2).reshape(len(tensor), -1)
        elif name.endswith("k_proj.weight"):  # A bias on the keys cancels in the softmax, so Whisper has none.
            tensors.setdefault(name.removesuffix("weight") + "bias", np.zeros(len(tensor), np.float32))
    model = Whisper(
        to_config(settings, SETTINGS, **BLOCKS, tie_output=tied),
        num_mel_bins=settings["num_mel_bins"],
        source_positions=settings["max_source_positions"],
        alignment_heads=tuple(map(tuple, saved.generation.get("alignment_heads", ()))),
    )
    return model, tensors


def _write(model: Whisper, weights: Tensors) -> tuple[dict, Tensors]:
    tensors = to_tensors({path: w for path, w in weights.items() if not path.endswith("/key/bias")}, NAMES)
    tensors |= {f"model.{name}": as_convolution(tensors[f"model.{name}"]) for name in _CONVOLUTIONS}
    settings = {"num_mel_bins": model.num_mel_bins, "max_source_positions": model.source_positions}
    settings |= {"tie_word_embeddings": model.config.tie_output, "scale_embedding": False}
    return {"architectures": ["WhisperForConditionalGeneration"], **settings}, tensors


def as_convolution(matrix: np.ndarray) -> np.ndarray:
    """From `[out, 3 * in]` to PyTorch's `[out, in, 3]`."""
    return np.ascontiguousarray(matrix.reshape(len(matrix), 3, -1).swapaxes(1, 2))


def _tokenizer(folder: TokenizerFolder) -> Tokenizer | None:
    if not folder.has(TOKENIZER_JSON) and folder.has(MERGES):  # As transformers 4 saves a fine-tuned Whisper.
        files = folder.read([VOCAB_JSON, MERGES])
        converted = tokenizer_json.from_byte_level_bpe(files[VOCAB_JSON], files[MERGES], _END_OF_TEXT)
        tokenizer = folder.tokenizer(JsonVocabulary, {TOKENIZER_JSON: converted}, folder.added_tokens())
        tokenizer = Tokenizer(tokenizer.target.with_tokens((), ()))  # Exports need the added tokens inside the file.
    elif not (read := read_tokenizer(folder)):
        return None
    else:
        tokenizer = read
    # An English-only model has the language tokens too, but was never trained on them.
    if not folder.generation.get("is_multilingual", folder.config["vocab_size"] != _ENGLISH_ONLY_VOCAB_SIZE):
        return tokenizer.replace(languages=Languages(sources=("en",)))

    # A fine-tuned model may have a default language and task, by name, or in older files as forced ids.
    codes, generation = SpeechTokens.language_codes(tokenizer), folder.generation
    forced = dict(generation.get("forced_decoder_ids") or folder.config.get("forced_decoder_ids") or ())
    language = _code_of(generation["language"], codes) if "language" in generation else codes.get(forced.get(1, -1))
    translates = tokenizer.target.id_of("<|translate|>") in forced.values()
    translates = generation["task"] == "translate" if "task" in generation else translates
    languages = Languages(tag=LANGUAGE_TAG, sources=tuple(codes.values()))
    return tokenizer.replace(languages=with_defaults(languages, language, "translate" if translates else "transcribe"))


def _code_of(language: str, codes: dict[int, str]) -> str | None:
    """For "de", "<|de|>" or "german". The names come with the extra `speech`."""
    with contextlib.suppress(ImportError, LookupError):
        code = language.strip("<|>")
        return matching_codes(code if code in codes.values() else str(langcodes.find(code, "en")), [*codes.values()])[0]
    return None


def _followed_keys(generation: dict, tokenizer: Tokenizer | None) -> list[str]:
    return [*_GENERATION_KEYS, *["language"] * bool(tokenizer and tokenizer.languages.default("source"))]


def generation_settings(bundle: Bundle) -> dict:
    """What the `generate` method of transformers' Whisper needs beside the usual settings."""
    tokenizer = require_tokenizer(bundle)
    tokens = SpeechTokens(tokenizer)
    settings = {
        "is_multilingual": tokens.is_multilingual,
        "alignment_heads": bundle.model.timing_heads,
        "suppress_tokens": list(tokenizer.unused_ids),  # Without the timestamp tokens, which old tokenizers lack.
        "begin_suppress_tokens": [*tokenizer.encode_plain([" "])[0], tokenizer.eos_id],
        "no_timestamps_token_id": tokens.no_timestamps,
        "prev_sot_token_id": tokens.previous,
        "max_initial_timestamp_index": 50,
        "max_length": min(1 + (bundle.decoding.max_length or np.inf), bundle.model.config.max_len),
    }
    if tokens.is_multilingual:
        settings["lang_to_id"] = {LANGUAGE_TAG.format(code): token for code, token in tokens.languages.items()}
        settings["task_to_id"] = {task: tokens.tasks[task] for task in TASKS}
        settings |= {"language": tokenizer.languages.source, "task": tokens.find_task(None)}
    return settings


def preprocessor_settings(model: Whisper) -> dict:
    return {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "processor_class": "WhisperProcessor",
        "feature_size": model.num_mel_bins,
        "sampling_rate": SAMPLE_RATE,
        "chunk_length": model.window_samples // SAMPLE_RATE,
    }


def _more_files(bundle: Bundle) -> dict[str, dict]:
    return {"generation_config.json": generation_settings(bundle), PREPROCESSOR: preprocessor_settings(bundle.model)}


FAMILY = Family(
    title="Whisper",
    settings=SETTINGS,
    names=NAMES,
    read=_read,
    read_tokenizer=_tokenizer,
    prefix="model.",
    skipped=(r"proj_out\.weight",),
    only={"scale_embedding": False},
    known=(
        *("num_mel_bins", "max_source_positions", "num_hidden_layers", "init_std", "median_filter_width"),
        *("classifier_proj_size", "use_weighted_layer_sum", *bart.DROPOUTS, *_SPEC_AUGMENT),
    ),
    followed_generation_keys=_followed_keys,
    unlike_in_training=bart.FAMILY.unlike_in_training,
    models=(Whisper,),
    blocks=BLOCKS,
    carried=("tie_output",),
    write=_write,
    write_tokenizer=lambda tokenizer, _: (
        {TOKENIZER_JSON: tokenizer.files()[TOKENIZER_JSON]},
        {"tokenizer_class": "WhisperTokenizer", "additional_special_tokens": SpeechTokens(tokenizer).special_pieces},
    ),
    more_files=_more_files,
)
