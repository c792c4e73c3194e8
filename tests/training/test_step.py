import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import transformer_jax as tj
from tests import formulas
from tests.commands import assert_trees_close, assert_trees_equal
from tests.models import random_ids, random_model, random_variables, random_vectors
from transformer_jax.config.schema import Training
from transformer_jax.ops.muon import scale_by_muon
from transformer_jax.training.optimizer import Schedule, make_optimizer

SEGMENTS = (np.arange(200) < np.array([[2], [200]])) * (1 + np.arange(200) // 25)
BATCH = tj.Batch(random_ids(2, 200), random_ids(2, 200, seed=1), random_ids(2, 200, seed=2), SEGMENTS, SEGMENTS)
MODEL, VARIABLES = random_model(dropout=0.0, num_decoder_layers=1)
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(optax.linear_schedule(1.0, 0.0, 4)))
STEP = tj.make_train_step(MODEL, OPTIMIZER, average_decay=0.15)


def new_state():
    return tj.TrainState.create(VARIABLES["params"], OPTIMIZER, average=True)


def test_the_loss_is_cross_entropy_with_a_smoothed_target():
    logits, labels, mask = random_vectors(2, 5, 19), random_ids(2, 5), np.arange(10).reshape(2, 5) % 3
    target = 0.8 * np.eye(19)[labels] + 0.2 / 19
    expected = -(target * np.log(formulas.softmax(logits))).sum(-1)[mask != 0].mean()
    assert tj.cross_entropy(logits, np.where(mask, labels, -100), mask, label_smoothing=0.2) == pytest.approx(expected)


def test_micro_batches_of_2_and_200_tokens_give_the_clipped_update_of_the_joined_batch():
    def loss(params):
        logits = MODEL.apply({"params": params}, BATCH.src, BATCH.tgt, src_segments=SEGMENTS, tgt_segments=SEGMENTS)
        return tj.cross_entropy(logits, BATCH.labels, SEGMENTS, label_smoothing=0.1)

    value, grads = jax.jit(jax.value_and_grad(loss))(VARIABLES["params"])
    norm = np.sqrt(sum(np.square(leaf).sum() for leaf in jax.tree.leaves(jax.device_get(grads))))
    expected = jax.tree.map(lambda weight, grad: weight - 0.1 * np.asarray(grad) / norm, VARIABLES["params"], grads)
    for batch in (BATCH, jax.tree.map(lambda array: array[:, None], BATCH)):
        state, metrics = STEP(new_state(), batch)
        assert_trees_close(state.params, expected, atol=1e-6)
        assert (metrics["loss"], metrics["gradient_norm"], metrics["tokens"]) == pytest.approx(
            (float(value), norm, 202), rel=1e-5
        )
        assert optax.tree.get(state.opt_state, "count") == 1


