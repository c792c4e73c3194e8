"""What transformers needs beside the weights to take and give text: a tokenizer and generation settings."""

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.errors import InputError
from transformer_jax.interop import tokenizer_json
from transformer_jax.interop.generation_export import for_transformers
from transformer_jax.interop.tokenizer_export import JSON_CLASS, Files, their_tokenizer

# transformers has no cap that follows the source, and would otherwise stop after 20 tokens.
_DEFAULT_MAX_LENGTH = 512
_DEFAULT_NEW_TOKENS = 50  # As in our `generate`.


def of_encoder_decoder(bundle: Bundle) -> Files:
    config, options, tokenizer = bundle.model.config, bundle.decoding, tokenizer_of(bundle)
    files, own_settings = their_tokenizer(tokenizer, config)
    ids = _special_ids(tokenizer, start="decoder_start_token_id")
    longest = min(options.max_length or _DEFAULT_MAX_LENGTH, config.max_len)
    generation = {"max_length": 1 + longest, "min_length": 1 + options.min_length}
    if tokenizer.forced_ids:
        generation["forced_bos_token_id"] = tokenizer.forced_ids[0]
    generation |= for_transformers(options, tokenizer, config.tgt_vocab_size, has_prompt=False)
    return files | {
        "config.json": {"is_encoder_decoder": True, **ids},
        "generation_config.json": ids | generation,
        "tokenizer_config.json": _tokenizer_settings(tokenizer, files, config.max_len) | own_settings,
    }


def of_language_model(bundle: Bundle) -> Files:
    """The tokenizer makes a prompt: it has the start token if the model learned with one, and never an end token."""
    config, options, tokenizer = bundle.model.config, bundle.decoding, tokenizer_of(bundle)
    before = [tokenizer.start_id] if bundle.model.start_token else []
    files: Files = {tokenizer_json.NAME: tokenizer_json.as_json(tokenizer, before, [])}
    ids = _special_ids(tokenizer, start="bos_token_id")
    longest = min(options.max_length or _DEFAULT_NEW_TOKENS, config.max_len)
    generation = {"max_new_tokens": longest, "min_new_tokens": options.min_length}
    generation |= for_transformers(options, tokenizer, config.tgt_vocab_size, has_prompt=True)
    [start] = tokenizer.pieces([tokenizer.start_id])
    settings = {"bos_token": start, "padding_side": "left"}
    return files | {
        "config.json": ids,
        "generation_config.json": ids | generation,
        "tokenizer_config.json": _tokenizer_settings(tokenizer, files, config.max_len) | settings,
    }


def of_encoder(bundle: Bundle) -> Files:
    if (tokenizer := bundle.tokenizer) is None:
        return {}
    # A pretrained tokenizer stays as it is, since it knows how to mark a pair of texts.
    own = tokenizer.files().get(tokenizer_json.NAME)
    files: Files = {tokenizer_json.NAME: own or tokenizer_json.as_json(tokenizer, [], [tokenizer.eos_id])}
    settings = _tokenizer_settings(tokenizer, files, bundle.model.config.max_len)
    settings["model_input_names"].append("token_type_ids")
    ids = _special_ids(tokenizer, start="bos_token_id")
    if tokenizer.eos_id == tokenizer.pad_id:  # It has no end token, as BERT's own has none.
        del settings["eos_token"]
        ids = {"pad_token_id": tokenizer.pad_id}
    return files | {"config.json": ids, "tokenizer_config.json": settings}


def adds_start_token(tokenizer: BaseTokenizer) -> bool:
    return tokenizer.encode("a") == [tokenizer.start_id, *tokenizer.encode_plain(["a"])[0]]


def tokenizer_of(bundle: Bundle) -> BaseTokenizer:
    if bundle.tokenizer is None:
        raise InputError("this model cannot be exported without its tokenizer; pass the tokenizer to save")
    return bundle.tokenizer


def _special_ids(tokenizer: BaseTokenizer, start: str) -> dict:
    return {"pad_token_id": tokenizer.pad_id, "eos_token_id": tokenizer.eos_id, start: tokenizer.start_id}


def _tokenizer_settings(tokenizer: BaseTokenizer, files: Files, max_len: int) -> dict:
    pad, end, start = tokenizer.pieces([tokenizer.pad_id, tokenizer.eos_id, tokenizer.start_id])
    return {
        **JSON_CLASS,
        "pad_token": pad,
        "eos_token": end,
        **({} if start in (pad, end, *tokenizer.languages.tags) else {"bos_token": start}),
        **({"added_tokens_decoder": added} if (added := tokenizer.source_side.settings().get("added_tokens")) else {}),
        "model_max_length": max_len,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": tokenizer.target_side.settings().get("clean_up_spaces", False),
        # SentencePiece takes "</s>" in a text as characters.
        **({"split_special_tokens": True} if tokenizer_json.NAME in files and not tokenizer.is_pretrained else {}),
    }
