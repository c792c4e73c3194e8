"""A call's decoding options, with a warning for each one given that cannot act beside the others."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.errors import InputError

_RANKING = ("length_penalty", "length_offset", "score_forced", "renormalize")


def chosen_options(
    defaults: DecodingOptions, given: Mapping[str, Any], also_idle: Mapping[str, str] | None = None
) -> DecodingOptions:
    """`also_idle` has the options that this kind of call never follows, each with the reason."""
    if arrays := [name for name, value in given.items() if getattr(value, "ndim", 0)]:
        raise InputError(f"{arrays[0]} must be one value for all the texts, not an array")
    plain = {name: value.item() if isinstance(value, np.generic) else value for name, value in given.items()}
    options, asked = defaults.changed(**plain), [name for name, value in plain.items() if value is not None]
    idle = {**idle_options(options), **(also_idle or {})}
    for name in filter(idle.__contains__, asked):
        warnings.warn(f"{name} has no effect on the text: {idle[name]}", stacklevel=3)
    return options


def idle_options(options: DecodingOptions) -> dict[str, str]:
    """The options that cannot change the text, given the others, each with the reason."""
    idle = {}
    if not options.samples:
        idle["seed"] = "it decides samples; add temperature, top_k or top_p"
    elif options.top_k == 1:
        idle |= dict.fromkeys(("seed", "temperature", "top_p"), "top_k is 1, which leaves one token to draw; raise it")
    if options.samples or options.width == 1 or options.exact_stopping:
        idle["early_stopping"] = "it needs a beam_size above 1, without exact_stopping"
    if options.length_penalty == 0:
        idle["length_offset"] = "length_penalty is 0"
    if options.samples and (options.mbr or options.n_best == 1):
        idle |= dict.fromkeys(_RANKING, "samples are drawn, and not ranked by it")
    elif options.width == 1 and not options.exact_stopping:
        idle |= dict.fromkeys(_RANKING, "greedy search has no beams to rank; raise beam_size")
    if options.mbr > options.beam_size and not options.samples:
        idle["beam_size"] = f"mbr widens the beam to {options.mbr}"
    if options.mbr == 1:
        idle["mbr"] = "one candidate leaves no choice; raise it"
    return idle
