import itertools
import runpy
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import transformer_jax as tj
from tests.commands import VALID, assert_trees_close, assert_trees_equal, finish, losses, records, start
from transformer_jax.config.schema import Training
from transformer_jax.training.step_factory import fit_to_device

EXAMPLES = Path(__file__).parents[2] / "examples"
SIZES = {"src_vocab_size": 9, "d_model": 8, "d_ff": 8, "num_heads": 2, "num_encoder_layers": 1, "dropout": 0}


@tj.register("model", "line")
class Line(nn.Module):
    config: tj.TransformerConfig

    @nn.compact
    def __call__(self, x):
        return x @ self.param("slope", nn.initializers.zeros, (3,))

    def example_inputs(self):
        return (np.zeros((1, 3)),)


def points(number, rows=8):
    x = np.random.default_rng(number).normal(size=(rows, 3)).astype(np.float32)
    return {"x": x, "y": x @ np.float32([1, 2, 3]), "scale": 0.5}


@tj.register("task", "fit")
class Fit(tj.Task):
    def model(self, config):
        return Line(config)

    def batches(self, tokenizer, step):
        return (points(number, 8 + 4 * (number % 2)) for number in itertools.count(step))

    def valid_batches(self, tokenizer):
        return [points(100, 4), points(101, 12)]

    def loss(self, model, variables, batch, key):
        errors = model.apply(variables, batch["x"]) - batch["y"]
        return batch["scale"] * jnp.mean(errors**2), {"error": jnp.mean(jnp.abs(errors))}

    def scores(self, model, variables, tokenizer):
        return {"first_slope": variables["params"]["slope"][0]}


@tj.register("optimizer", "sgd")
def sgd(schedule):
    return optax.sgd(schedule)


@pytest.fixture
def fit(tmp_path):
    training = {"optimizer": "sgd", "learning_rate": 0.3, "warmup_steps": 1, "log_every": 1, "max_steps": 6}
    config = {"output_dir": tmp_path / "run", "task": "fit", "training": training}
    return lambda overrides=None: tj.train(config, overrides=overrides)


@pytest.mark.parametrize("devices", [1, 4])
def test_a_custom_task_and_optimizer_follow_gradient_descent_in_numpy(fit, tmp_path, use_devices, devices):
    use_devices(devices)
    validation = {"validation": {"metric": "error", "mode": "min", "every_steps": 2}}
    fit(validation | {"training.max_steps": 3})
    run = fit(validation)
    slope, expected = np.zeros(3), []
    for number in range(6):
        x, y, _ = points(number, 8 + 4 * (number % 2)).values()
        expected.append(np.abs(x @ slope - y).mean())
        slope -= 0.3 / (number + 1) ** 0.5 * x.T @ (x @ slope - y) / len(x)
    assert [line["error"] for line in records(tmp_path / "run")] == pytest.approx(expected, rel=1e-4)
    np.testing.assert_allclose(tj.load(tmp_path / "run")[1]["params"]["slope"], slope, rtol=1e-4)
    errors = np.concatenate([valid["x"] @ slope - valid["y"] for valid in Fit.valid_batches(None, None)])
    scores = {
        "valid_loss": 0.5 * np.mean(errors**2),
        "valid_error": np.abs(errors).mean(),
        "valid_first_slope": slope[0],
    }
    assert run.scores == pytest.approx(scores, rel=1e-4) and "rows_per_second" in records(tmp_path / "run")[0]


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("task", "fat", "unknown task 'fat'; the known ones are .*fit, .*language_model.*translation"),
        ("training.optimizer", "lion", "adam, adamw, muon, .*sgd"),
        ("training.loss", "hinge", "unknown loss 'hinge'"),
        ("model_type", "curve", "unknown model 'curve'"),
        ("training.adam_beta1", 0.5, "training.adam_beta1 has no effect"),
        ("training.label_smoothing", 0.3, "label_smoothing has no effect"),
        ("data.train", "a.csv", "data.train.path has no effect: the task fit"),
        ("tokenizer.vocab_size", 999, "tokenizer.vocab_size has no effect"),
        ("training.remat", True, "training.remat needs a field"),
        ("training.precision", "bfloat16", "dtype field"),
        ("validation.metric", "bleu", "one of error, first_slope, loss"),
        ("validation.metric", "error", "set validation.mode to min or max"),
        ("validation.mode", "max", "would keep the worst loss"),
    ],
)
def test_a_name_or_a_key_without_effect_is_refused_before_the_first_step(fit, tmp_path, key, value, words):
    with pytest.raises(tj.InputError, match=words):
        fit({key: value})
    assert not (tmp_path / "run").exists()


