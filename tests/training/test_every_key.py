"""In each kind of run, each config key changes something, or gets a message that names it."""

import functools
import typing
import warnings

import jax
import numpy as np
import pydantic
import pytest
import yaml
from flax.traverse_util import flatten_dict

import transformer_jax as tj
from tests.commands import VALID, records, write_pairs
from transformer_jax.checkpoints.shapes import weight_shapes
from transformer_jax.config.loading import config_keys, settings_of, validated
from transformer_jax.config.schema import Section
from transformer_jax.model.variants.lora import freeze
from transformer_jax.runtime.mesh import make_mesh
from transformer_jax.training.optimizer import make_optimizer
from transformer_jax.training.setup import prepare_run

# These take effect while the run goes on. `test_a_run_reads_the_rest` watches that.
LOOP_KEYS = {
    "output_dir", "data.cache_dir", "training.log_every", "training.profile_step", "training.peak_tflops",
    "training.average_decay", "training.precision", "training.attention", "training.scan_layers", "training.remat",
    "training.lora.rank", "training.lora.alpha", "training.lora.layers", "training.lora.unfrozen",
    "training.max_steps", "training.first_new_ids", "training.parallel_micro_batches",
    "training.micro_batch_tokens", "validation.every_steps", "validation.metric", "validation.patience",
    "validation.tokenize", "validation.batch_size", "validation.precision", "checkpoint.every_steps",
    "checkpoint.keep", "checkpoint.dir", "checkpoint.every_minutes", "checkpoint.keep_best", "validation.mode",
    "extra",
}  # fmt: skip
# Other keys get the next value of their type. A name that nothing has must be refused.
VALUES = {
    "model.padding_idx": 5, "model.d_head": 6, "model.num_kv_heads": 2, "model.final_norm": True,
    "data.split.valid": 9, "data.max_length_ratio": 1.05, "data.max_length": 9, "data.train.weight": 2,
    "data.train.columns": [2, 1], "data.valid.columns": [2, 1], "data.train.separator": ";",
    "data.valid.separator": ";", "tokenizer.vocab_size": 300, "tokenizer.sample_size": 20,
    "training.length_multiple": 23, "training.clip_norm": 0.5, "training.freeze": ["*/query"],
    "training.optimizer": "muon", "decoding.temperature": 0.5, "decoding.top_k": 2, "decoding.top_p": 0.5,
    "mesh.data": 2, "data.sampling_temperature": 3, "tokenizer.reserved": ["Hund"], "tokenizer.path": "none_such",
    **{f"data.{part}.{key}": "xx" for part in ("train", "valid") for key in ("source_lang", "target_lang")},
    "model.preset": "modern", "data.valid.name": "mine", "data.drop_lossy": False, "decoding.text_steps": ["recase"],
    "model.sliding_window": 1, "model.logit_softcap": 2.0, "model.attention_softcap": 2.0, "model.attention_scale": 0.3,
    "model.rotary_original_len": 8, "decoding.stop_ids": [5], "training.batch_tokens_per_device": 128,
    "denoising.objective": "ul2",
}  # fmt: skip


def leaf_keys():
    keys = config_keys()
    return [key for key in keys if not any(other.startswith(f"{key}.") for other in keys)]


def other_value(key, value):
    kinds = (config_keys()[key].annotation, *typing.get_args(config_keys()[key].annotation))
    choices = [kind for kind in kinds if isinstance(kind, str) and kind != value]
    if key in VALUES or choices:
        return VALUES[key] if key in VALUES else choices[0]
    if bool in kinds:
        return not value
    if isinstance(value, int | float):
        return value * 2 or 1 if isinstance(value, int) else value / 2 or 0.25
    assert str in kinds, f"add a value for {key}"
    return "none_such"


@functools.cache
def traced_loss(model, label_smoothing, balance_weight):
    ids = np.ones((1, 3), int)
    sources = (None, None) if isinstance(model, tj.LanguageModel) else (ids, ids)
    batch = tj.Batch(src=sources[0], src_segments=sources[1], tgt=ids, tgt_segments=ids, labels=ids)
    arguments = (batch, jax.random.key(0), label_smoothing, balance_weight)
    traced = jax.make_jaxpr(lambda params: tj.next_token_loss(model, {"params": params}, *arguments))(
        weight_shapes(model)
    )
    return str(traced), [np.asarray(value).tobytes() for value in traced.consts if isinstance(value, np.ndarray)]


