"""A user's task, loss or batches get all that the built-in tasks get."""

import gc
import itertools
import threading
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
import pytest
import yaml
from jax.experimental import multihost_utils
from jax.sharding import Mesh

import transformer_jax as tj
from tests.commands import assert_trees_close, assert_trees_equal, losses, records, write_pairs
from transformer_jax.progress import log
from transformer_jax.runtime import hosts, memory
from transformer_jax.training.flops import matmul_flops
from transformer_jax.training.loader import DataLoader

ROWS, WIDTH = 12, 4
TARGET = np.random.default_rng(0).normal(size=(WIDTH, 2)).astype(np.float32)


@tj.register("model", "linear_map")
class LinearMap(nn.Module):
    config: tj.TransformerConfig

    @nn.compact
    def __call__(self, x):
        return nn.Dense(2, use_bias=False, kernel_init=nn.initializers.zeros, name="map")(x)

    def example_inputs(self):
        return (np.zeros((1, WIDTH)),)


def examples(number):
    x = np.random.default_rng(number).normal(size=(ROWS, WIDTH)).astype(np.float32)
    return {"x": x, "y": x @ TARGET, "weight": 1.0}


def squared_error(model, variables, batch, key):
    return batch["weight"] * jnp.mean((model.apply(variables, batch["x"]) - batch["y"]) ** 2)


@tj.register("task", "regression")
class Regression(tj.Task):
    reads = ("data.train",)

    def model(self, config):
        return LinearMap(config)

    def batches(self, tokenizer, step):
        return map(examples, itertools.count(step))

    def valid_batches(self, tokenizer):
        return {"first": [examples(100)], "second": [examples(101)]}

    def loss(self, model, variables, batch, key):
        return squared_error(model, variables, batch, key)


@tj.register("task", "imitation")
class Imitation(Regression):
    def teacher(self):
        return {"params": {"map": {"kernel": 2 * TARGET}}}

    def loss(self, model, variables, batch, key, teacher, step, extra):
        error = jnp.mean((model.apply(variables, batch["x"]) - model.apply(teacher, batch["x"])) ** 2)
        return extra["kd_alpha"] * error, {"batches_before": step, "error": error}


@tj.register("loss", "absolute_error")
def absolute_error(model, variables, batch, key):
    jax.random.split(key)  # A training loss may rely on its key.
    errors = jnp.abs(model.apply(variables, batch["x"]) - batch["y"])
    return errors.mean(), {"largest_error": errors.max()}


tj.register("optimizer", "plain_sgd")(lambda schedule: optax.sgd(schedule))
tj.register("optimizer", "self_scheduled")(lambda schedule: optax.sgd(0.05))
tj.register("schedule", "halving")(lambda learning_rate: lambda count: learning_rate * 0.5**count)


@pytest.fixture
def train(tmp_path):
    training = {"optimizer": "plain_sgd", "schedule": "constant", "learning_rate": 0.3, "warmup_steps": 0}
    config = {"output_dir": tmp_path / "run", "task": "regression", "training": training}
    usual = {"training.max_steps": 4, "training.log_every": 1}
    return lambda overrides=None, **options: tj.train(config, overrides=usual | (overrides or {}), **options)


@pytest.fixture
def logged_warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(log, "warning", lambda message, *values: messages.append(message % values))
    return messages


def gradient_descent(rates, target=TARGET):
    kernel = np.zeros((WIDTH, 2))
    for number, rate in enumerate(rates):
        x = examples(number)["x"]
        kernel -= rate * x.T @ (x @ kernel - x @ target) / ROWS
    return {"map": {"kernel": kernel}}


