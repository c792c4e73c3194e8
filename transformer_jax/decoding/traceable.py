"""Beam search and sampling on a fixed batch that can be called under `jit`, for a model or for any step function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Shaped

from transformer_jax.decoding.options import SAMPLING, DecodingOptions, SearchOverrides, chosen_options
from transformer_jax.decoding.search import advance
from transformer_jax.decoding.search_state import FREE, Constraints, Hypotheses, SearchState, Settings, initial_state
from transformer_jax.decoding.steps import mean_probability
from transformer_jax.errors import InputError
from transformer_jax.model.transformer import Transformer
from transformer_jax.model.variants.decoder_only import LanguageModel

Cache = TypeVar("Cache")

_LOWEST_TEMPERATURE = 1e-6
_TEXT_ONLY_OPTIONS = dict.fromkeys(("max_source_tokens", "summarizes", "text_steps"), "the search takes ids, not text")


def generate_ids(
    model: Transformer | LanguageModel,
    variables: Mapping[str, Any],
    src: Shaped[ArrayLike, "batch length *features"],
    src_mask: Shaped[ArrayLike, "batch length"] | None = None,
    *,
    start_id: int | Int[Array, "batch"] | None = None,
    eos_id: int,
    max_length: int,
    pad_id: int = 0,
    key: Array | None = None,
    banned_ids: Sequence[int] = (),
    **options: Unpack[SearchOverrides],
) -> Int[Array, "batch *n_best max_length"]:
    """Each row's output ids, decoded with a KV cache. It can be called under `jit`, and gives no gradient.

    With a `key` it samples, and otherwise it runs beam search. The result is `[batch, max_length]`, or with `n_best`
    above 1, `[batch, n_best, max_length]`. An output has no start id; it ends with `eos_id` unless it was cut off.

    Args:
        model: A `Transformer`, or a `LanguageModel`.
        variables: Its variables.
        src: The sources. For a language model, the prompts, of at least one token each and padded on the right.
        src_mask: False on the padding of `src`.
        start_id: The decoder's first input, or one for each row. A language model starts from its prompt instead.
        eos_id: The token that ends an output.
        max_length: The most tokens in an output, the end token included.
        pad_id: The id that pads each output. `cross_entropy` ignores a negative id, such as -1.
        key: The PRNG key to sample with.
        banned_ids: Tokens that are never chosen.
        **options: Fields of `DecodingOptions`. `temperature`, `top_k` and `top_p` may be traced. `min_length` is 0
            by default, so that samples follow the model's own distribution.
    """
    if not isinstance(model, Transformer | LanguageModel):
        raise InputError(f"generate_ids takes a Transformer or a LanguageModel, not a {type(model).__name__}")
    if model.has_encoder == (start_id is None):
        raise InputError("a Transformer needs start_id, and a LanguageModel takes none: it starts from its prompt")
    if key is None and any(options.get(name) is not None for name in (*SAMPLING, "seed")):
        raise InputError("sampling needs a PRNG key; pass key=jax.random.key(...), and a new one for each call")
    chosen, settings = _options_and_settings(DecodingOptions(min_length=0), {**options, "max_length": max_length}, key)
    bound, src = model.bind(jax.lax.stop_gradient(variables)), jnp.asarray(src)
    is_real, batch = None if src_mask is None else jnp.asarray(src_mask, bool), src.shape[0]
    if isinstance(bound, Transformer):
        start = jnp.broadcast_to(jnp.asarray(start_id), batch)
        cache = bound.init_cache(bound.encode(src, is_real), max_length, is_real, chosen.width)
    else:  # The prompt's last token is the search's first input.
        last = (jnp.full(batch, src.shape[1]) if is_real is None else is_real.sum(axis=1)) - 1
        start = src[jnp.arange(batch), last]
        cache = bound.prefill(src, last, src.shape[1] - 1 + max_length, chosen.width)

    def step(tokens: Array, cache: Any) -> Any:
        return model.apply(bound.variables, tokens, cache, method="decode_step")

    constraints = _constraints(start, None, chosen, settings, key)
    best = _search(step, type(cache).follow, cache, constraints, chosen, eos_id, banned_ids)
    ids = jnp.where(jnp.arange(max_length) < best.lengths[..., None], best.tokens, pad_id)
    return ids if chosen.n_best > 1 else ids[:, 0]


def beam_search(
    step: Callable[[Int[Array, "rows"], Cache], tuple[Float[Array, "rows vocab"], Cache]],
    cache: Cache,
    start_tokens: Int[Array, "batch"],
    *,
    eos_id: int,
    max_length: int,
    prefix: Int[Array, "batch forced"] | None = None,
    banned_ids: Sequence[int] = (),
    key: Array | None = None,
    **options: Unpack[SearchOverrides],
) -> Hypotheses:
    """The `n_best` outputs for each row, best first, from any step function. It can be called under `jit`.

    The result has `tokens` and `token_scores` as `[batch, n_best, max_length]`, and `lengths`, `scores` and
    `hit_cap` (whether it was cut off at `max_length`) as `[batch, n_best]`. An unused entry has the score -inf.

    Args:
        step: Takes each row's last token and the cache; returns the next token's logits and the new cache.
        cache: Any pytree whose arrays have the batch axis first. Its rows are repeated and reordered for beams.
        start_tokens: Each row's first input.
        eos_id: The token that ends an output.
        max_length: The most tokens in an output, the end token included.
        prefix: Tokens that each output must start with, padded with -1.
        banned_ids: Tokens that are never chosen.
        key: A PRNG key to sample with, in place of `seed`.
        **options: Fields of `DecodingOptions`, such as `beam_size`. `temperature`, `top_k` and `top_p` may be traced.
    """
    chosen, settings = _options_and_settings(DecodingOptions(), {**options, "max_length": max_length}, key)
    batch, beams = len(start_tokens), chosen.width

    def step_beams(tokens: Array, cache: Cache) -> tuple[Array, Cache]:
        logits, cache = step(tokens.ravel(), cache)
        return logits.reshape(batch, beams, -1), cache

    def follow(cache: Cache, parents: Array) -> Cache:
        rows = (jnp.arange(batch)[:, None] * beams + parents).ravel()
        return jax.tree.map(lambda array: array[rows], cache)

    cache = jax.tree.map(lambda array: jnp.repeat(array, beams, axis=0), cache)
    constraints = _constraints(jnp.asarray(start_tokens), prefix, chosen, settings, key)
    return _search(step_beams, follow, cache, constraints, chosen, eos_id, banned_ids)


def _options_and_settings(
    defaults: DecodingOptions, given: dict[str, Any], key: Array | None
) -> tuple[DecodingOptions, Settings]:
    """A traced option cannot be validated, so the static options get a placeholder, and `Settings` gets the array."""
    arrays = {name: given[name] for name in SAMPLING if isinstance(given.get(name), jax.Array)}
    given = given | {name: 2 if name == "top_k" else 1.0 for name in arrays}
    if key is not None:
        if given.get("seed") is not None:
            raise InputError("give either key or seed, not both")
        given["temperature"] = 1.0 if given.get("temperature") is None else given["temperature"]
    if "temperature" in arrays:  # One that is annealed to 0 ends in greedy search, not in NaN.
        arrays["temperature"] = jnp.maximum(arrays["temperature"], _LOWEST_TEMPERATURE)
    options = chosen_options(defaults, given, _TEXT_ONLY_OPTIONS, stacklevel=4)
    if options.mbr:
        raise InputError("mbr compares texts, so it needs a Translator")
    return options, Settings.of(options)._replace(**arrays)


def _constraints(
    start: Array, prefix: Array | None, options: DecodingOptions, settings: Settings, key: Array | None
) -> Constraints:
    assert options.max_length
    batch, forced = len(start), jnp.full((len(start), options.max_length), FREE)
    if key is None:
        seed = jax.random.key(options.seed, impl="threefry2x32")
        keys = jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(seed, jnp.arange(batch)))
    else:
        keys = jax.random.bits(key, (batch, 2), jnp.uint32)
    return Constraints(
        start=start,
        max_length=jnp.full(batch, options.max_length),
        prefix=forced if prefix is None else forced.at[:, : prefix.shape[1]].set(prefix),
        keys=keys,
        terms=jnp.zeros((batch, 0, 1), jnp.int32),
        candidates=jnp.full(batch, options.candidates),
        settings=Settings(*(jnp.full(batch, value) for value in settings)),
    )


def _search(
    step: Callable,
    follow: Callable,
    cache: Any,
    constraints: Constraints,
    options: DecodingOptions,
    eos_id: int,
    banned_ids: Sequence[int],
) -> Hypotheses:
    def take_step(carry: tuple[SearchState, Any]) -> tuple[SearchState, Any]:
        state, cache = carry
        logits, cache = step(state.last_tokens, cache)
        banned = jnp.isin(jnp.arange(logits.shape[-1]), jnp.array(banned_ids, int))
        log_probs = mean_probability([logits.astype(jnp.float32)])
        state, parents = advance(state, log_probs, constraints, options, eos_id, banned)
        return state, follow(cache, parents)

    state = initial_state(constraints, options.width, options.samples)
    state, _ = jax.lax.while_loop(lambda carry: ~carry[0].done.all(), take_step, (state, cache))
    return jax.tree.map(lambda array: array[:, : options.n_best], state.finished)
