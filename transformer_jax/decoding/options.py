"""The options of a search, and which of them a call would ignore."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from transformer_jax.errors import InputError

MAX_BEAM_SIZE = 1024
SAMPLING = ("temperature", "top_k", "top_p")
TEXT_STEPS = ("split_sentences", "protect", "recase", "check_numbers", "check_repetition", "check_language")
SHORTEST_SUMMARY = 10  # No translator has so high a `min_length`.
_SWITCHES = ("early_stopping", "renormalize", "force_end", "score_forced", "summarizes")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodingOptions:
    """How to search for an output. Lengths are in tokens.

    Attributes:
        beam_size: Hypotheses kept at each step; 1 is greedy search.
        n_best: How many hypotheses to return, best first; when sampling, how many to draw.
        length_penalty: A hypothesis is ranked by its log-probability over
            `((length_offset + length) / (length_offset + 1)) ^ length_penalty`.
        length_offset: 5 is the paper's; 0, with a penalty of 1, ranks by the mean over tokens.
        exact_stopping: Go on until no unfinished beam can win, instead of until `beam_size` have finished.
        min_length: The fewest tokens before the end token.
        max_length: The most tokens, the end token included. If unset, 1.5 times the source's length plus 50.
        repetition_penalty: Multiplies the log-probability of a token that the hypothesis already has.
        no_repeat_ngram: No sequence of this many tokens occurs twice; 0 turns it off.
        temperature: Setting this, `top_k` or `top_p` draws samples instead of searching.
        top_k: Draw from this many of the likeliest tokens.
        top_p: Draw from the fewest tokens that together have this probability.
        seed: With the source and its index in the input, it determines the samples.
        mbr: Minimum Bayes risk decoding: generate this many candidates, and rank them by their mean chrF against
            the others. 0 turns it off.
        max_source_tokens: A longer sentence is translated in parts. A model that does not split sentences refuses it.
        early_stopping: Stop once `beam_size` hypotheses have finished. If false, go on while an unfinished one, at its
            present length, outranks the worst of those. `exact_stopping` overrides it.
        renormalize: Renormalize the probabilities after forbidden tokens are masked.
        force_end: At `max_length`, the last token is the end token.
        score_forced: Forced tokens, such as a prefix, count in the score that ranks hypotheses.
        stop_ids: Other ids that end an output, such as a chat model's end of turn. The search treats each as the end
            token, and writes the end token in its place.
        summarizes: The outputs are summaries, so no text step applies unless `text_steps` names it.
        text_steps: The steps of the text pipeline that suit the model: "split_sentences", "protect", "recase",
            "check_numbers", "check_repetition" and "check_language". Training and importing choose them.
    """

    beam_size: int = 4
    n_best: int = 1
    length_penalty: float = 0.6
    length_offset: float = 5.0
    exact_stopping: bool = False
    min_length: int = 1
    max_length: int | None = None
    repetition_penalty: float = 1.0
    no_repeat_ngram: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0
    mbr: int = 0
    max_source_tokens: int = 1024
    early_stopping: bool = True
    renormalize: bool = False
    force_end: bool = False
    score_forced: bool = True
    stop_ids: tuple[int, ...] = ()
    summarizes: bool = False
    text_steps: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        for name, (kind, least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | kind) and least <= value <= most):
                what = "a whole number" if kind is int else "a number"
                raise InputError(f"{name} must be {what} from {least} to {most}, not {value!r}")
        for name in _SWITCHES:
            if getattr(self, name) not in (True, False):
                raise InputError(f"{name} must be true or false, not {getattr(self, name)!r}")
        if not isinstance(self.stop_ids, list | tuple) or any(type(i) is not int or i < 0 for i in self.stop_ids):
            raise InputError(f"stop_ids must be a list of token ids, not {self.stop_ids!r}")
        object.__setattr__(self, "stop_ids", tuple(self.stop_ids))
        if self.text_steps is not None:
            if not isinstance(self.text_steps, list | tuple) or any(step not in TEXT_STEPS for step in self.text_steps):
                raise InputError(
                    f"text_steps must be a list of some of {', '.join(TEXT_STEPS)}, not {self.text_steps!r}"
                )
            object.__setattr__(self, "text_steps", tuple(self.text_steps))
        if self.max_length is not None and self.min_length > self.max_length:
            raise InputError(f"min_length ({self.min_length}) is more than max_length ({self.max_length})")
        if self.n_best > self.width:
            limit = "mbr" if self.mbr else "beam_size"
            raise InputError(f"n_best ({self.n_best}) is more than {limit} ({getattr(self, limit)})")
        if self.samples and self.exact_stopping:
            raise InputError("exact_stopping cannot be combined with sampling (temperature, top_k, top_p)")

    @property
    def samples(self) -> bool:
        return any(getattr(self, name) is not None for name in SAMPLING)

    @property
    def candidates(self) -> int:
        """How many hypotheses the search must deliver."""
        return self.mbr or self.n_best

    @property
    def width(self) -> int:
        """How many hypotheses are alive at once."""
        return self.candidates if self.samples else max(self.beam_size, self.mbr)

    def source_limit(self, max_len: int) -> int:
        return min(self.max_source_tokens, max_len)

    def changed(self, **changes: Any) -> "DecodingOptions":
        """These options, with what a caller asked for in place of the defaults. One that contradicts it gives way."""
        known = [field.name for field in dataclasses.fields(self)]
        if unknown := [name for name in changes if name not in known]:
            raise InputError(f"unknown decoding option {unknown[0]}; the options are {', '.join(known)}")
        changes = {name: value for name, value in changes.items() if value is not None}
        implied: dict[str, Any] = {}
        if isinstance(changes.get("n_best"), int):
            implied["beam_size"] = max(self.beam_size, changes["n_best"])
        if changes.get("summarizes"):
            implied["text_steps"] = ()
        if "beam_size" in changes and not changes.keys() & {*SAMPLING}:
            implied |= dict.fromkeys(SAMPLING)
        # transformers' early_stopping="never" is stored as exact stopping, and their beam of one is still greedy.
        is_greedy = changes.get("beam_size") == 1 and not self.early_stopping
        if is_greedy or changes.keys() & {*SAMPLING, "early_stopping"}:
            implied["exact_stopping"] = False
        options = dataclasses.replace(self, **implied | changes)
        if options.samples and changes.get("beam_size", 1) > 1:
            raise InputError("beam_size cannot be combined with sampling (temperature, top_k, top_p); use n_best")
        return options


class _Overrides(TypedDict, total=False):
    """A function's `**options` may not repeat one of its parameters, so two fields come in subclasses."""

    beam_size: int | None
    length_penalty: float | None
    length_offset: float | None
    exact_stopping: bool | None
    min_length: int | None
    repetition_penalty: float | None
    no_repeat_ngram: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    mbr: int | None
    max_source_tokens: int | None
    early_stopping: bool | None
    renormalize: bool | None
    force_end: bool | None
    score_forced: bool | None
    stop_ids: Sequence[int] | None
    summarizes: bool | None
    text_steps: Sequence[str] | None


