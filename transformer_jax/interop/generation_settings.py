"""Converting between our `DecodingOptions` and the generation settings of transformers and CTranslate2."""

import warnings
from collections.abc import Collection
from typing import Any

from transformer_jax.data.tokenizers.languages import Languages
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.decoding.options import DecodingOptions, ignored_options
from transformer_jax.errors import InputError

_SPECIAL_IDS = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id")
# In these dicts, each setting has the value that transformers gives it when it is unset.
_SEARCH: dict[str, Any] = {
    "num_beams": 1, "length_penalty": 1.0, "early_stopping": False, "max_length": 20, "max_new_tokens": None,
    "min_length": 0, "min_new_tokens": None, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "do_sample": False,
    "temperature": 1.0, "top_k": 50, "top_p": 1.0, "renormalize_logits": False, "forced_eos_token_id": None,
    "forced_bos_token_id": None, "bad_words_ids": None, "suppress_tokens": None,
}  # fmt: skip
_REFUSED: dict[str, Any] = {
    "num_beam_groups": 1, "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1.0, "typical_p": 1.0,
    "min_p": None, "penalty_alpha": None, "sequence_bias": None, "begin_suppress_tokens": None,
    "forced_decoder_ids": None, "exponential_decay_length_penalty": None, "guidance_scale": 1, "token_healing": False,
    "stop_strings": None, "force_words_ids": None, "constraints": None, "dola_layers": None,
    "watermarking_config": None,
}  # fmt: skip
_REFUSED_IN_SAMPLING: dict[str, Any] = {"epsilon_cutoff": 0.0, "eta_cutoff": 0.0, "top_h": None}
# Ignoring these does not change the best output.
_IGNORED: dict[str, Any] = {"num_return_sequences": 1, "remove_invalid_values": False}
# These change only the speed or the extra return values. The last applies only to beam groups, which are refused.
_HARMLESS = (
    "transformers_version", "use_cache", "cache_implementation", "cache_config", "max_cache_len", "low_memory",
    "compile_config", "disable_compile", "prefill_chunk_size", "continuous_batching_config", "return_legacy_cache",
    "output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate",
    "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold",
    "assistant_early_exit", "assistant_lookbehind", "target_lookbehind", "prompt_lookup_num_tokens",
    "max_matching_ngram_size", "diversity_penalty",
)  # fmt: skip
_UNSET = _SEARCH | _REFUSED | _REFUSED_IN_SAMPLING | _IGNORED
# An older `config.json` holds these itself.
KEYS = frozenset((*_SPECIAL_IDS, *_UNSET, *_HARMLESS, "force_bos_token_to_be_generated"))
_CARRIED_BY_BOTH = (
    "beam_size", "length_penalty", "min_length", "max_length", "no_repeat_ngram", "temperature", "top_k", "top_p",
)  # fmt: skip
# Both libraries behave like this, and have no option to change it.
_LIBRARY_DEFAULTS = DecodingOptions(length_offset=0.0, score_forced=False)


def special_ids(settings: dict, config: dict) -> dict:
    """Of several end tokens, the first becomes the tokenizer's, and `stop_ids` has the others."""
    config = {**config.get("decoder", {}), **config}  # T5Gemma's are in the section of its decoder.
    settings = {key: config[key] for key in _SPECIAL_IDS if config.get(key) is not None} | settings
    end, bad_words = _as_list(settings.get("eos_token_id", 0)), settings.get("bad_words_ids", [])
    if not end:
        raise InputError("an empty eos_token_id is not supported")
    if any(len(word) > 1 for word in bad_words):
        raise InputError("bad_words_ids of more than one token are not supported")
    pad = settings.get("pad_token_id", end[0])
    return {
        "pad_id": pad,
        "start_id": settings.get("decoder_start_token_id", settings.get("bos_token_id", pad)),
        "eos_id": end[0],
        "stop_ids": end[1:],
        "unused_ids": sorted({*settings.get("suppress_tokens", []), *(word[0] for word in bad_words)} - {*end}),
        "forced_ids": _forced_ids(settings),
    }


