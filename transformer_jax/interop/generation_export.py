"""Our decoding defaults in the terms of other libraries, with a warning of each one that they have no terms for."""

import warnings
from collections.abc import Collection
from typing import Any

from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.data.tokenizers.languages import Languages
from transformer_jax.decoding.chosen_options import idle_options
from transformer_jax.decoding.options import DecodingOptions

_CARRIED_BY_BOTH = (
    "beam_size", "length_penalty", "min_length", "max_length", "no_repeat_ngram", "temperature", "top_k", "top_p",
)  # fmt: skip
# Where their fixed behaviour is not that of our default.
_THEIR_WAY = DecodingOptions(length_offset=0.0, score_forced=False)


def for_transformers(options: DecodingOptions, tokenizer: BaseTokenizer, rows: int, has_prompt: bool) -> dict:
    """All of `generation_config.json` but the lengths and the special ids."""
    settings: dict[str, Any] = {
        "num_beams": 1 if options.samples else options.beam_size,
        "repetition_penalty": options.repetition_penalty,
        "no_repeat_ngram_size": options.no_repeat_ngram,
        "suppress_tokens": [*tokenizer.unused_ids, *range(tokenizer.vocab_size, rows)] or None,
        "renormalize_logits": options.renormalize or None,
        "forced_eos_token_id": tokenizer.eos_id if options.force_end else None,
    }
    carried = {*_CARRIED_BY_BOTH, "early_stopping", "renormalize", "force_end"}
    if options.samples:
        settings |= {"do_sample": True, "temperature": options.temperature}
        settings |= {"top_k": options.top_k or 0, "top_p": options.top_p}
    elif options.beam_size > 1:
        stopping = "never" if options.exact_stopping else options.early_stopping
        settings |= {"length_penalty": options.length_penalty, "early_stopping": stopping}
        carried.add("exact_stopping")
        # Only their beams penalise log-probabilities, and they count the start token as a repeat.
        if tokenizer.start_id != tokenizer.eos_id:
            carried.add("repetition_penalty")
    if has_prompt:  # Theirs see it.
        carried -= {"repetition_penalty", "no_repeat_ngram"}
    _warn_of_lost("transformers", options, tokenizer, carried)
    return {name: value for name, value in settings.items() if value is not None}


def for_ctranslate2(options: DecodingOptions, tokenizer: BaseTokenizer) -> str:
    """The arguments of `translate_batch`, as Python text, since the format stores none."""
    arguments: dict[str, Any] = {"beam_size": 1 if options.samples else options.beam_size}
    arguments["length_penalty"] = options.length_penalty
    their_names = {
        "n_best": "num_hypotheses", "min_length": "min_decoding_length", "max_length": "max_decoding_length",
        "max_source_tokens": "max_input_length", "no_repeat_ngram": "no_repeat_ngram_size",
        "temperature": "sampling_temperature", "top_p": "sampling_topp", "repetition_penalty": "repetition_penalty",
    }  # fmt: skip
    for ours, theirs in their_names.items():
        if getattr(options, ours) != getattr(_THEIR_WAY, ours):
            arguments[theirs] = getattr(options, ours)
    if options.samples:
        arguments["sampling_topk"] = options.top_k or 0
    if (languages := tokenizer.languages).target_tag in ("forced", "start"):
        arguments["target_prefix"] = (
            f"[[{languages.tag.format(languages.default('target') or 'TARGET')!r}]] * len(source)"
        )
    elif tokenizer.forced_ids:
        arguments["target_prefix"] = f"[{tokenizer.pieces(tokenizer.forced_ids)}] * len(source)"
    # Their repetition penalty acts on logits, so it is only the nearest thing.
    _warn_of_lost("CTranslate2", options, tokenizer, {*_CARRIED_BY_BOTH, "n_best", "max_source_tokens", "renormalize"})
    return ", ".join(f"{name}={value}" for name, value in arguments.items())


def how_to_choose_languages(languages: Languages, library: str) -> str | None:
    """What a user of the other library must do that our `source_lang` and `target_lang` do."""
    source, target = (languages.tag.format(languages.default(side) or side.upper()) for side in ("source", "target"))
    if languages.target_tag in ("source", "text"):
        return f"start each source with the target language's tag, {target}, as a piece of its own"
    if not languages.source_tag:
        return None
    pieces = f"{source}, the pieces and </s>" if languages.source_tag == "first" else f"the pieces, </s> and {source}"
    if library == "ctranslate2":
        return f"each source must be {pieces}"
    argument = "decoder_start_token_id" if languages.target_tag == "start" else "forced_bos_token_id"
    return f"each source must be {pieces}; generate takes the id of {target} as {argument}"


def _warn_of_lost(library: str, options: DecodingOptions, tokenizer: BaseTokenizer, carried: Collection[str]) -> None:
    """An option that an export does not name is lost, unless it has no effect."""
    spared = {"summarizes", "text_steps", *carried, *idle_options(options)}
    if options.renormalize or not (tokenizer.forced_ids or options.force_end):
        spared.add("score_forced")
    changed = {name: value for name, value in vars(options).items() if value != getattr(_THEIR_WAY, name)}
    if lost := [f"{name}={value}" for name, value in changed.items() if name not in spared]:
        message = f"{library} has no equal of the decoding defaults {', '.join(lost)}, so its text may differ"
        warnings.warn(message, stacklevel=2)
