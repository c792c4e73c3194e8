"""How a layer or a stack makes its blocks from their names, and calls them.

Our blocks are called as they are. A user's block gets what its fields and its `__call__` name, and its masks as arrays.
"""

import contextvars
import functools
import inspect
from collections.abc import Collection, Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from transformer_jax import registry
from transformer_jax.errors import InputError
from transformer_jax.model.config import TransformerConfig
from transformer_jax.ops.masks import Mask, StructuredMask, real_tokens, segment_positions, structured

_SIGNATURES = {
    "attention": "x, context, mask, *, query_positions, key_positions, is_cross, bias, train",
    "feed_forward": "x, *, is_real, train",
    "encoder_layer": "x, mask, *, positions, bias, train",
    "decoder_layer": "x, memory, mask, memory_mask, *, positions, memory_positions, bias, train",
}
# `**options` gets only what our own blocks take, so that it can be passed on to them.
_PASSED_ON = ("mask", "memory_mask", "bias", "train")
# With a default, such a parameter would keep it, and the block would run unmasked or with the wrong dropout.
_LOOK_ALIKES = {"mask", "positions", "deterministic", "training", "is_training"}

# Whose tokens the layer in progress has: its own and the memory's. An array mask no longer says where sentences
# start, and a user's layer that calls ours should not have to pass that on.
_segments: contextvars.ContextVar[tuple] = contextvars.ContextVar("segments", default=(None, None))


def is_ours(block: Any) -> bool:
    return getattr(type(block).__call__, "__module__", "").startswith("transformer_jax.")


def parameters(block: Any) -> Mapping[str, inspect.Parameter]:
    return _signature(block.__class__).parameters


def require_blocks(config: TransformerConfig) -> None:
    """Refuses a name that nothing is registered under."""
    for kind, name in config.blocks.items():
        registry.look_up(kind, name)


def new_block(kind: str, owner: Any, is_cross: bool = False) -> nn.Module:
    """The block that the owner's config names, with those of the owner's settings that it has fields for."""
    config, name = owner.config, owner.config.blocks[kind]
    make = registry.look_up(kind, name)
    fields, title = inspect.signature(make).parameters, f"the {kind} {name!r}"
    if "config" not in fields:
        raise InputError(f"{title} needs the field `config: tj.TransformerConfig`")
    values = {field: getattr(owner, field) for field in ("config", "dtype", "attention_backend", "activation_dtype")}
    for field, (value, asked_by) in _options(kind, config, is_cross).items():
        if asked_by and field not in fields and not getattr(make, "uses_named_blocks", False):
            raise InputError(
                f"{title} would ignore {asked_by}; change that, or give the block the field `{field}` and use it"
            )
        if field in fields and (asked_by or fields[field].default is inspect.Parameter.empty):
            values[field] = value
    for field, own in fields.items():
        if field not in values and own.default is own.empty and own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD):
            raise InputError(f"{title} needs a default for its field `{field}`")
    block = make(**{field: value for field, value in values.items() if field in fields})
    if not (isinstance(block, nn.Module) and callable(block)):
        raise InputError(f"{title} must be a flax.linen.Module with `__call__(self, {_SIGNATURES[kind]})`")
    if strays := _LOOK_ALIKES.intersection(parameters(block)).difference(_names(kind)):
        raise _wrong_signature(block, kind, f"it would never be given `{min(strays)}`")
    return block


def call_attention(
    block: Any, x: Array, memory: Array | None, mask: Mask | None, bias: Array | None = None, train: bool = False
) -> Array:
    """Self-attention if there is no memory."""
    if is_ours(block):
        return block(x, memory, mask=mask, bias=bias, train=train)
    own, of_memory = _segments.get()
    queries = _positions(x, _packing(mask)[0], own)
    keys = queries if memory is None else _positions(memory, _packing(mask)[1], of_memory)
    return call_own_attention(block, x, memory, mask, queries, keys, memory is not None, bias, train)