class SearchOverrides(_Overrides, total=False):
    """For functions that have `max_length` as a parameter."""

    n_best: int | None


class NBestOverrides(_Overrides, total=False):
    """For functions that have `n_best` as a parameter."""

    max_length: int | None


class DecodingOverrides(SearchOverrides, NBestOverrides, total=False):
    """The fields of `DecodingOptions` as keyword arguments, for type checkers. None keeps the model's default."""


def defaults_of(tokenizer: object) -> DecodingOptions:
    """A loaded tokenizer carries its model's defaults, so that the triple from `load` loses nothing."""
    return getattr(tokenizer, "decoding", None) or DecodingOptions()


_RANGES: dict[str, tuple[Any, float, float]] = {
    "n_best": (int, 1, MAX_BEAM_SIZE),
    "beam_size": (int, 1, MAX_BEAM_SIZE),
    "length_penalty": (float, -10, 10),
    "length_offset": (float, 0, 1000),
    "min_length": (int, 0, math.inf),
    "max_length": (int, 1, math.inf),
    "repetition_penalty": (float, 0.01, 100),
    "no_repeat_ngram": (int, 0, 64),
    "temperature": (float, 1e-6, 100),
    "top_k": (int, 1, math.inf),
    "top_p": (float, 1e-6, 1),
    "seed": (int, 0, math.inf),
    "mbr": (int, 0, MAX_BEAM_SIZE),
    "max_source_tokens": (int, 2, math.inf),
}


_RANKING = ("length_penalty", "length_offset", "score_forced", "renormalize")


def chosen_options(
    defaults: DecodingOptions,
    given: Mapping[str, Any],
    also_ignored: Mapping[str, str] | None = None,
    stacklevel: int = 3,
) -> DecodingOptions:
    """`also_ignored` has the options that this kind of call never follows, each with the reason."""
    if arrays := [name for name, value in given.items() if getattr(value, "ndim", 0)]:
        raise InputError(f"{arrays[0]} must be one value for all the texts, not an array")
    plain = {name: value.item() if isinstance(value, np.generic) else value for name, value in given.items()}
    options, asked = defaults.changed(**plain), [name for name, value in plain.items() if value is not None]
    ignored = {**ignored_options(options), **(also_ignored or {})}
    for name in filter(ignored.__contains__, asked):
        warnings.warn(f"{name} has no effect on the text: {ignored[name]}", stacklevel=stacklevel)
    return options


def ignored_options(options: DecodingOptions) -> dict[str, str]:
    """The options that cannot change the text, given the others, each with the reason."""
    ignored = {}
    if not options.samples:
        ignored["seed"] = "it decides samples; add temperature, top_k or top_p"
    elif options.top_k == 1:
        ignored |= dict.fromkeys(
            ("seed", "temperature", "top_p"), "top_k is 1, which leaves one token to draw; raise it"
        )
    if options.samples or options.width == 1 or options.exact_stopping:
        ignored["early_stopping"] = "it needs a beam_size above 1, without exact_stopping"
    if options.length_penalty == 0:
        ignored["length_offset"] = "length_penalty is 0"
    if options.samples and (options.mbr or options.n_best == 1):
        ignored |= dict.fromkeys(_RANKING, "samples are drawn, and not ranked by it")
    elif options.width == 1 and not options.exact_stopping:
        ignored |= dict.fromkeys(_RANKING, "greedy search has no beams to rank; raise beam_size")
    if options.mbr > options.beam_size and not options.samples:
        ignored["beam_size"] = f"mbr widens the beam to {options.mbr}"
    if options.mbr == 1:
        ignored["mbr"] = "one candidate leaves no choice; raise it"
    return ignored