def decoding_options(
    settings: dict, ids: dict, max_len: int, forces_a_tag: bool, has_prompt: bool = False
) -> DecodingOptions:
    """`ids` are the `special_ids`."""
    given = _UNSET | settings
    refused = _REFUSED | (_REFUSED_IN_SAMPLING if given["do_sample"] else {})
    if ids["eos_id"] in settings.get("suppress_tokens", []):
        refused["suppress_tokens"] = None
    for key, unset in refused.items():
        if given[key] != unset:
            raise InputError(
                f"the generation setting {key}={given[key]} is not supported; to decode without it, remove it from "
                "generation_config.json, or from config.json if there is none"
            )
    # In transformers, lengths count the decoder's start token, and 20 is written when no maximum was chosen.
    longest = given["max_new_tokens"] or (given["max_length"] - 1 if given["max_length"] != 20 else None)
    if has_prompt and not given["max_new_tokens"] and given["max_length"] >= max_len:
        longest = None  # Llama 2 gives its context length, which would leave no room for a prompt.
    shortest = settings.get("min_new_tokens", given["min_length"] - 1)
    sampling = {}
    if given["do_sample"]:
        sampling = {"temperature": given["temperature"], "top_k": given["top_k"] or None}
        sampling["top_p"] = settings.get("top_p")
    return DecodingOptions(
        beam_size=given["num_beams"],
        length_penalty=given["length_penalty"],
        length_offset=0.0,
        early_stopping=given["early_stopping"] is True,
        exact_stopping=given["early_stopping"] == "never" and given["num_beams"] > 1 and not sampling,
        min_length=max(shortest, 1 + max(len(ids["forced_ids"]), forces_a_tag)),
        max_length=longest and min(longest, max_len),
        repetition_penalty=given["repetition_penalty"],
        no_repeat_ngram=given["no_repeat_ngram_size"],
        renormalize=bool(given["renormalize_logits"]),
        force_end=_as_list(given["forced_eos_token_id"]) == [ids["eos_id"]],
        score_forced=False,
        stop_ids=tuple(ids["stop_ids"]),
        **sampling,
    )


def not_followed(settings: dict, ids: dict, has_prompt: bool) -> dict[str, str]:
    """The settings that may make our output differ from that of transformers, each with the reason."""
    given, end = _UNSET | settings, ids["eos_id"]
    reasons = {key: "ignored" for key in settings if key in _IGNORED or not (key in KEYS or key.startswith("_"))}
    if given["do_sample"]:
        reasons["num_beams"] = "samples are drawn without beams"
    if _as_list(given["forced_eos_token_id"]) != [end]:
        reasons["forced_eos_token_id"] = "only the end token can be forced"
    if given["num_beams"] == 1:
        reasons["repetition_penalty"] = "it applies to log-probabilities, not on logits"
    elif ids["start_id"] == end:
        reasons["repetition_penalty"] = "it does not count the start token"
    if has_prompt:
        reasons |= dict.fromkeys(("repetition_penalty", "no_repeat_ngram_size"), "it does not see the prompt")
        reasons["forced_bos_token_id"] = "ignored"
        for limit in ("min", "max"):
            if f"{limit}_new_tokens" not in settings:
                reasons[f"{limit}_length"] = "it does not count the prompt"
    return {key: reason for key, reason in reasons.items() if given.get(key) != _UNSET.get(key)}


def overruled(config: dict, settings: dict) -> list[str]:
    """The generation settings in `config.json` that `generation_config.json` does not repeat."""
    return [key for key, value in config.items() if key in _UNSET and value not in (_UNSET[key], settings.get(key))]


def _forced_ids(settings: dict) -> list[int]:
    if "forced_bos_token_id" in settings:
        return [settings["forced_bos_token_id"]]
    return [settings["bos_token_id"]] if settings.get("force_bos_token_to_be_generated") else []


def _as_list(ids: Any) -> list:
    return ids if isinstance(ids, list) else [ids]


