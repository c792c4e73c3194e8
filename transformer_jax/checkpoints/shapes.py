"""Which weights a model has, and whether given tensors are those."""

import dataclasses
import functools
from typing import Any

import jax

from transformer_jax.checkpoints.description import Model
from transformer_jax.errors import InputError
from transformer_jax.model.transformer import Transformer
from transformer_jax.model.variants.decoder_only import LanguageModel
from transformer_jax.model.variants.front_ends import Vit
from transformer_jax.ops.scanned_weights import unstack_layers

_FEWEST_TENSORS_IN_A_LAYER = 4


def weight_shapes(model: Model) -> dict:
    """As they are saved: with an entry for each layer."""
    return unstack_layers(initial_shapes(model))


@functools.lru_cache(maxsize=4)
def initial_shapes(model: Model) -> dict:
    """As `model.init` makes them."""
    if isinstance(model, Transformer):  # A kernel adds no weight, and may need a device that is not here.
        model = model.clone(attention_backend="plain")
    if model.config.has_sinusoids and not isinstance(model, Vit):  # Even tracing would compute the whole table.
        model = model.clone(config=dataclasses.replace(model.config, max_len=1))
    return jax.eval_shape(lambda: model.init(jax.random.key(0), *model.example_inputs()))["params"]


def count_weights(model: Model) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(weight_shapes(model)))


def check_depth(model: Model, tensors: int, origin: str) -> None:
    """Refuses at once what `check_tensors` would refuse only after tracing every layer that a config claims."""
    encoder, decoder = model.config.num_encoder_layers, model.config.num_decoder_layers
    layers = decoder if isinstance(model, LanguageModel) else encoder + decoder * isinstance(model, Transformer)
    if layers * _FEWEST_TENSORS_IN_A_LAYER > tensors:
        raise InputError(f"{origin} has {tensors} tensors, too few for the config's {layers} layers")


def shapes_by_path(tree: Any) -> dict[str, tuple[int, ...]]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): tuple(getattr(leaf, "shape", ()))
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def check_tensors(found: dict[str, tuple[int, ...]], expected: dict[str, tuple[int, ...]], origin: str) -> None:
    for name, shape in expected.items():
        if name not in found:
            raise InputError(f"{origin}: tensor {name} is missing")
        if found[name] != shape:
            raise InputError(f"{origin}: tensor {name} has shape {list(found[name])}, but {list(shape)} is expected")
    if extra := sorted(found.keys() - expected.keys()):
        raise InputError(f"{origin}: tensor {extra[0]} is not expected")
