"""Meshes that a user makes with JAX, with any axis names and types."""

import contextlib
import functools
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import transformer_jax as tj
from tests.commands import assert_trees_close, assert_trees_equal
from tests.models import random_ids, random_model
from transformer_jax.model.variants.lora import freeze, unfreeze_new_ids

AUTO, EXPLICIT, MANUAL = AxisType.Auto, AxisType.Explicit, AxisType.Manual
MODEL, VARIABLES = random_model(num_decoder_layers=1, src_vocab_size=24, tgt_vocab_size=24)
OPTIMIZER, SEGMENTS = optax.sgd(0.1), np.ones((16, 12), np.int32)
BATCH = tj.Batch(*(random_ids(16, 12, seed=seed) for seed in range(3)), SEGMENTS, SEGMENTS)
MEGATRON = [(r"(attention|feed_forward)/output/kernel$", ("model", None)), ("kernel$", (None, "model"))]


def mesh_of(axis_type=AUTO, **axes):
    types = axis_type if isinstance(axis_type, tuple) else (axis_type,) * len(axes)
    return Mesh(np.reshape(jax.devices()[:4], tuple(axes.values())), tuple(axes), axis_types=types)


def new_state():
    return tj.TrainState.create(VARIABLES["params"], OPTIMIZER)


def placed(tree, mesh, rules=tj.SHARDING_RULES):
    """On `mesh` itself, whatever its axis types."""
    return jax.device_put(
        tree, jax.tree.map(lambda one: NamedSharding(mesh, one.spec), tj.shardings(tree, mesh, rules))
    )


@functools.cache
def on_one_device():
    step = jax.jit(tj.make_train_step(MODEL, OPTIMIZER)).lower(new_state(), BATCH).compile()
    return jax.device_get(step(new_state(), BATCH)), step.cost_analysis()["flops"]


def compile_as_called(step, state, batch):
    """The step reads the state's shardings outside `jit`, so it must get the real arrays, and not tracers."""
    return jax.jit(lambda batch: step(state, batch)).lower(batch).compile()


def check_step(step, state, batch=BATCH):
    """Each of the four devices does well under half of the work, and together they give one device's results."""
    flops = compile_as_called(step, state, batch).cost_analysis()["flops"]
    results = step(state, batch)
    assert flops < 0.45 * on_one_device()[1]
    assert_trees_close(jax.device_get(results), on_one_device()[0])
    return results[0]


def query_kernel(params):
    return params["encoder"]["layers_0"]["self_attention"]["query"]["kernel"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("axis_type", "axes"),
    [
        (AUTO, {"batch": 4}),
        slow(EXPLICIT, {"data": 2, "tensor": 2}),
        slow(AUTO, {"model": 2, "data": 2}),
        slow(MANUAL, {"replica": 2, "fsdp": 2}),
    ],
    ids=str,
)
def test_a_step_is_split_over_any_mesh(axis_type, axes):
    check_step(tj.make_train_step(MODEL, OPTIMIZER, mesh=mesh_of(axis_type, **axes)), new_state())


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT, (EXPLICIT, AUTO)], ids=str)
def test_a_state_and_a_batch_on_a_mesh_need_no_mesh_argument_and_stay_on_it(axis_type):
    mesh = mesh_of(axis_type, fsdp=2, tensor=2)
    batch = jax.device_put(BATCH, NamedSharding(mesh, P("fsdp")))
    state = check_step(tj.make_train_step(MODEL, OPTIMIZER), placed(new_state(), mesh), batch)
    assert query_kernel(state.params).sharding == NamedSharding(mesh, P("fsdp", "tensor"))


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=str)
def test_under_set_mesh_a_step_is_split_and_its_results_can_be_used(axis_type):
    on_one_device()
    with jax.set_mesh(mesh_of(axis_type, x=4)):
        assert check_step(tj.make_train_step(MODEL, OPTIMIZER), new_state()).step + 1 == 2


@pytest.mark.parametrize("inside", [contextlib.nullcontext, jax.set_mesh], ids=["no context", "set_mesh"])
def test_a_state_on_explicit_axes_keeps_its_type_as_the_carry_of_a_scan(inside):
    mesh = mesh_of(EXPLICIT, data=2, model=2)
    state, step = placed(new_state(), mesh, MEGATRON), tj.make_train_step(MODEL, OPTIMIZER, mesh=mesh)
    with inside(mesh):
        last, _ = jax.eval_shape(
            lambda state: jax.lax.scan(lambda state, _: step(state, BATCH), state, length=2), state
        )
    assert query_kernel(last.params).sharding.spec == P(None, "model")


@pytest.mark.slow
def test_an_axis_of_the_users_that_splits_weights_gives_tensor_parallelism():
    mesh = mesh_of(data=2, model=2)
    step = tj.make_train_step(MODEL, OPTIMIZER, mesh=mesh, rules=MEGATRON)
    assert query_kernel(check_step(step, new_state()).params).sharding.spec == P(None, "model")
    text = compile_as_called(step, new_state(), BATCH).as_text()
    assert "f32[96,12]" in text and "f32[48,24]" not in text  # Half of the tokens by half of the hidden units.