def for_transformers(options: DecodingOptions, tokenizer: Tokenizer, rows: int, has_prompt: bool) -> dict:
    """All of `generation_config.json` but the lengths and the special ids."""
    settings: dict[str, Any] = {
        "num_beams": 1 if options.samples else options.beam_size,
        "repetition_penalty": options.repetition_penalty,
        "no_repeat_ngram_size": options.no_repeat_ngram,
        "suppress_tokens": [*tokenizer.unused_ids, *range(tokenizer.vocab_size, rows)] or None,
        "renormalize_logits": options.renormalize or None,
        "forced_eos_token_id": tokenizer.eos_id if options.force_end else None,
        "eos_token_id": [tokenizer.eos_id, *options.stop_ids] if options.stop_ids else None,
    }
    carried = {*_CARRIED_BY_BOTH, "early_stopping", "renormalize", "force_end", "stop_ids"}
    if options.samples:
        settings |= {"do_sample": True, "temperature": options.temperature}
        settings |= {"top_k": options.top_k or 0, "top_p": options.top_p}
    elif options.beam_size > 1:
        stopping = "never" if options.exact_stopping else options.early_stopping
        settings |= {"length_penalty": options.length_penalty, "early_stopping": stopping}
        carried.add("exact_stopping")
        # transformers penalises log-probabilities only in beam search, and counts the start token as a repeat.
        if tokenizer.start_id != tokenizer.eos_id:
            carried.add("repetition_penalty")
    if has_prompt:  # In transformers, these also look at the prompt.
        carried -= {"repetition_penalty", "no_repeat_ngram"}
    _warn_about_lost_options("transformers", options, tokenizer, carried)
    return {name: value for name, value in settings.items() if value is not None}


def for_ctranslate2(options: DecodingOptions, tokenizer: Tokenizer) -> str:
    """The arguments of `translate_batch`, as Python text, since the format stores none."""
    arguments: dict[str, Any] = {"beam_size": 1 if options.samples else options.beam_size}
    arguments["length_penalty"] = options.length_penalty
    their_names = {
        "n_best": "num_hypotheses", "min_length": "min_decoding_length", "max_length": "max_decoding_length",
        "max_source_tokens": "max_input_length", "no_repeat_ngram": "no_repeat_ngram_size",
        "temperature": "sampling_temperature", "top_p": "sampling_topp", "repetition_penalty": "repetition_penalty",
    }  # fmt: skip
    for ours, theirs in their_names.items():
        if getattr(options, ours) != getattr(_LIBRARY_DEFAULTS, ours):
            arguments[theirs] = getattr(options, ours)
    if options.samples:
        arguments["sampling_topk"] = options.top_k or 0
    if (languages := tokenizer.languages).target_tag in ("forced", "start"):
        arguments["target_prefix"] = (
            f"[[{languages.tag.format(languages.default('target') or 'TARGET')!r}]] * len(source)"
        )
    elif tokenizer.forced_ids:
        arguments["target_prefix"] = f"[{tokenizer.pieces(tokenizer.forced_ids)}] * len(source)"
    # CTranslate2's repetition penalty applies to logits, so it only approximates ours.
    _warn_about_lost_options(
        "CTranslate2", options, tokenizer, {*_CARRIED_BY_BOTH, "n_best", "max_source_tokens", "renormalize"}
    )
    return ", ".join(f"{name}={value}" for name, value in arguments.items())


def how_to_choose_languages(languages: Languages, library: str) -> str | None:
    """What a user of the other library must do in place of passing `source_lang` and `target_lang`."""
    source, target = (languages.tag.format(languages.default(side) or side.upper()) for side in ("source", "target"))
    if languages.target_tag in ("source", "text"):
        return f"start each source with the target language's tag, {target}, as a separate piece"
    if not languages.source_tag:
        return None
    pieces = f"{source}, the pieces and </s>" if languages.source_tag == "first" else f"the pieces, </s> and {source}"
    if library == "ctranslate2":
        return f"each source must be {pieces}"
    argument = "decoder_start_token_id" if languages.target_tag == "start" else "forced_bos_token_id"
    return f"each source must be {pieces}; generate takes the id of {target} as {argument}"


def _warn_about_lost_options(
    library: str, options: DecodingOptions, tokenizer: Tokenizer, carried: Collection[str]
) -> None:
    """Warns about each option that has an effect and is not among those `carried` over."""
    harmless = {"summarizes", "text_steps", *carried, *ignored_options(options)}
    if options.renormalize or not (tokenizer.forced_ids or options.force_end):
        harmless.add("score_forced")
    changed = {name: value for name, value in vars(options).items() if value != getattr(_LIBRARY_DEFAULTS, name)}
    if lost := [f"{name}={value}" for name, value in changed.items() if name not in harmless]:
        message = f"{library} has no equal of the decoding defaults {', '.join(lost)}, so its text may differ"
        warnings.warn(message, stacklevel=2)