def call_own_attention(
    block: Any,
    x: Array,
    context: Array | None,
    mask: Mask | None,
    query_positions: Array,
    key_positions: Array,
    is_cross: bool,
    bias: Array | None = None,
    train: bool = False,
) -> Array:
    keys = x if context is None else context
    # A block whose context is optional may tell self-attention by its absence.
    inputs = {"context": keys if needs_context(block) else context}
    offers = {"query_positions": query_positions, "key_positions": key_positions, "is_cross": is_cross, "train": train}
    needed = {"mask": _as_array(mask, x, keys), "bias": bias}
    return _like(x, block, _call(block, "attention", x, inputs, needed, offers))


def needs_context(attention: Any) -> bool:
    second = _positional(attention)[1:2]
    return any(own.default is own.empty and own.name not in _names("attention")[2:] for own in second)


def call_feed_forward(block: Any, x: Array, mask: Mask | None, heads: int, train: bool) -> Array:
    offers: dict[str, Any] = {"train": train}
    if "is_real" in parameters(block):
        is_real = real_tokens(mask, x.shape[0], heads, x.shape[1])
        offers["is_real"] = jnp.broadcast_to(True if is_real is None else is_real, x.shape[:2])
    return _like(x, block, _call(block, "feed_forward", x, {}, {}, offers, passed_on=()))


def call_layer(layer: Any, x: Array, *inputs: Any, bias: Array | None, train: bool) -> Array:
    """`inputs` are an encoder layer's mask, or a decoder layer's memory, mask and memory mask."""
    if is_ours(layer):
        return layer(x, *inputs, bias=bias, train=train)
    # A subclass of ours that took no `train` would turn the config's dropout off.
    drops = getattr(layer, "uses_named_blocks", False) and (layer.config.dropout or layer.config.attention_dropout)
    needed = {"bias": bias, "train": True if train and drops else None}
    return _like(x, layer, _call_own_layer(layer, x, inputs, needed, train), any_length=True)


def call_stack(stack: Any, x: Array, *inputs: Any, train: bool) -> Array:
    """`inputs` are as in `call_layer`."""
    if is_ours(stack):
        return stack(x, *inputs, train=train)
    return _call_own_layer(stack, x, inputs, {"train": train or None}, train)


def _call_own_layer(layer: Any, x: Array, inputs: tuple, needed: dict, train: bool) -> Any:
    kind = "encoder_layer" if len(inputs) == 1 else "decoder_layer"
    memory, mask, memory_mask = (None, *inputs, None) if len(inputs) == 1 else inputs
    packings = _packing(mask)[0], _packing(memory_mask)[1]
    own, of_memory = (outer if new is None else new for new, outer in zip(packings, _segments.get(), strict=True))
    arrays = {"memory": memory, "mask": _as_array(mask, x, x), "memory_mask": None}
    offers = {"positions": _positions(x, own), "memory_positions": None, "train": train}
    if memory is not None:
        arrays["memory_mask"] = _as_array(memory_mask, x, memory)
        offers["memory_positions"] = _positions(memory, of_memory)
    arrays, offers = ({name: given[name] for name in given if name in _names(kind)} for given in (arrays, offers))
    before = _segments.set((own, of_memory))
    try:
        return _call(layer, kind, x, arrays, needed, offers)
    finally:
        _segments.reset(before)


def _call(
    block: Any, kind: str, x: Array, inputs: dict, needed: dict, offers: dict, passed_on: Collection[str] = _PASSED_ON
) -> Any:
    """`inputs` go by place, under any names. The rest go by name. Only `offers`, and what is None, may be left out."""
    named, arguments, inputs = parameters(block), [x], dict(inputs)
    for name, own in zip(list(inputs), _positional(block)[1:], strict=False):
        if own.name != name and own.name in _names(kind):
            break
        arguments.append(inputs.pop(name))
    kinds = {own.kind for own in named.values()}
    if inspect.Parameter.VAR_POSITIONAL in kinds and len(arguments) >= len(_positional(block)):
        arguments += [inputs.pop(name) for name in list(inputs)]
    taken = {*named, *(passed_on if inspect.Parameter.VAR_KEYWORD in kinds else ())}
    for name, value in (inputs | needed).items():
        if value is not None and name not in taken:
            hint = ', which positions="relative" needs' if name == "bias" else ""
            raise _wrong_signature(block, kind, f"it takes no `{name}`{hint}")
    keywords = {name: value for name, value in (inputs | needed | offers).items() if name in taken}
    try:
        _signature(block.__class__).bind(*arguments, **keywords)
    except TypeError as error:
        raise _wrong_signature(block, kind, str(error)) from None
    return block(*arguments, **keywords)