def test_the_average_follows_the_weights():
    state, expected = new_state(), VARIABLES["params"]
    for decay in (0.1, 0.15, 0.15):
        state, _ = STEP(state, BATCH)
        expected = jax.tree.map(lambda old, new, d=decay: d * old + (1 - d) * np.array(new), expected, state.params)
    assert_trees_close(state.variables["params"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("batch", "skipped"),
    [(BATCH._replace(src=BATCH.src + 99), True), (BATCH._replace(tgt_segments=SEGMENTS * 0), False)],
    ids=["NaN", "no tokens"],
)
def test_a_nan_or_an_empty_batch_changes_nothing_but_the_step(batch, skipped):
    state, metrics = STEP(new_state(), batch)
    assert metrics["skipped"] == skipped and state.step == 1
    assert_trees_equal(state.replace(step=0), new_state())


@pytest.mark.slow
def test_the_balancing_loss_reaches_the_router_but_not_the_logged_loss():
    model, variables = random_model(num_experts=3, num_decoder_layers=1)
    results = []
    for weight in (0.0, 1.0):
        step = tj.make_train_step(model, optax.sgd(1.0), balance_weight=weight)
        state, metrics = step(tj.TrainState.create(variables["params"], optax.sgd(1.0)), BATCH)
        results.append((metrics["loss"], state.params["decoder"]["layers_0"]["feed_forward"]["router"]["kernel"]))
    assert results[0][0] == pytest.approx(results[1][0]) and abs(results[0][1] - results[1][1]).max() > 1e-3


def test_the_schedules():
    def rates(steps, **settings):
        schedule = Schedule(Training(**settings), 512)
        return [schedule.rate_after(step - 1) for step in steps]

    steps = np.array([1, 100, 4000, 4001, 100_000])
    np.testing.assert_allclose(rates(steps), 512**-0.5 * np.minimum(steps**-0.5, steps * 4000**-1.5), rtol=1e-5)
    short = {"learning_rate": 1, "warmup_steps": 2, "max_steps": 5}
    cosine = [0.5, *map(float, map(optax.cosine_decay_schedule(1, 4), range(5)))]
    for name, expected in ("linear", [0.5, 1, 0.75, 0.5, 0.25, 0]), ("cosine", cosine), ("constant", [0.5, *[1] * 5]):
        np.testing.assert_allclose(rates(range(1, 7), schedule=name, **short), expected, atol=1e-6)
        assert rates([5], schedule=name, **short | {"warmup_steps": 100}) == pytest.approx([0.05])


@pytest.mark.parametrize("name", ["adam", "adamw", "muon"])
def test_each_optimizer_equals_optaxs(name):
    def tree(seed):
        layer = {"tall": {"kernel": random_vectors(12, 6, seed=seed), "bias": random_vectors(6, seed=seed)}}
        layer |= {f"wide_{i}": {"kernel": random_vectors(6, 12, seed=seed + i)} for i in (1, 2)}
        return {"encoder": layer, "shared_embedding": {"embedding": random_vectors(9, 6, seed=seed)}}

    decay, adam = 0.0 if name == "adam" else 0.1, {"b1": 0.9, "b2": 0.98, "eps": 1e-9}
    ours = make_optimizer(Training(optimizer=name, learning_rate=0.01, warmup_steps=1, weight_decay=decay), 6)

    def rate(count):
        return 0.01 / (count + 1) ** 0.5

    theirs = optax.adamw(rate, **adam, weight_decay=decay, mask=lambda p: jax.tree.map(lambda w: w.ndim > 1, p))
    if name == "muon":
        labels = jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", tree(0))
        muon = optax.contrib.muon(rate, weight_decay=decay, consistent_rms=0.2)
        theirs = optax.partition({"True": muon, "False": theirs}, jax.tree.map(str, labels))

    def third_update(optimizer):
        state, update = optimizer.init(tree(0)), jax.jit(optimizer.update)
        for seed in (10, 20, 30):
            updates, state = update(tree(seed), state, tree(0))
        return updates

    assert_trees_close(third_update(ours), third_update(theirs), atol=1e-6)


def test_muon_treats_each_expert_as_a_matrix_of_its_own():
    muon, experts = scale_by_muon(), random_vectors(3, 6, 8)
    update = jax.jit(lambda grads: muon.update(grads, muon.init(grads))[0])
    assert_trees_close(update(experts)[1], update(experts[1]))


class CustomDecode(tj.Transformer):
    def decode(self, *inputs, **options):
        return super().decode(*inputs, **options) * 0


class CustomApply(tj.Transformer):
    @nn.nowrap
    def apply(self, *inputs, **options):
        logits, sown = super().apply(*inputs, **options)
        return logits * 0, sown


@pytest.mark.parametrize("subclass", [CustomDecode, CustomApply])
def test_a_subclass_with_custom_logits_is_trained_on_them(subclass):
    _, metrics = tj.make_train_step(subclass(MODEL.config, activation_dtype="bfloat16"), OPTIMIZER)(new_state(), BATCH)
    assert metrics["loss"] == pytest.approx(np.log(23))


def test_a_stack_or_a_layer_of_the_users_gets_a_mask_that_works_as_an_array():
    masks = []

    class Layer(tj.EncoderLayer):
        def __call__(self, x, mask, **options):
            masks.append((mask.shape, mask.dtype))
            return super().__call__(x, mask, **options)

    class Stack(tj.Encoder):
        def setup(self):
            self.layers, self.relative_bias, self.final_norm = [Layer(self.config)], None, None

    def model_with(encoder):
        class Model(tj.Transformer):
            def setup(self):
                super().setup()
                self.encoder = encoder(self.config, name="custom")

        return Model(MODEL.config)

    for encoder in (Stack, Layer):
        random_variables(model_with(encoder), BATCH.src[:, :9], BATCH.tgt[:, :9], SEGMENTS[:, :9])
    assert masks == [((2, 1, 1, 9), bool)] * 2


def test_float64_is_not_rounded_and_the_step_can_be_differentiated():
    with jax.enable_x64():
        wide = jax.tree.map(np.float64, VARIABLES)
        assert jax.eval_shape(MODEL.apply, wide, BATCH.src[:, :9], BATCH.tgt[:, :9]).dtype == np.float64
    for model in (MODEL, MODEL.clone(dtype="bfloat16", activation_dtype="bfloat16")):
        step = tj.make_train_step(model, OPTIMIZER)
        slope = jax.grad(lambda params, step=step: step(new_state().replace(params=params), BATCH)[1]["gradient_norm"])
        assert jax.tree.structure(jax.eval_shape(slope, VARIABLES["params"])) == jax.tree.structure(VARIABLES["params"])


def test_a_state_that_a_mesh_could_split_and_does_not_is_named(use_devices):
    use_devices(2)
    mesh = tj.make_mesh(fsdp=2)
    with pytest.warns(UserWarning, match="rules=SHARDING_RULES"):
        state = jax.device_put(new_state(), tj.shardings(new_state(), mesh, ()))
        jax.eval_shape(lambda: tj.make_train_step(MODEL, OPTIMIZER, mesh=mesh)(state, BATCH))


@pytest.mark.parametrize("told", [False, True])
@pytest.mark.slow
def test_a_state_keeps_the_sharding_of_custom_rules(told, use_devices):
    use_devices(4)
    mesh, rules = tj.make_mesh(fsdp=2), [("kernel$", (None, "fsdp")), ("embedding$", (None, "data"))]
    placement = tj.shardings(new_state(), mesh, rules)
    step = tj.make_train_step(MODEL, OPTIMIZER, average_decay=0.15, mesh=mesh, rules=rules if told else None)
    state, _ = step(new_state() if told else jax.device_put(new_state(), placement), BATCH)
    jax.tree.map(
        lambda array, wanted: np.testing.assert_(array.sharding.is_equivalent_to(wanted, array.ndim)), state, placement
    )
    assert_trees_close(state, STEP(new_state(), BATCH)[0])


def test_rules_without_a_mesh_are_refused():
    with pytest.raises(tj.InputError, match="pass mesh"):
        tj.make_train_step(MODEL, OPTIMIZER, rules=tj.SHARDING_RULES)


@pytest.mark.slow
def test_the_step_works_inside_a_scan_of_the_users(use_devices):
    use_devices(2)
    step = tj.make_train_step(MODEL, OPTIMIZER, average_decay=0.15, mesh=tj.make_mesh(fsdp=2))
    state, _ = jax.jit(lambda state: jax.lax.scan(lambda state, _: step(state, BATCH), state, length=2))(new_state())
    assert_trees_close(state, STEP(STEP(new_state(), BATCH)[0], BATCH)[0])


def test_a_scalar_or_a_lookup_array_in_a_batch_goes_to_every_micro_batch():
    def loss(model, variables, batch, key):
        return batch["alpha"] * variables["params"]["w"] * (batch["x"] * batch["a_table"]).mean()

    x, table = np.arange(12.0).reshape(4, 1, 3), np.float32([1, 2, 3])
    batch = {"alpha": 2.0, "a_table": table, "x": x, "tgt_segments": np.ones((4, 1, 3), int)}
    state = tj.TrainState.create({"w": np.float32(1)}, optax.sgd(1))
    _, metrics = tj.make_train_step(MODEL, optax.sgd(1), loss=loss)(state, batch)
    assert [metrics["loss"], metrics["gradient_norm"]] == pytest.approx([2 * (x * table).mean()] * 2)


def test_full_rows_need_no_source_segments_and_a_dict_must_say_so():
    model, variables = random_model()
    src, tgt, is_real = random_ids(2, 6), random_ids(2, 5, seed=1), np.arange(5) < np.array([[5], [3]])
    batch = {"src": src, "tgt": tgt, "labels": tgt[:, ::-1], "tgt_segments": is_real.astype(int)}
    loss = jax.jit(lambda batch: tj.next_token_loss(model, variables, batch, None)[0])
    with_segments = float(loss(batch | {"src_segments": np.ones_like(src)}))
    assert loss(batch | {"src_segments": None}) == pytest.approx(with_segments, rel=1e-5)
    with pytest.raises(tj.InputError, match="the batch has no src_segments"):
        loss(batch)