@pytest.mark.parametrize(("devices", "rows", "parts"), [(1, 5, 3), (2, 1, 6)])
def test_any_batch_is_split_into_equal_micro_batches(train, tmp_path, use_devices, devices, rows, parts):
    use_devices(devices)
    run = train({"training.micro_batch_tokens": rows, "training.peak_tflops": 1e-9})
    assert_trees_close(run.state.params, gradient_descent([0.3] * 4))
    batch = next(run.batches())
    assert isinstance(batch, tj.MicroBatches) and batch.arrays["x"].shape == (parts, ROWS // parts, WIDTH)
    kernel = np.asarray(run.state.params["map"]["kernel"])
    errors = [np.mean((b["x"] @ kernel - b["y"]) ** 2) for b in map(examples, (100, 101))]
    expected = {"valid_loss": np.mean(errors), "valid_first_loss": errors[0], "valid_second_loss": errors[1]}
    assert run.scores == pytest.approx(expected, rel=1e-4)

    last = records(tmp_path / "run")[-1]
    flops_per_row = 2 * (2 * WIDTH * 2)  # One matmul forward, and one for the kernel's gradient.
    assert last["tflops"] * 1e12 == pytest.approx(last["rows_per_second"] * flops_per_row)
    assert last["mfu"] == pytest.approx(last["tflops"] / 1e-9 / devices)


def test_a_batch_with_segments_is_never_padded_with_rows():
    batch = {"tgt_segments": np.ones((9, 2), int), "reward": np.ones(9)}
    [loaded] = DataLoader([batch], tj.make_mesh(), micro_batch_size=10).stream()
    assert loaded.batch.arrays["reward"].shape == (3, 3)


def test_a_resumed_run_keeps_its_tasks_defaults_and_the_keys_inside_extra(train, tokenizer):
    @tj.register("task", "measured")
    class Measured(Regression):
        def data_defaults(self, tokenizer):
            return {"model.max_len": tokenizer.vocab_size} if tokenizer else {}

    for steps in (2, 4):
        run = train({"task": "measured", "training.max_steps": steps, "extra.mix": {"wiki.en": 1}}, tokenizer=tokenizer)
        assert (run.step, run.config.model.max_len, run.config.extra) == (
            steps,
            tokenizer.vocab_size,
            {"mix": {"wiki.en": 1}},
        )


def test_each_host_may_have_its_own_file_at_one_path(train, tmp_path, monkeypatch):
    (tmp_path / "shard").write_text("a")
    task = Regression(train({"data.train": str(tmp_path / "shard")}).config)
    [here] = task.fingerprints()["train"]
    monkeypatch.setattr(hosts, "all_gather", lambda hashes: [hashes, ["elsewhere"] * len(hashes)])
    assert task.fingerprints() == {"train": [here, "elsewhere"], "valid": None}


def test_rows_that_do_not_divide_among_devices_still_obey_the_micro_batch_size(use_devices):
    use_devices(4)
    with pytest.warns(UserWarning, match="cannot be split over 4 devices"):
        [loaded] = DataLoader([{"x": np.ones(66)}], tj.make_mesh(), micro_batch_size=8).stream()
    assert loaded.batch.arrays["x"].shape == (11, 6)


@tj.register("task", "shadowing")
class Shadowing(Regression):
    files = ("a.txt",)


tj.register("schedule", "not_a_factory")(lambda step: 0.1)


@pytest.mark.parametrize(
    ("overrides", "rules", "message"),
    [
        ({"task": "shadowing"}, None, "files of the task shadowing hides a method"),
        ({"training.schedule": "not_a_factory"}, None, "It may take learning_rate"),
        ({}, [("*/kernel", (None, "data"))], "must start with a regular expression"),
        ({}, [("kernal$", (None, "data"))], "matches no array; paths look like .*map/kernel"),
    ],
)
def test_a_mistake_in_a_custom_part_is_named(train, overrides, rules, message):
    with pytest.raises(tj.InputError, match=message):
        train(overrides, rules=rules)


def test_micro_batches_shrink_until_a_custom_batch_fits(train, tmp_path, monkeypatch):
    def bytes_needed(program):
        return 1000 * program.in_avals[0][1].arrays["x"].shape[1] if "Micro" in str(program.in_tree) else 1000 * ROWS

    monkeypatch.setattr(memory, "bytes_needed", bytes_needed)
    monkeypatch.setattr(memory, "bytes_available", lambda: 10_000)
    assert_trees_close(train().state.params, gradient_descent([0.3] * 4))
    assert tj.restore_run(tmp_path / "run").config.training.micro_batch_tokens == 4


def test_a_batch_without_common_rows_cannot_be_given_a_micro_batch_size(train):
    with pytest.raises(tj.InputError, match="micro_batch_tokens needs batches in which every array"):
        train({"training.micro_batch_tokens": 2}, batches=[examples(0) | {"classes": np.ones(5)}])


def test_batches_are_read_ahead_in_another_thread_but_not_past_the_last_step(train):
    threads, third_is_read = [], threading.Event()

    def batches():
        for number in itertools.count():
            threads.append(threading.current_thread())
            if number == 2:
                third_is_read.set()
            yield examples(number)

    def after_a_step(metrics):
        assert third_is_read.wait(60)

    train(batches=batches(), callbacks=[after_a_step])
    assert len(threads) == 4 and threading.current_thread() not in threads


@pytest.mark.parametrize(("here", "elsewhere"), [(5, 3), (2, 4), (3, 0)])
def test_hosts_end_with_the_shortest_iterator_without_waiting_for_each_other(here, elsewhere, monkeypatch):
    sent = [0]

    def delayed_global_max(value):
        """Answers for the previous call, to which the other host said whether its batch of that number is missing."""
        sent.append(value)
        return max(sent[-2], len(sent) - 3 >= elsewhere)

    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(hosts, "delayed_global_max", lambda mesh: delayed_global_max)
    monkeypatch.setattr(multihost_utils, "process_allgather", None)  # Any blocking exchange would fail.
    loader = DataLoader(map(examples, range(here)), tj.make_mesh())
    assert len(list(loader.stream())) == min(here, elsewhere)


def test_a_custom_task_does_not_resume_on_other_files(train, tmp_path):
    (tmp_path / "clips").mkdir()
    for path, changed in ((tmp_path / "a.npy", tmp_path / "a.npy"), (tmp_path / "clips", tmp_path / "clips/b.wav")):
        settings = {"data.train": path, "output_dir": tmp_path / f"run-{path.stem}", "training.max_steps": 1}
        changed.write_bytes(b"first")
        train(settings)
        assert tj.train(settings["output_dir"]).step == 1
        changed.write_bytes(b"second")
        with pytest.raises(tj.InputError, match=r"corpus in data\.train has changed"):
            train(settings | {"training.max_steps": 2})
        with pytest.raises(tj.InputError, match=r"corpus in data\.train has changed"):
            tj.restore_run(settings["output_dir"]).batches()


def test_another_loss_is_logged_and_its_metric_can_choose_the_model(train, tmp_path, logged_warnings):
    train({"training.max_steps": 1})
    train({"training.max_steps": 2, "training.loss": "absolute_error"})
    assert logged_warnings == ["training.loss was None, and is absolute_error from now on"]

    settings = {"training.loss": "absolute_error", "output_dir": tmp_path / "chosen", "validation.every_steps": 1}
    run = train(settings | {"validation.metric": "first_largest_error", "validation.mode": "max"})
    errors = examples(100)["x"] @ run.variables["params"]["map"]["kernel"] - examples(100)["y"]
    logged = [line["valid_first_largest_error"] for line in records(tmp_path / "chosen", "valid_loss")]
    assert run.scores["valid_first_largest_error"] == max(logged) == pytest.approx(abs(errors).max()) != logged[-1]
    assert run.scores["valid_first_loss"] == pytest.approx(np.mean(errors**2)), "it stays the task's loss"


def test_the_logged_learning_rate_is_the_one_that_was_used_or_is_absent(train, tmp_path, logged_warnings):
    run, rates = train({"training.schedule": "halving"}), [0.3, 0.15, 0.075, 0.0375]
    assert [line["learning_rate"] for line in records(tmp_path / "run")] == pytest.approx(rates)
    assert_trees_close(run.state.params, gradient_descent(rates))
    train({"training.optimizer": "self_scheduled", "output_dir": tmp_path / "other"})
    assert not records(tmp_path / "other", "learning_rate") and "does not use the run's schedule" in logged_warnings[0]


def test_a_loss_gets_the_step_the_teacher_and_the_extra_section(train, tmp_path):
    trained = train({"task": "imitation", "extra.kd_alpha": 0.5})
    assert_trees_close(trained.state.params, gradient_descent([0.15] * 4, 2 * TARGET))
    assert [line["batches_before"] for line in records(tmp_path / "run")] == [0, 1, 2, 3]
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["extra"] == {"kd_alpha": 0.5}

    run = tj.restore_run(tmp_path / "run")
    state, _ = jax.jit(run.train_step)(run.state, next(run.batches()))
    assert run.config.extra == {"kd_alpha": 0.5}
    assert_trees_close(state.params, gradient_descent([0.15] * 5, 2 * TARGET))


def test_a_teacher_is_an_argument_of_the_program_and_one_in_a_closure_is_named(train):
    model, teacher = LinearMap(tj.TransformerConfig()), jnp.ones(2**19)
    state = tj.TrainState.create(gradient_descent([]), optax.sgd(1))

    def loss(model, variables, batch, key, teacher):
        return squared_error(model, variables, batch, key) * teacher.mean()

    step = tj.make_train_step(model, optax.sgd(1), loss=loss)
    assert not jax.make_jaxpr(step)(state, examples(0), teacher).consts
    with pytest.raises(tj.InputError, match="missing a required argument: 'teacher'"):
        step(state, examples(0))
    with pytest.raises(tj.InputError, match="the teacher has no effect"):
        tj.make_train_step(model, optax.sgd(1), loss=squared_error)(state, examples(0), teacher)
    tj.register("loss", "with_a_closure")(lambda *arguments: loss(*arguments, teacher))
    with pytest.warns(UserWarning, match=r"2 MB of arrays as constants.*Task\.teacher"):
        train({"training.loss": "with_a_closure", "training.max_steps": 1})


def test_a_run_trains_on_a_given_mesh_with_given_rules(train):
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("batch", "model"))
    run = train(mesh=mesh, rules=[("kernel$", ("model", None))])
    assert run.state.params["map"]["kernel"].sharding.shard_shape((WIDTH, 2)) == (WIDTH // 2, 2)
    assert_trees_close(run.state.params, gradient_descent([0.3] * 4))
    with pytest.raises(tj.InputError, match=r"mesh\.fsdp has no effect: train was given a mesh"):
        train({"mesh.fsdp": 2}, mesh=mesh)


def test_repeated_runs_leak_no_thread_or_descriptor(train):
    def in_use():
        gc.collect()
        return threading.active_count(), psutil.Process().num_fds()

    for steps in range(1, 7):
        next(train({"training.max_steps": steps}).batches())
        if steps == 2:
            before = in_use()
    deadline = time.monotonic() + 60  # The checkpoint writer's thread ends by itself, just after the run.
    while (np.array(in_use()) > before).any() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert (np.array(in_use()) <= before).all()


def test_matmuls_are_counted_in_scans_and_convolutions():
    def program(x, kernels, image, filters):
        return jax.lax.scan(lambda x, kernel: (x @ kernel, None), x, kernels), jax.lax.conv(
            image, filters, (1,), "VALID"
        )

    shapes = (3, 5), (7, 5, 5), (1, 2, 10), (4, 2, 3)
    assert matmul_flops(jax.make_jaxpr(program)(*map(np.ones, shapes)).jaxpr) == 2 * (7 * 3 * 5 * 5 + 4 * 8 * 2 * 3)


@pytest.mark.slow
def test_a_restored_runs_step_and_batches_equal_a_resumed_run_to_the_bit(tiny_config, tmp_path):
    settings = {"seed": 3, "training.precision": "bfloat16", "training.remat": True, "training.label_smoothing": 0.3}
    settings |= {"training.average_decay": 0.5, "training.micro_batch_tokens": 100}
    tj.train(tiny_config, overrides=settings | {"training.max_steps": 3})
    run = tj.restore_run(tmp_path / "run")
    assert (run.model.dtype, run.model.remat, run.config.seed) == (jnp.bfloat16, True, 3)
    state, continued = run.state, []
    for batch in itertools.islice(run.batches(), 5):
        state, metrics = run.train_step(state, batch)
        continued.append(float(metrics["loss"]))
    assert_trees_equal(state, tj.train(tiny_config, overrides=settings | {"training.max_steps": 8}).state)
    assert continued == losses(tmp_path / "run")[3:]
    with pytest.raises(tj.InputError, match="seed was 3, not 4"):
        tj.restore_run(tmp_path / "run", overrides={"seed": 4})


@pytest.mark.slow
def test_many_validation_sets_compile_no_more_than_one(tiny_config, tmp_path, pairs):
    def compilations(sizes):
        names, ends = [f"set{len(sizes)}_{number}" for number in range(len(sizes))], np.cumsum(sizes)
        for name, end, size in zip(names, ends, sizes, strict=True):
            write_pairs(tmp_path / name, pairs[end - size : end])
        valid, events = [{"source": f"{name}.en", "target": f"{name}.de"} for name in names], []

        def listen(event, *_, **__):
            events.append(event.endswith("jaxpr_to_mlir_module_duration"))

        jax.clear_caches()
        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            overrides = {"data.valid": valid, "training.max_steps": 1, "output_dir": tmp_path / f"run{len(sizes)}"}
            assert len(tj.train(tiny_config, overrides=overrides).scores) > 3 * len(sizes)
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)
        return sum(events)

    sizes = [1 + number % 7 for number in range(30)]
    assert 0 < compilations(sizes) <= compilations([sum(sizes)]) + 1
