"""Training loses no text by default: not to the tokenizer, and not to a limit on length."""

import functools
import shutil
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
import yaml
from flax.traverse_util import flatten_dict

import transformer_jax as tj
from tests.commands import assert_trees_close, write_pairs
from tests.inference.test_generation import language_model
from tests.models import random_model
from tests.tokenizer_kinds import learn, sentencepiece_model
from transformer_jax.config.loading import read_config
from transformer_jax.config.schema import Training
from transformer_jax.data.synthetic import synthetic_pairs
from transformer_jax.progress import log
from transformer_jax.training.optimizer import make_optimizer
from transformer_jax.training.setup import Inputs, prepare_run

PAIRS = synthetic_pairs(1000, seed=1)
TEXTS = [text for pair in PAIRS for text in pair]
CHRISTMAS, STRUCK_OUT, INVISIBLE = (
    ("The dog.", "Der Noël."),
    ("The <s>dog</s>.", "Der Hund."),
    ("The dog.", "Der\u200bHund."),
)
learned = functools.cache(lambda kind: learn(kind, TEXTS, 120))


def dialogues(count, sentences):
    """A sentence has about 10 tokens."""
    return [(" ".join(pair[0] for pair in PAIRS[n : n + sentences]), PAIRS[n][1]) for n in range(count)]


@pytest.fixture
def pretrained(tmp_path):
    """Saves a model, and gives the setting that fine-tunes it."""

    def save(kind="unigram", decoding=None, **fields):
        size = learned(kind).vocab_size
        fields = {"src_vocab_size": size, "tgt_vocab_size": size, "num_decoder_layers": 1, "max_len": 5000} | fields
        tj.save(tmp_path / "model", *random_model(**fields), learned(kind), tj.DecodingOptions(**decoding or {}))
        return f"training.init_from={tmp_path / 'model'}"

    return save


@pytest.fixture
def prepare(tmp_path):
    """A run's setup, and what it would train on, with no setting but those given. Nothing is compiled."""

    def run(pairs, *settings, tokenizer=None):
        source, target = write_pairs(tmp_path / "train", pairs)
        files = [f"data.train.source={source}", f"data.train.target={target}", "data.split.valid=0"]
        config = read_config(None, [f"output_dir={tmp_path / 'run'}", *files, *settings])
        setup, _ = prepare_run(config, Inputs(tokenizer=tokenizer))
        return setup, setup.task.training_corpora(setup.bundle.tokenizer, limit_dropped=True)[0]

    return run


def targets_of(setup, trainable):
    side = trainable.kept.target
    rows = (side.ids[first : first + length] for first, length in zip(side.starts, side.lengths, strict=True))
    return [setup.bundle.tokenizer.decode(row) for row in rows]


@pytest.mark.parametrize("kind", ["unigram", "bpe", "marian"])
def test_fine_tuning_extends_the_tokenizer_for_over_a_thousandth_of_the_pairs(prepare, pretrained, kind):
    pairs = [CHRISTMAS, CHRISTMAS, *PAIRS]
    setup, trainable = prepare(pairs, pretrained(kind))
    assert targets_of(setup, trainable) == [pair[1] for pair in pairs]
    assert setup.record["config"]["tokenizer"]["extend"] is True


def test_fewer_lossy_pairs_are_left_out_and_counted(prepare, pretrained):
    setup, trainable = prepare([CHRISTMAS, STRUCK_OUT, *PAIRS], pretrained())
    assert setup.bundle.tokenizer.files() == learned("unigram").files()
    assert targets_of(setup, trainable) == [pair[1] for pair in PAIRS]
    assert "kept 1000 pairs; dropped 2 with text that the tokenizer loses" in str(trainable)


@pytest.mark.parametrize(
    ("kind", "pair", "settings", "words"),
    [
        ("unigram", CHRISTMAS, ["tokenizer.extend=false"], r"'ë', as in pair 1 of .*tokenizer\.extend=true"),
        ("wordpiece", CHRISTMAS, [], "'ë'"),
        ("unigram", INVISIBLE, [], r"'\\u200b'"),
        ("bytes", STRUCK_OUT, [], "'<s>', '</s>', which is read as a control token"),
        ("ours", ("The▁dog.", "Der Hund."), [], "'▁'"),
    ],
)
def test_what_no_new_piece_saves_is_dropped_up_to_two_percent(prepare, pretrained, kind, pair, settings, words):
    settings, many = [pretrained(kind), *settings], [pair] * 3 + PAIRS[:97]
    setup, trainable = prepare([pair] * 2 + PAIRS[:98], *settings)
    assert len(trainable.kept) == 98 and setup.bundle.tokenizer.files() == learned(kind).files()
    with pytest.raises(tj.InputError, match=rf"would drop 3 of 100 .*{words}.*data\.drop_lossy=true"):
        prepare(many, *settings)
    assert [len(prepare(many, *settings, f"data.drop_lossy={value}")[1].kept) for value in (True, False)] == [97, 100]