def _options(kind: str, config: TransformerConfig, is_cross: bool) -> dict[str, tuple[Any, str | None]]:
    """What only a block can carry out: its field, the value, and the setting that asks for it, if one does."""
    rotary, dropout, experts = config.positions == "rotary", config.attention_dropout, config.num_experts
    base = config.rotary_base if rotary and not is_cross else None
    attention: dict[str, tuple] = {
        "rotary_base": (base, 'positions="rotary"' if rotary else None),
        "attention_dropout": (dropout, f"attention_dropout={dropout}" if dropout else None),
    }
    feed_forward: dict[str, tuple] = {"num_experts": (experts, f"num_experts={experts}" if experts > 1 else None)}
    return {"attention": attention, "feed_forward": feed_forward}.get(kind, attention | feed_forward)


def _as_array(mask: Mask | None, x: Array, keys: Array) -> Bool[Array, "#batch #heads #queries keys"]:
    """Padding that may see nothing sees the first key instead, so a plain softmax gives no NaN."""
    dense, length = structured(mask).dense, keys.shape[1]
    heads = dense.shape[1] if dense is not None and dense.ndim == 4 else 1
    allowed = structured(mask).as_array((x.shape[0], heads, x.shape[1], length))
    if allowed is None:
        return jnp.ones((1, 1, 1, length), bool)
    return allowed | (~allowed.any(axis=-1, keepdims=True) & (jnp.arange(length) == 0))


def _packing(mask: Mask | None) -> tuple[Array | None, Array | None]:
    """The segments of the queries and of the keys, if rows hold several sentences."""
    if isinstance(mask, StructuredMask) and mask.query_segments is not None:
        return mask.query_segments, mask.key_segments
    return None, None


def _positions(x: Array, *segments: Array | None) -> Int[Array, "batch length"]:
    """By the first of `segments` that fits, and else from 0 along each row."""
    for own in segments:
        if own is not None and own.shape == x.shape[:2]:
            return segment_positions(own)
    return jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2])


def _like(x: Array, block: Any, output: Any, any_length: bool = False) -> Array:
    """A float32 output would widen all that follows, and a scan's carry must keep its dtype."""
    shape = getattr(output, "shape", None)
    if shape is None or (len(shape) != x.ndim if any_length else shape != x.shape):
        found = f"a {type(output).__name__}" if shape is None else list(shape)
        raise InputError(
            f"{type(block).__name__} must return one array of its input's shape {list(x.shape)}, not {found}"
        )
    return output.astype(x.dtype)


def _wrong_signature(block: Any, kind: str, cause: str) -> InputError:
    return InputError(
        f"{type(block).__name__} cannot serve as {kind}: {cause}. Write `__call__(self, {_SIGNATURES[kind]})`, "
        "with only those parameters after the * that it needs"
    )


def _names(kind: str) -> list[str]:
    return _SIGNATURES[kind].replace("*, ", "").split(", ")


def _positional(block: Any) -> list[inspect.Parameter]:
    return [own for own in parameters(block).values() if own.kind in (own.POSITIONAL_ONLY, own.POSITIONAL_OR_KEYWORD)]


@functools.lru_cache(maxsize=64)
def _signature(block_class: type) -> inspect.Signature:
    """Without `self`."""
    return inspect.signature(functools.partial(block_class.__call__, None))
