"""Builds the blocks that a config names, and adapts those whose signature differs from the standard block's.

A block is a registered attention, feed-forward or layer module. It declares only the fields and the `__call__`
parameters that it needs, and receives them by name.
"""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from transformer_jax import registry
from transformer_jax.errors import InputError
from transformer_jax.model.cache import cached, history_of_each_beam
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.variants.gemma import with_window
from transformer_jax.ops.layer_stack import apply_layers
from transformer_jax.ops.masks import AnyMask, Mask, NotCacheable, as_mask

# The `__call__` parameters that each kind of block may declare.
_SIGNATURES = {
    "attention": "x, context, mask, *, query_positions, key_positions, is_cross, bias, train",
    "feed_forward": "x, *, is_real, train",
    "encoder_layer": "x, mask, *, positions, bias, train",
    "decoder_layer": "x, memory, mask, memory_mask, *, positions, memory_positions, bias, train",
}
# A layer calls its blocks as `MultiHeadAttention` and `FeedForward` expect. These signatures need no adapter.
_STANDARD_PARAMETERS = {
    "attention": ["query", "key", "value", "mask", "bias", "train", "return_weights"],
    "feed_forward": ["x", "is_real", "train"],
}
# A block's `**kwargs` receives only these, so that the block can forward them to a standard block.
_FORWARDED_KWARGS = {"mask", "is_real", "bias", "train"}
# Names that are refused where they would never be passed: the block would run unmasked or with the wrong dropout.
_MISLEADING_PARAMETERS = {"mask", "positions", "deterministic", "training", "is_training"}


def require_blocks(config: TransformerConfig) -> None:
    """Raises `InputError` if the config names a block that is not registered."""
    for kind, name in config.blocks.items():
        registry.look_up(kind, name)


def new_block(kind: str, owner: Any, is_cross: bool = False) -> nn.Module:
    """Instantiates the block that `owner.config` names for `kind`, such as "attention"."""
    config, name = owner.config, owner.config.blocks[kind]
    make, title = registry.look_up(kind, name), f"the {kind} {name!r}"
    fields = _signature(make).parameters
    if "config" not in fields:
        raise InputError(f"{title} needs the field `config: tj.TransformerConfig`")
    execution = {key: getattr(owner.execution, key) for key in ("dtype", "activation_dtype", "attention_backend")}
    offered = {"config": config, "is_cross": is_cross, **execution}
    values = {field: value for field, value in offered.items() if value is not None}
    for field, (value, setting) in _block_options(kind, config, is_cross).items():
        if setting and field not in fields and not getattr(make, "uses_named_blocks", False):
            raise InputError(
                f"{title} would ignore {setting}; change that, or give the block the field `{field}` and use it"
            )
        offered[field] = value
        values |= {field: value} if setting else {}
    for field in filter(lambda field: _is_required(fields[field]), fields):
        if field not in offered:
            raise InputError(f"{title} needs a default for its field `{field}`")
        values[field] = offered[field]
    block = make(**{field: value for field, value in values.items() if field in fields})
    if not (isinstance(block, nn.Module) and callable(block)):
        raise InputError(f"{title} must be a flax.linen.Module with `__call__(self, {_SIGNATURES[kind]})`")
    if unused := _MISLEADING_PARAMETERS.intersection(_parameters(block)).difference(_SIGNATURES[kind].split(", ")):
        raise _wrong_signature(block, kind, f"it would never be given `{min(unused)}`")
    if kind not in _STANDARD_PARAMETERS or list(_parameters(block)) == _STANDARD_PARAMETERS[kind]:
        return block
    return AttentionAdapter(block) if kind == "attention" else FeedForwardAdapter(block)


def _block_options(kind: str, config: TransformerConfig, is_cross: bool) -> dict[str, tuple[Any, str | None]]:
    """The options that a block must implement itself: the field, its value, and the setting that turns it on."""
    rotary, dropout, experts = config.positions == "rotary", config.attention_dropout, config.num_experts
    base = config.rotary_base if rotary and not is_cross else None
    attention: dict[str, tuple] = {
        "rotary_base": (base, 'positions="rotary"' if rotary else None),
        "attention_dropout": (dropout, f"attention_dropout={dropout}" if dropout else None),
    }
    for name in ("attention_scale", "attention_softcap", "rotary_scaling"):
        value = getattr(config, name)
        attention[name] = (value, None if value == getattr(TransformerConfig, name) else f"{name}={value}")
    feed_forward: dict[str, tuple] = {"num_experts": (experts, f"num_experts={experts}" if experts > 1 else None)}
    return {"attention": attention, "feed_forward": feed_forward}.get(kind, attention | feed_forward)


def run_layers(
    stack: Any, x: Array, mask: Mask, bias: Any, train: bool, keep_all: bool = False, **memory: Any
) -> list[Array]:
    """Applies a stack's layers in turn. Returns the last layer's output, or with `keep_all` every layer's.

    A decoder's stack also has `memory` and `memory_mask`.
    """
    config, memory_mask = stack.config, memory.get("memory_mask")
    kind = "decoder_layer" if memory else "encoder_layer"
    has_layer_bias = config.positions == "relative" and not config.share_relative_bias
    # A subclass of the standard layers that took no `train` would turn the config's dropout off.
    has_dropout = train and (config.dropout or config.attention_dropout)

    def call_layer(layer: Any, x: Array, index: int | Array) -> Array:
        inputs: dict[str, Any] = {"mask": with_window(mask, config, index)}
        if memory:
            inputs = {"memory": memory["memory"], **inputs, "memory_mask": memory_mask}
        offered = {"bias": _bias_of(layer, mask) if has_layer_bias else bias, "train": train}
        if "positions" in _parameters(layer):
            offered["positions"] = mask.query_positions
        if "memory_positions" in _parameters(layer):
            offered["memory_positions"] = memory_mask and memory_mask.key_positions
        required = {
            "bias": offered["bias"] is not None,
            "train": has_dropout and getattr(layer, "uses_named_blocks", False),
        }
        return _call(layer, kind, x, inputs, offered, required, any_length=True)

    return apply_layers(stack, call_layer, x, keep_all)