def test_a_tokenizer_file_is_extended_and_a_tokenizer_from_python_is_not(prepare, pretrained, tmp_path):
    (tmp_path / "custom.model").write_bytes(sentencepiece_model(TEXTS, 120))
    pairs = [CHRISTMAS, *PAIRS[:99]]
    assert targets_of(*prepare(pairs, f"tokenizer.path={tmp_path / 'custom.model'}"))[0] == CHRISTMAS[1]
    setup, trainable = prepare(pairs, pretrained(), tokenizer=learned("unigram"))
    assert len(trainable.kept) == 99 and setup.bundle.tokenizer.files() == learned("unigram").files()


def test_a_language_model_gains_characters_and_drops_a_control_token(tmp_path):
    tj.save(tmp_path / "lm", *language_model(learned("unigram"), num_decoder_layers=1))
    texts = ["Noël", "The </s> dog.", *["The dog."] * 98]
    (tmp_path / "train.txt").write_text("\n".join(texts), encoding="utf-8")
    settings = [f"training.init_from={tmp_path / 'lm'}", f"data.train={tmp_path / 'train.txt'}"]
    setup, _ = prepare_run(read_config(None, ["task=language_model", f"output_dir={tmp_path}/run", *settings]))
    [trainable] = setup.task.training_corpora(setup.bundle.tokenizer)
    assert targets_of(setup, trainable) == [texts[0], *texts[2:]]


@pytest.mark.parametrize("fine_tunes", [True, False])
def test_the_length_limit_follows_the_corpus_but_not_an_outlier(prepare, pretrained, fine_tunes):
    settings = [pretrained()] * fine_tunes
    setup, trainable = prepare([*dialogues(60, 75), *PAIRS[:140]], *settings)
    longest = trainable.kept.source.lengths.max()
    assert len(trainable.kept) == 200 and 512 < longest <= setup.config.data.max_length < longest + 256
    assert setup.record["config"]["training"]["batch_tokens"] >= longest
    setup, trainable = prepare([*dialogues(1, 75), *PAIRS[:199]], *settings)
    assert len(trainable.kept) == 199 and setup.config.data.max_length == 256


@pytest.mark.parametrize(
    ("fields", "settings", "fix"),
    [
        ({"max_len": 300}, [], "raise model.max_len"),
        ({"max_len": 300}, ["data.max_length=2000"], "raise model.max_len"),
        ({"max_len": 300, "positions": "learned"}, [], "start from a model with more positions"),
        ({}, ["training.batch_tokens=300"], "raise training.batch_tokens"),
    ],
)
def test_a_limit_that_drops_over_two_percent_must_be_asked_for(prepare, pretrained, fields, settings, fix):
    pairs, origin = [*dialogues(3, 75), *PAIRS[:97]], pretrained(**fields)
    with pytest.raises(tj.InputError, match=f"3 have more than 300 tokens; {fix}, or set data.max_length=300"):
        prepare(pairs, origin, *settings)
    others = [setting for setting in settings if "max_length" not in setting]
    assert len(prepare(pairs, origin, *others, "data.max_length=300")[1].kept) == 97


def test_the_stored_decoding_limits_hold_the_training_pairs(prepare, pretrained):
    pairs = [*dialogues(5, 10), *(pair[::-1] for pair in dialogues(5, 12))]
    origin = pretrained(decoding={"max_source_tokens": 30, "min_length": 30, "max_length": 40})
    setup, trainable = prepare(pairs, origin)
    actual, sources, targets = setup.bundle.decoding, trainable.kept.source.lengths, trainable.kept.target.lengths
    assert (actual.max_source_tokens, actual.min_length + 1, actual.max_length) == (
        max(sources),
        min(targets),
        max(targets),
    )
    assert prepare(pairs, origin, "decoding.max_length=35")[0].bundle.decoding.max_length == 35
    setup, trainable = prepare(pairs)
    assert setup.bundle.decoding.max_length == max(trainable.kept.target.lengths)
    assert prepare(PAIRS[:100])[0].bundle.decoding.max_length is None


@pytest.mark.slow
@pytest.mark.parametrize("part", ["training.lora.rank=2", "training.freeze=[encoder, '*embedding', output]"])
def test_only_the_new_rows_of_a_frozen_embedding_train(pretrained, tiny_config, tmp_path, command, part):
    write_pairs(tmp_path / "train", [*PAIRS[:20], *[("The ñ.", "Der Noël.")] * 20])
    settings = ("train", tiny_config, "model={}", "tokenizer={}", pretrained(), part)
    first = flatten_dict(prepare_run(read_config(str(tiny_config), settings[2:]))[1], sep="/")
    assert "warning" not in command(*settings, "training.max_steps=2").ok().err
    assert "Resuming" in command(*settings, "training.max_steps=3").ok().err
    assert "finished" in command("train", tmp_path / "run").ok().err

    _, variables, tokenizer = tj.load(tmp_path / "run", step=3)
    assert_trees_close(variables, tj.load(tmp_path / "run")[1])
    trained, old = flatten_dict(jax.device_get(variables["params"]), sep="/"), learned("unigram").vocab_size
    used = {"src_embedding/tokens/embedding": "ñ.", "tgt_embedding/tokens/embedding": "Noël.", "output/kernel": "Noël."}
    for path, word in used.items():
        change = (trained[path] - first[path]).T if "kernel" in path else trained[path] - first[path]
        assert not change[:old].any() and change[max(tokenizer.encode(word))].any()


