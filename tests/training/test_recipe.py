import operator

import pytest
import yaml

import transformer_jax as tj
from tests.commands import records
from transformer_jax.config import resolve
from transformer_jax.config.loading import config_keys, read_config, validated
from transformer_jax.config.resolve import CorpusStatistics, corpus_defaults
from transformer_jax.data.corpus import Corpus


def completed(tokens, *overrides, path=None, letters="a"):
    """The config for a corpus of about that many target tokens."""
    pairs, user = [(letters, "x" * 3996)] * (tokens // 1000), read_config(path, ["data.train=a.csv", *overrides])
    statistics = CorpusStatistics.of([Corpus.of("a", lambda: pairs)])
    return resolve.resolve(user, data=corpus_defaults(resolve.resolve(user), statistics))


def test_each_source_of_defaults_gives_way_to_the_next():
    keys = ["training.max_steps", "training.warmup_steps", "training.batch_tokens", "model.d_ff"]
    user = validated({"model": {"d_ff": 4, "preset": "modern"}})
    stored = {"training": {"batch_tokens": 3, "log_every": 3}, "model": {"d_ff": 3}}
    task, data = dict.fromkeys(keys, 1) | {"model.gated": False}, dict.fromkeys(keys[1:], 2)
    config = resolve.resolve(user, task=task, data=data, stored=stored)
    assert [operator.attrgetter(key)(config) for key in keys] == [1, 2, 3, 4]
    assert (config.model.norm, config.model.gated) == ("rms", False)
    assert config.training.log_every == 100, "nothing chose it, so removing it from a config restores its default"


def test_vocabulary_size_and_schedule_grow_with_the_corpus():
    configs = [completed(tokens) for tokens in (10_000, 500_000, 10_000_000, 100_000_000)]
    assert [config.tokenizer.vocab_size for config in configs] == [500, 4000, 17_500, 32_000]
    assert [config.model.d_model for config in configs] == [128, 128, 256, 512]
    assert [config.training.batch_tokens for config in configs] == [512, 2304, 8192, 25_000]
    assert [config.training.max_steps for config in configs] == [400, 4300, 24_400, 80_000]
    assert completed(500_000, letters="".join(map(chr, range(0x4E00, 0x4E00 + 3000)))).tokenizer.vocab_size == 7000


def test_given_keys_win_and_the_others_fit_them():
    config = completed(500_000, "model.d_model=100", "training.weight_decay=0.3", "training.max_steps=7")
    assert (config.model.d_model, config.model.num_heads, config.model.d_ff, config.model.pre_norm) == (
        100,
        2,
        150,
        True,
    )
    training = config.training
    assert (training.optimizer, training.weight_decay, training.max_steps) == ("muon", 0.3, 7)
    assert (training.schedule, training.warmup_steps) == ("inverse_sqrt", completed(500_000).training.warmup_steps)
    assert completed(500_000, "training.optimizer=adam").training.weight_decay == 0


def test_the_preset_and_not_the_sizes_decides_the_architecture():
    sizes = {"d_model": 64, "num_encoder_layers": 2, "num_decoder_layers": 1}
    overrides = [*(f"model.{name}={size}" for name, size in sizes.items()), "training.warmup_steps=9"]
    modern, config = completed(500_000, *overrides), completed(500_000, *overrides, "model.preset=paper")
    assert (modern.model.preset, modern.model.positions, modern.training.optimizer) == ("modern", "rotary", "muon")
    assert config.architecture() == tj.TransformerConfig(**sizes)
    assert (config.training.optimizer, config.training.learning_rate) == ("adam", None)


def test_fine_tuning_gets_a_schedule_and_no_architecture():
    config = completed(500_000, "training.init_from=other")
    assert not config.model.model_fields_set and (config.training.optimizer, config.training.max_steps) == ("adam", 700)


@pytest.mark.parametrize("name", ["base", "big", "finetune-t5"])
def test_a_whole_recipe_does_not_depend_on_the_corpus(name):
    path = f"configs/{name}.yaml"
    assert completed(500_000, path=path).model_dump() == read_config(path, ["data.train=a.csv"]).model_dump()


@pytest.mark.parametrize("tokens", [10_000, 100_000_000])
def test_every_chosen_key_is_one_that_a_resumed_run_keeps(tokens):
    assert resolve.set_keys(completed(tokens)).keys() - {"data.train.path"} <= resolve._KEPT_KEYS <= set(config_keys())


@pytest.mark.slow
def test_a_path_alone_trains_and_the_run_keeps_its_defaults(tmp_path, pairs, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(resolve, "_SIZES", [resolve._SIZES[0]._replace(d_model=16, encoder_layers=1, decoder_layers=1)])
    (tmp_path / "pairs.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in pairs[:150]))
    command("train", "pairs.tsv").refused("data.train=pairs.tsv")
    command("train", "data.train=pairs.tsv", "training.max_steps=2").ok()
    resolved = (tmp_path / "runs/default/config.yaml").read_text()
    settings = yaml.safe_load(resolved)
    assert (settings["model"]["d_model"], settings["training"]["warmup_steps"]) == (16, 30)

    monkeypatch.setattr(resolve, "_SIZES", [resolve._SIZES[0]._replace(d_model=32, muon_learning_rate=1.0)])
    command("train", "data.train=pairs.tsv", "training.max_steps=3").ok()
    assert records(tmp_path / "runs/default")[-1]["step"] == 3
    assert (tmp_path / "runs/default/config.yaml").read_text() == resolved.replace("max_steps: 2", "max_steps: 3")