def test_a_run_that_changes_its_mode_chooses_its_best_weights_again(fit, tmp_path):
    settings = {"validation.metric": "error", "validation.every_steps": 1}
    worst = fit(settings | {"validation.mode": "max", "training.max_steps": 3}).scores["valid_error"]
    with pytest.raises(tj.InputError, match="a finished run cannot choose its model again"):
        fit(settings | {"validation.mode": "min", "training.max_steps": 3})
    best = fit(settings | {"validation.mode": "min"}).scores["valid_error"]
    errors = [line["valid_error"] for line in records(tmp_path / "run", "valid_error")]
    assert (worst, best) == (max(errors[:3]), min(errors[3:]))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["validation.metric=blue"], "one of bleu, chrf, loss, not 'blue'"),
        (["validation.mode=min"], "would keep the worst bleu"),
    ],
)
def test_a_wrong_metric_or_mode_is_refused_before_any_slow_work(settings, words, tiny_config, command, monkeypatch):
    monkeypatch.setattr(tj.Tokenizer, "train", None)
    command("train", tiny_config, *VALID, *settings).refused(words)


def test_an_optimizer_whose_schedule_has_ended_is_refused(fit, tmp_path):
    def step_of(run):
        return tj.make_train_step(run.model, run.optimizer, loss=lambda *given: Fit.loss(None, *given))

    finished = fit({"training.schedule": "linear", "checkpoint.every_steps": 3})
    for run in (finished, tj.restore_run(tmp_path / "run")):
        with pytest.raises(tj.InputError, match="linear schedule has ended"):
            step_of(run)(run.state, points(0))
    earlier = tj.restore_run(tmp_path / "run", step=3)
    state, _ = step_of(earlier)(earlier.state, points(3))
    assert (state.params["slope"] != earlier.variables["params"]["slope"]).all()


def test_a_name_is_taken_only_by_the_same_definition():
    def define():
        return tj.register("loss", "again")(lambda *_: 0)

    assert define() is not define()
    for kind, name, words in (
        ("loss", "again", "taken"),
        ("optimizer", "adam", "taken"),
        ("norm", "a", "the kinds are"),
    ):
        with pytest.raises(tj.InputError, match=words):
            tj.register(kind, name)(sgd)


def test_a_custom_loss_gives_the_same_means_in_micro_batches(pairs, tokenizer):
    def loss(model, variables, batch, key):
        predictions = model.apply(variables, jnp.stack([batch.tgt, batch.labels, batch.tgt_segments], -1) / 400)
        value = jnp.mean((predictions - 1) ** 2, where=batch.tgt_segments != 0)
        return value, {"label": jnp.mean(batch.labels, where=batch.tgt_segments != 0)}

    batch = next(tj.make_batches(*zip(*pairs, strict=True), tokenizer, batch_tokens=256))
    padded = jax.tree.map(lambda x: np.pad(x, [(0, 1), (0, 0)])[:, None], batch)  # The last micro-batch is empty.
    step = tj.make_train_step(Line(tj.TransformerConfig()), optax.sgd(0.1), loss=loss)
    whole, parts = (step(tj.TrainState.create({"slope": np.ones(3)}, optax.sgd(0.1)), b) for b in (batch, padded))
    assert_trees_close(whole, parts)
    assert whole[1]["label"] == pytest.approx(batch.labels[batch.tgt_segments != 0].mean()) and not parts[1]["skipped"]


@pytest.mark.parametrize(
    ("result", "words"),
    [(np.ones(2), "scalar"), ((1.0, {"step": 1}), "step"), ((1.0, 2), "dict"), ((1.0, {"a": {"b": 1}}), "scalar")],
)
def test_a_malformed_loss_is_refused(result, words):
    step = tj.make_train_step(Line(tj.TransformerConfig()), optax.sgd(0.1), loss=lambda *_: result)
    with pytest.raises(tj.InputError, match=words):
        step(tj.TrainState.create({"slope": np.ones(3)}, optax.sgd(0.1)), points(0))