def test_a_rule_splits_one_dimension_over_several_axes_as_far_as_they_divide_it():
    tree = {name: np.zeros((size, 3)) for name, size in (("a", 8), ("b", 6), ("c", 3))}
    actual = tj.shardings(tree, mesh_of(data=2, fsdp=2), [("", (("data", "fsdp"), None))])
    assert [actual[name].shard_shape(tree[name].shape) for name in tree] == [(2, 3), (3, 3), (3, 3)]


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ((None, "modle"), r"names 'modle'; the mesh's axes are \('data', 'model'\)"),
        ((("data", "fsdp"), None), "names 'fsdp'"),
        (("model", ("data", "model")), "names 'model' twice"),
        ("model", "must be like"),
    ],
)
def test_a_mistaken_rule_is_refused_even_if_it_matches_nothing(axes, message):
    mesh, rules = mesh_of(data=2, model=2), [*tj.SHARDING_RULES, ("unmatched", axes)]
    with pytest.raises(tj.InputError, match=message):
        tj.shardings(VARIABLES, mesh, rules)
    with pytest.raises(tj.InputError, match=message):
        tj.make_train_step(MODEL, OPTIMIZER, mesh=mesh, rules=rules)


def test_a_mesh_that_cannot_be_used_where_the_step_is_called_is_refused():
    mesh, state = mesh_of(x=4), new_state()
    step = tj.make_train_step(MODEL, OPTIMIZER, mesh=mesh)
    with jax.set_mesh(Mesh(jax.devices()[:2], "x")), pytest.raises(tj.InputError, match="use one mesh for both"):
        step(state, BATCH)
    with pytest.raises(tj.InputError, match="inside shard_map"):
        jax.eval_shape(jax.shard_map(step, mesh=mesh, in_specs=P(), out_specs=P()), state, BATCH)
    with pytest.raises(tj.InputError, match=r"must be a jax\.sharding\.Mesh"):
        tj.make_train_step(MODEL, OPTIMIZER, mesh={"data": 4})


@pytest.mark.parametrize("inside", [contextlib.nullcontext, jax.set_mesh], ids=["no context", "set_mesh"])
def test_weights_on_explicit_axes_are_saved_loaded_and_restored(inside, tmp_path):
    mesh = mesh_of(EXPLICIT, fsdp=2, tensor=2)
    variables = placed(VARIABLES, mesh)
    with inside(mesh):
        tj.save(tmp_path / "model", MODEL, variables)
        tj.save_state(tmp_path / "state", 0, variables)
        loaded, restored = tj.load(tmp_path / "model", mesh=mesh)[1], tj.restore_state(tmp_path / "state", variables)
        from_shapes = tj.restore_state(tmp_path / "state", jax.eval_shape(lambda: variables))
        for actual in (loaded, restored, from_shapes):
            assert_trees_equal(actual, VARIABLES)
        for actual in (loaded, restored):
            assert (query_kernel(actual["params"]) + 1).addressable_shards[0].data.shape == (8, 8)


def test_the_model_can_be_applied_to_what_shardings_places_on_a_mesh_from_make_mesh():
    mesh = jax.make_mesh((2, 2), ("fsdp", "tensor"), devices=jax.devices()[:4])
    variables = jax.device_put(VARIABLES, tj.shardings(VARIABLES, mesh))
    assert jax.eval_shape(MODEL.apply, variables, BATCH.src, BATCH.tgt).shape == (16, 12, 24)


@pytest.mark.slow
@pytest.mark.parametrize("inside", [contextlib.nullcontext, jax.set_mesh], ids=["no context", "set_mesh"])
def test_a_translator_works_on_explicit_axes_of_any_name(inside, trained_run, translator, pairs):
    mesh, (sources, targets) = mesh_of(EXPLICIT, batch=2, tensor=2), zip(*pairs[:5], strict=True)
    model, variables, tokenizer = tj.load(trained_run)
    expected = translator.translate(sources), [result.score for result in translator.score(sources, targets)]
    with inside(mesh):
        for sharded in (
            tj.Translator.load(trained_run, mesh=mesh),
            tj.Translator(model, placed(variables, mesh), tokenizer),
        ):
            assert sharded.translate(sources) == expected[0]
            assert [result.score for result in sharded.score(sources, targets)] == pytest.approx(expected[1], abs=1e-4)


@pytest.mark.slow
def test_under_set_mesh_a_run_trains_and_is_restored_on_that_mesh(tiny_config):
    mesh = mesh_of(EXPLICIT, replica=2, fsdp=2)
    with jax.set_mesh(mesh):
        trained = tj.train(tiny_config, overrides={"training.scan_layers": True})
        runs = [tj.restore_run(tiny_config.parent / "run", mesh=given) for given in (mesh, None)]
    for run in runs:
        assert query_kernel(run.variables["params"]).sharding.shard_shape((16, 16)) == (8, 16)
        assert_trees_equal(jax.device_get(run.state), jax.device_get(trained.state))


@pytest.mark.slow
def test_under_set_mesh_a_language_model_generates_from_weights_on_explicit_axes():
    model, variables, tokenizer = tj.load(Path(__file__).parents[1] / "released" / "format-1-language-model" / "run")
    mesh, expected = mesh_of(EXPLICIT, x=2, tensor=2), tj.generate(model, variables, tokenizer, ["the"], max_length=4)
    with jax.set_mesh(mesh):
        assert tj.generate(model, placed(variables, mesh), tokenizer, ["the"], max_length=4) == expected


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
def test_the_new_rows_of_a_sharded_frozen_embedding_train_as_on_one_device(axis_type):
    trained, frozen = freeze(VARIABLES["params"], ["*coder", "*embedding", "output/kernel"])
    trained, mesh = unfreeze_new_ids(trained, frozen, (19, 21)), mesh_of(axis_type, fsdp=2, tensor=2)
    states = [tj.TrainState.create(trained, OPTIMIZER, frozen=frozen) for _ in range(2)]
    step = tj.make_train_step(MODEL, OPTIMIZER)
    assert_trees_close(step(placed(states[0], mesh), BATCH)[0].variables, step(states[1], BATCH)[0].variables)