def behavior(settings):
    """All that decides the first update, and the model's search. Nothing is compiled."""
    user = validated(settings)
    mesh, (setup, _) = make_mesh(**user.mesh.model_dump()), prepare_run(user)
    training, model, (loader, _) = setup.config.training, setup.bundle.model, setup.open_data(mesh)
    batches = [loaded.batch for loaded in loader.stream(3)]
    weights, optimizer = {"encoder": {"query": {"kernel": np.eye(2)}}}, make_optimizer(training, 16)
    return (
        [np.asarray(array).tobytes() for array in jax.tree.leaves(batches)],
        setup.task.fingerprints(),
        setup.bundle.decoding,
        setup.bundle.tokenizer.languages,
        traced_loss(model, training.label_smoothing, training.balance_weight),
        str(jax.make_jaxpr(lambda: optimizer.update(weights, optimizer.init(weights), weights))()),
        jax.tree.structure(freeze(weight_shapes(model), training.freeze)),
    )


def names(message, key, value):
    """Whether a message is about this key: it has the key's name, or the value that it was given."""
    return key.rpartition(".")[2] in message or (isinstance(value, str) and value in message)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["new", "init_from", "language_model", "resume"])
def test_each_key_takes_effect_or_gets_a_message_that_names_it(
    mode, tiny_config, trained_run, pairs, tmp_path, command
):
    write_pairs(tmp_path / "train", [*pairs[:101], pairs[0], ("A piñata.", "Eine Piñata."), ("A▁dog.", "Ein")])
    base = settings_of(tiny_config, {"data.valid": {"source": "valid.en", "target": "valid.de"}})
    if mode == "init_from":
        base = settings_of(base, {"model": {}, "tokenizer": {}, "training.init_from": trained_run})
    elif mode == "language_model":
        base = settings_of(base, {"task": mode, "data.train": "train.en", "data.valid": "valid.en"})
        del base["model"]["num_encoder_layers"]
    elif mode == "resume":
        command("train", tiny_config, *VALID, "training.max_steps=2").ok()
    with warnings.catch_warnings(action="error", category=UserWarning):
        usual = behavior(base)
    recorded = prepare_run(validated(base))[0].record["config"]
    values, ignored = flatten_dict(validated(recorded).model_dump(), sep="."), []
    for key in (key for key in leaf_keys() if key not in LOOP_KEYS):
        if key == "training.balance_weight":
            traced_loss.cache_clear()  # Its warning comes from tracing.
        value = other_value(key, values.get(key))
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                takes_effect, refusal = behavior(settings_of(base, {key: value})) != usual, ""
            except tj.InputError as error:
                takes_effect, refusal = False, str(error)
        messages = [refusal, *(str(warning.message) for warning in caught)]
        if not (takes_effect or any(names(message, key, value) for message in messages)):
            ignored.append((key, refusal))
    assert ignored == []


@pytest.mark.slow
def test_a_run_reads_the_rest(tiny_config, trained_run, tmp_path, monkeypatch):
    read = set()

    def watched(section, name):
        read.add((type(section), name))
        return pydantic.BaseModel.__getattribute__(section, name)

    def section_of(key):
        return type(functools.reduce(getattr, key.split(".")[:-1], config))

    overrides = {"model": {}, "tokenizer": {}, "training.init_from": trained_run, "training.lora": {}}
    overrides |= {"data.valid": {"source": "valid.en", "target": "valid.de"}, "validation.metric": "chrf"}
    config = validated(settings_of(tiny_config, overrides | {"validation.every_steps": 2}))
    monkeypatch.setattr("transformer_jax.config.ignored.warn_about_ignored_keys", lambda *_, **__: None)
    with monkeypatch.context() as patch:
        patch.setattr(Section, "__getattribute__", watched)
        run = tj.train(config.model_dump(exclude_unset=True))
    assert [key for key in LOOP_KEYS if (section_of(key), key.rpartition(".")[2]) not in read] == []
    assert run.scores["valid_chrf"] == max(record["valid_chrf"] for record in records(tmp_path / "run", "valid_chrf"))


@pytest.mark.slow
def test_ignored_keys_are_named_once_and_are_not_recorded(tiny_config, trained_run, tmp_path, command):
    settings = [f"training.init_from={trained_run}", "model={src_vocab_size: 77}", "training.profile_step=50"]
    result = command("train", tiny_config, *settings, "data.split.valid=0", "validation.every_steps=3").ok()
    for key in ("model.src_vocab_size", "tokenizer.vocab_size", "training.profile_step", "validation.every_steps"):
        assert result.err.count(f"warning: {key} has no effect") == 1
    stored = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert "tokenizer" not in stored and stored["model"]["src_vocab_size"] == tj.load(trained_run)[2].vocab_size
    assert "no effect" not in command("train", tmp_path / "run", "training.max_steps=7").ok().err
    finished = command("train", tmp_path / "run", "decoding.beam_size=3").ok()
    assert "decoding.beam_size has no effect: the run is finished" in finished.err