@tj.register("model", "bert_with_a_head")
class WithAHead(tj.Bert):
    @nn.compact
    def __call__(self, ids):
        return nn.Dense(2, name="head")(super().__call__(ids)[:, 0])


@tj.register("loss", "two_classes")
def two_classes(model, variables, batch, key):
    return tj.cross_entropy(model.apply(variables, batch["ids"]), batch["ids"][:, 0] % 2)


def test_bert_is_fine_tuned_under_a_new_head(tmp_path):
    bert = tj.Bert(tj.TransformerConfig(**SIZES, positions="learned", max_len=8))
    variables = jax.jit(bert.init)(jax.random.key(0), *bert.example_inputs())
    tj.save(tmp_path / "bert", bert, variables)
    training = {"init_from": tmp_path / "bert", "loss": "two_classes", "freeze": ["tokens"], "warmup_steps": 1}
    config = {"output_dir": tmp_path / "run", "model_type": "bert_with_a_head"}
    for steps in (1, 30):
        training |= {"max_steps": steps, "learning_rate": 0.02, "log_every": 1}
        tj.train(config | {"training": training}, batches=[{"ids": np.arange(8)[:, None]}] * 40)
    model, tuned, _ = tj.load(tmp_path / "run")
    assert_trees_equal(tuned["params"]["tokens"], variables["params"]["tokens"])
    assert type(model) is WithAHead and losses(tmp_path / "run")[-1] < losses(tmp_path / "run")[0] / 2


@pytest.mark.slow
def test_the_commands_need_the_plugin_and_take_it(tmp_path):
    plugin = ("--plugin", EXAMPLES / "classifier_task.py")
    settings = ["task=order", f"output_dir={tmp_path / 'run'}", *(f"model.{k}={v}" for k, v in SIZES.items())]
    assert "rows a second" in finish(start("check", *settings, "training.max_steps=3", *plugin)).ok().out
    assert "Validation accuracy" in finish(start("train", *settings, "training.max_steps=3", *plugin)).ok().out
    finish(start("check", tmp_path / "run")).refused("unknown model 'classifier'", "--plugin")
    finish(start("check", tmp_path / "run", "--plugin", "classifier_task", cwd=EXAMPLES)).ok()


def test_a_plugin_that_is_not_there_is_named(command):
    for name in ("absent.py", "absent.module", ""):
        command("download", "multi30k", "--plugin", name).refused(f"--plugin {name}: there is no such file")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["alibi_attention", "second_loss_term", "classifier_task", "float_frames", "continue_a_run"]
)
def test_each_example_is_short_and_trains_resumes_and_reloads(name, tmp_path, monkeypatch):
    source = (EXAMPLES / f"{name}.py").read_text()
    assert len(source.splitlines()) < 60 and "transformer_jax." not in source and "assert" in source
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    (run,) = (tmp_path / "runs").iterdir()
    assert len(list((run / "checkpoints").iterdir())) >= 2


def test_settings_that_could_not_be_resumed_are_refused_at_the_start(tmp_path):
    with pytest.raises(tj.InputError, match="weight_decay needs optimizer adamw"):
        tj.train({"output_dir": tmp_path, "task": "fit", "training": {"weight_decay": 0.1, "max_steps": 1}})


def test_a_models_field_that_the_run_overrules_is_named():
    model = tj.Transformer(tj.TransformerConfig(**SIZES), remat=True)
    with pytest.warns(UserWarning, match=r"remat has no effect in this run; set training\.remat"):
        fit_to_device(model, Training(), tj.make_mesh(), [(8, 8)])
    assert fit_to_device(model, Training(remat=True), tj.make_mesh(), ())[0].attention_backend == "blocks"


def test_a_class_of_the_same_name_from_another_file_cannot_take_a_name():
    with pytest.raises(tj.InputError, match="is taken by Fit"):
        tj.register("task", "fit")(type("Fit", (tj.Task,), {"__module__": "itertools"}))