def _bias_of(layer: Any, mask: Mask) -> Any:
    if not hasattr(layer, "relative_bias"):
        raise InputError(
            f"share_relative_bias=False needs a relative bias in each layer, and {type(layer).__name__} has none; "
            "derive it from EncoderLayer or DecoderLayer"
        )
    return layer.relative_bias(mask)


class _Adapter(nn.Module):
    adapted_block: nn.Module

    def setup(self) -> None:
        nn.share_scope(self, self.adapted_block)  # The adapter adds no level to the weights' paths.


class FeedForwardAdapter(_Adapter):
    def __call__(self, x: Array, is_real: Array | None = None, *, train: bool = False) -> Array:
        is_real = jnp.ones(x.shape[:-1], bool) if is_real is None else is_real
        return _call(self.adapted_block, "feed_forward", x, {}, {"is_real": is_real, "train": train}, {})


class AttentionAdapter(_Adapter):
    def __call__(
        self, x: Array, memory: Array | None = None, *, mask: AnyMask = None, bias: Any = None, train: bool = False
    ) -> Array:
        block, queries, context = self.adapted_block, x, x if memory is None else memory
        mask, parameters = as_mask(mask, x, context), _parameters(block)
        query_positions = mask.query_positions
        # A block whose context is optional may recognize self-attention by its absence.
        needs_context = any(map(_is_required, list(parameters.values())[1:2]))
        if mask.cache == "inputs":
            if bias is not None or not needs_context or "query_positions" not in parameters:
                raise NotCacheable("the attention block cannot compute the newest token alone")
            queries, context, mask = self._over_cached_inputs(x, context, mask)
        offered = {
            "mask": mask,
            "query_positions": query_positions.reshape(queries.shape[:2]),
            "key_positions": mask.key_positions,
            "is_cross": memory is not None,
            "bias": bias,
            "train": train,
        }
        inputs = {"context": context if needs_context else memory}
        output = _call(block, "attention", queries, inputs, offered, {"mask": True, "bias": bias is not None})
        return output.reshape(x.shape)

    def _over_cached_inputs(self, x: Array, context: Array, mask: Mask) -> tuple[Array, Array, Mask]:
        """Turns a decoding step into an ordinary call of the block, whose context is the cached inputs."""
        context = cached(self, mask, lambda: (context[:, None], context[:, None]))[1][:, 0]
        if mask.position is None or mask.is_cross:
            return x, context, as_mask(mask.replace(cache=None, position=None), x, context)
        # Each beam becomes a batch row, with its keys in position order.
        context, is_real = history_of_each_beam(context, mask.pattern[:, 0])  # type: ignore[index]
        queries = x.reshape(context.shape[0], 1, -1)
        return queries, context, as_mask(Mask(key_segments=is_real), queries, context)


def _call(
    block: Any, kind: str, x: Array, inputs: dict, offered: dict, required: Mapping[str, Any], any_length: bool = False
) -> Array:
    """Calls `block(x, *inputs, **offered)`, dropping keywords that it lacks. Lacking a `required` one is an error."""
    parameters = _parameters(block)
    takes_options = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    taken = parameters.keys() | (_FORWARDED_KWARGS if takes_options else set())
    for name in required.keys() - taken:
        if required[name]:
            hint = ', which positions="relative" needs' if name == "bias" else ""
            raise _wrong_signature(block, kind, f"it takes no `{name}`{hint}")
    keywords = {name: value for name, value in offered.items() if name in taken}
    arguments, keywords = (
        ([x], inputs | keywords) if inputs.keys() <= parameters.keys() else ([x, *inputs.values()], keywords)
    )
    try:
        _signature(type(block).__call__).bind(block, *arguments, **keywords)
    except TypeError as error:
        raise _wrong_signature(block, kind, f"calling it fails with: {error}") from None
    output = block(*arguments, **keywords)
    shape = getattr(output, "shape", None)
    if shape is None or (len(shape) != x.ndim if any_length else shape != x.shape):
        returned = f"a {type(output).__name__}" if shape is None else list(shape)
        raise InputError(
            f"{type(block).__name__} must return one array of its input's shape {list(x.shape)}, not {returned}"
        )
    return output.astype(x.dtype)  # A float32 output would promote all later activations to float32.


def _wrong_signature(block: Any, kind: str, cause: str) -> InputError:
    return InputError(
        f"{type(block).__name__} cannot serve as {kind}: {cause}. Write `__call__(self, {_SIGNATURES[kind]})`, "
        "with only those parameters after the * that it needs"
    )


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind not in (
        parameter.VAR_POSITIONAL,
        parameter.VAR_KEYWORD,
    )


def _parameters(block: Any) -> dict[str, inspect.Parameter]:
    """The parameters of its `__call__`, without `self`."""
    return dict(list(_signature(type(block).__call__).parameters.items())[1:])


_signature = functools.lru_cache(maxsize=128)(inspect.signature)