def test_adam_moves_new_vectors_in_proportion_to_their_norm():
    optimizer = make_optimizer(Training(first_new_ids=(1, 2), learning_rate=0.01, warmup_steps=1), d_model=4)
    large, small = np.full((3, 4), 50, np.float32), np.full((3, 4), 0.1, np.float32)
    params = {
        "src_embedding": {"tokens": {"embedding": large}},
        "tgt_embedding": {"tokens": {"embedding_of_new_ids": large}},
        "shared_embedding": {"embedding": small},
        "output": {"kernel": large.T},
    }
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    steps = {path[0]: -(value.T if "kernel" in path else value)[:, 0] for path, value in flatten_dict(updates).items()}
    expected = {"src_embedding": [0.01, 1, 1], "tgt_embedding": [1, 1, 1], "output": [0.01, 0.01, 1]}
    for name, value in (expected | {"shared_embedding": [0.01] * 3}).items():
        np.testing.assert_allclose(steps[name], value, rtol=1e-4)


def test_validation_text_gains_characters_too_and_keeps_every_pair(prepare, pretrained, tmp_path, monkeypatch):
    source, target = write_pairs(tmp_path / "valid", [("The ß.", "Der Łund."), STRUCK_OUT])
    setup, _ = prepare([CHRISTMAS, *PAIRS[:20]], pretrained(), f"data.valid={{source: {source}, target: {target}}}")
    said = []
    monkeypatch.setattr(log, "warning", lambda message, finding: said.append(finding))
    [[rows]] = setup.task.valid_batches(setup.bundle.tokenizer).values()
    batch = rows.take(np.arange(rows.rows))
    assert np.sum(batch.labels == setup.bundle.tokenizer.eos_id) == 2
    assert len(said) == 1 and "1 of 2 sources (50%) have '<s>', '</s>'" in said[0]


@pytest.mark.slow
def test_a_run_resumes_with_the_limits_that_its_corpus_gave_it(tmp_path, command):
    source, target = write_pairs(tmp_path / "train", [*dialogues(4, 40), *(pair[::-1] for pair in dialogues(4, 12))])
    sizes = "model={preset: paper, d_model: 8, num_heads: 2, d_ff: 8, num_encoder_layers: 1, num_decoder_layers: 1}"
    settings = ("train", f"data.train={{source: {source}, target: {target}}}", f"output_dir={tmp_path / 'run'}", sizes)
    assert "kept 8 pairs" in command(*settings, "training.max_steps=1").ok().err
    stored = (tmp_path / "run/config.yaml").read_text()
    assert yaml.safe_load(stored)["data"]["max_length"] == 512 and yaml.safe_load(stored)["decoding"]["max_length"]
    command(*settings, "training.max_steps=2").ok()
    assert (tmp_path / "run/config.yaml").read_text() == stored.replace("max_steps: 1", "max_steps: 2")


def test_an_earlier_run_keeps_its_lossy_pairs_and_its_trained_embeddings(tmp_path):
    fixture = Path(__file__).parents[1] / "released/format-1-lora"
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    settings = [f"output_dir={run}", f"data.dir={fixture}", "training.lora.unfrozen=null"]
    config = prepare_run(read_config(str(run / "config.yaml"), settings))[0].config
    assert config.data.drop_lossy is False and config.training.lora.unfrozen and not config.training.first_new_ids


def test_make_batches_drops_a_few_lossy_pairs_and_refuses_many():
    sources, targets = map(list, zip(*PAIRS[:50], strict=True))
    make = functools.partial(tj.make_batches, tokenizer=learned("marian"))
    with warnings.catch_warnings(action="error"):
        make(sources, targets)
    targets[3] = CHRISTMAS[1]
    with pytest.warns(UserWarning, match=r"kept 49 pairs; .*1 of 50 targets \(2%\) lose .*'ë', as in targets\[3\]"):
        assert learned("marian").unknown_id not in next(make(sources, targets)).labels
    targets[4] = CHRISTMAS[1]
    for first_side in (sources, None):
        with pytest.raises(tj.InputError, match=r"2 of 50 .* drop_lossy=True"):
            make(first_side, targets)
        with pytest.warns(UserWarning, match="kept 48"):
            make(first_side, targets, drop_lossy=True)
        assert learned("marian").unknown_id in next(make(first_side, targets, drop_lossy=False)).labels


def test_make_batches_keeps_long_pairs():
    rows = [[5] * length for length in (3, 300, 700)]
    batch = next(tj.make_batches(rows, [[6]] * 3, None, start_id=0))
    assert np.count_nonzero(batch.src_segments) == 1003
