"""The models, serialised by `jax.export` with symbolic batch and lengths."""

import functools

import jax
import numpy as np
import pytest
from jax import export

import transformer_jax as tj
from tests.models import SIZES, VARIANTS, random_ids, random_model, random_variables

MAX_LEN = SIZES["max_len"]
SHAPES = [{"batch": 1, "source": 1, "target": 1}, {"batch": 3, "source": MAX_LEN, "target": 7}]
each_variant = pytest.mark.parametrize("name", VARIANTS)


def inputs_of(names, sizes):
    """For example, "source" gives ids, and "source mask" their mask."""
    arrays = []
    for seed, name in enumerate(names):
        batch, length = sizes["batch"], sizes[name.removesuffix(" mask")]
        is_real = np.arange(length) < np.maximum(1, length - 2 * np.arange(batch))[:, None]
        arrays.append(is_real if name.endswith("mask") else random_ids(batch, length, seed=seed))
    return arrays


def through_bytes(function, names, bound=MAX_LEN):
    scope = export.SymbolicScope([f"{name} <= {bound}" for name in ("source", "target") if bound and name in names])
    specs = [
        jax.ShapeDtypeStruct(export.symbolic_shape(f"batch, {name.removesuffix(' mask')}", scope=scope), array.dtype)
        for name, array in zip(names, inputs_of(names, SHAPES[0]), strict=True)
    ]
    return export.deserialize(export.export(jax.jit(function))(*specs).serialize()).call


def assert_exports(function, *names):
    call = through_bytes(function, names)
    for sizes in SHAPES:
        inputs = inputs_of(names, sizes)
        np.testing.assert_allclose(call(*inputs), jax.jit(function)(*inputs), atol=1e-5, equal_nan=False)


@each_variant
@pytest.mark.parametrize("masks", [(), ("source mask", "target mask")], ids=["plain", "masked"])
def test_the_whole_model(name, masks):
    model, variables = random_model(**VARIANTS[name])
    assert_exports(functools.partial(model.apply, variables), "source", "target", *masks)


@each_variant
def test_the_encoder(name):
    model, variables = random_model(**VARIANTS[name])
    assert_exports(functools.partial(model.apply, variables, method="encode"), "source", "source mask")


@each_variant
def test_a_language_model(name):
    model = tj.LanguageModel(tj.TransformerConfig(**SIZES | VARIANTS[name]))
    variables = random_variables(model, *model.example_inputs())
    assert_exports(functools.partial(model.apply, variables), "target", "target mask")


@pytest.mark.parametrize("name", ["paper", "learned", "rotary"])
def test_a_length_needs_a_bound_which_the_exported_function_keeps(name):
    model, variables = random_model(**VARIANTS[name])
    encode = functools.partial(model.apply, variables, method="encode")
    call = through_bytes(encode, ["source"])
    with pytest.raises(ValueError) as refusal:
        call(random_ids(1, MAX_LEN + 1))
    assert f"constraint source <= {MAX_LEN}" in f"{refusal.value} {refusal.value.__cause__}"
    for bound in (None, MAX_LEN + 1):
        with pytest.raises(tj.InputError, match=f"max_len.*source <= {MAX_LEN}"):
            through_bytes(encode, ["source"], bound)
