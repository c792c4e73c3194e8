import numpy as np
import pytest

import transformer_jax as tj
from tests.commands import assert_trees_close, assert_trees_equal, losses, records, saved_state, write_pairs
from transformer_jax.config.loading import read_config, settings_of, validated
from transformer_jax.data.readers.text import encode_lines
from transformer_jax.data.tokenizers.sentinels import sentinel_ids
from transformer_jax.training.setup import prepare_run

MODEL = {"d_model": 16, "num_heads": 2, "d_ff": 16, "num_encoder_layers": 1, "num_decoder_layers": 1, "dropout": 0}


@pytest.fixture(scope="module")
def base(tmp_path_factory, pairs):
    folder, texts = tmp_path_factory.mktemp("denoising"), [source for source, _ in pairs]
    (folder / "train.txt").write_bytes(encode_lines([*texts[:100], " ", "A <extra_id_0> runs."]))
    (folder / "valid.txt").write_bytes(encode_lines(texts[100:130]))
    return {
        "task": "denoising",
        "output_dir": str(folder / "run"),
        "data": {"dir": str(folder), "train": "train.txt", "valid": "valid.txt", "max_length": 32},
        "model": MODEL,
        "training": {"max_steps": 20, "batch_tokens": 60, "warmup_steps": 2, "learning_rate": 0.1, "log_every": 1},
    }


@pytest.fixture(scope="module")
def pretrained(base):
    return tj.train(base)


@pytest.fixture
def prepare(base, tmp_path):
    return lambda overrides: prepare_run(validated(settings_of(base, {"output_dir": tmp_path / "run"} | overrides)))


def arrays(batch):
    return batch.take(np.arange(batch.rows))


@pytest.mark.slow
def test_a_run_learns_and_resumes_to_the_bit_and_on_another_mesh(base, pretrained, tmp_path, use_devices):
    whole = pretrained.config.folder
    assert losses(whole)[-1] < losses(whole)[0] - 1 and records(whole)[0]["tokens_per_second"] > 0
    assert (pretrained.config.model.preset, pretrained.config.training.optimizer) == ("t5", "adafactor")
    parts = settings_of(base, {"output_dir": tmp_path / "parts"})
    tj.train(parts, overrides={"training.max_steps": 7})
    tj.train(parts, overrides={"training.max_steps": 17})
    assert losses(tmp_path / "parts") == losses(whole)[:17]

    use_devices(4)  # They do not divide the batch's rows.
    assert next(pretrained.batches()).src.shape[0] % 4
    tj.train(parts, overrides={"mesh.fsdp": 2})
    np.testing.assert_allclose(losses(tmp_path / "parts"), losses(whole), rtol=1e-4)
    (trees, progress), (expected, expected_progress) = saved_state(tmp_path / "parts"), saved_state(whole)
    assert_trees_close(trees["params"], expected["params"], atol=1e-3)
    assert progress["position"] == expected_progress["position"]
    with pytest.raises(tj.InputError, match=r"cannot resume .* denoising.noise_density was 0.15"):
        tj.train(parts, overrides={"denoising.noise_density": 0.3})


@pytest.mark.slow
@pytest.mark.parity
def test_transformers_loads_the_export_and_gives_the_same_validation_loss(pretrained, prepare, tmp_path, command):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    command("export", pretrained.config.folder, tmp_path / "exported", "--format", "huggingface").ok()
    theirs = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path / "exported")
    assert theirs.config.feed_forward_proj == "gated-gelu"
    [batches] = prepare({"seed": 5})[0].task.valid_batches(pretrained.tokenizer).values()
    is_real = np.concatenate([arrays(batch).tgt_segments for batch in batches]).all(axis=1)
    src, labels = (np.concatenate([getattr(arrays(b), name) for b in batches])[is_real] for name in ("src", "labels"))
    with torch.inference_mode():
        loss = theirs(input_ids=torch.tensor(src).long(), labels=torch.tensor(labels).long()).loss
    assert pretrained.scores["valid_loss"] == pytest.approx(float(loss), abs=1e-4) and not is_real.all()
    text = "The <extra_id_0> sees a <extra_id_11>."
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")
    assert exported(text).input_ids == pretrained.tokenizer.encode(text)


@pytest.mark.slow
def test_a_pretrained_run_is_fine_tuned_on_pairs(pretrained, pairs, tmp_path):
    source, target = write_pairs(tmp_path / "pairs", pairs[:50])
    data, origin = {"train": {"source": source, "target": target}}, pretrained.config.folder
    config = {"output_dir": tmp_path / "run", "data": data, "training": {"init_from": origin}}
    setup, weights = prepare_run(validated(settings_of(config)))
    assert_trees_equal(weights, tj.load(origin)[1]["params"])
    assert "split_sentences" in setup.bundle.decoding.text_steps and setup.config.training.label_smoothing == 0.1
    assert next(setup.task.batches(setup.bundle.tokenizer, 0)).take(np.arange(1)).src_segments.any()


@pytest.mark.slow
def test_a_model_without_sentinels_gets_them_and_keeps_its_embeddings(trained_run, prepare):
    _, variables, old = tj.load(trained_run)
    setup, weights = prepare({"model": {}, "training.init_from": trained_run})
    new, size = setup.bundle.tokenizer, old.vocab_size
    assert sentinel_ids(new, 100) == list(range(size, size + 100))
    assert setup.config.training.first_new_ids == (
        size,
        size,
    )
    before, after = (tree["shared_embedding"]["embedding"] for tree in (variables["params"], weights))
    np.testing.assert_array_equal(after[:size], before)
    assert len(np.unique(after[size:], axis=0)) == 100
    with pytest.raises(tj.InputError, match=r"lacks the sentinel <extra_id_0>, .* with training\.teacher"):
        prepare({"model": {}, "training.init_from": trained_run, "training.teacher": trained_run})
    with pytest.raises(tj.InputError, match=r"with tokenizer\.extend=false"):
        prepare({"model": {}, "training.init_from": trained_run, "tokenizer.extend": False})


def test_rows_hold_the_usable_lines_in_order(prepare, pairs):
    setup, _ = prepare({"tokenizer.vocab_size": 400})
    tokenizer, texts = setup.bundle.tokenizer, [source for source, _ in pairs[:100]]
    stream = [token for text in texts * 2 for token in tokenizer.encode(text)]
    assert tokenizer.vocab_size == 400
    for source in arrays(next(setup.task.batches(tokenizer, 0))).src.tolist():
        start = source[: source.index(sentinel_ids(tokenizer, 1)[0])]
        assert any(stream[index : index + len(start)] == start for index in range(len(stream)))
    [cache] = (setup.config.folder / "cache").glob("*/target.ids")
    assert np.fromfile(cache, "<u2").tolist() * 2 == stream


def test_defaults_alone_give_t5s_rows_and_shorter_ones_to_a_small_validation_set(base, tmp_path):
    data = {key: value for key, value in base["data"].items() if key != "max_length"}
    setup, _ = prepare_run(validated(settings_of({"task": "denoising", "output_dir": tmp_path, "data": data})))
    task, tokenizer = setup.task, setup.bundle.tokenizer
    batch, [[valid]] = arrays(next(task.batches(tokenizer, 0))), task.valid_batches(tokenizer).values()
    assert (batch.src.shape[1], batch.labels.shape[1]) == (512, 114) and arrays(valid).src.shape[1] < 512
    assert (setup.config.training.learning_rate, setup.config.model.token_dropout) == (0.01, 0)
    assert [topic for topic, *_ in task.report(tokenizer)][:3] == ["Rows", "First source", "First target"]


def test_t5_base_has_64_rows_for_each_device(base, tmp_path, use_devices):
    use_devices(2)
    overrides = [f"output_dir={tmp_path}", f"data.dir={base['data']['dir']}", "data.train=train.txt"]
    setup, _ = prepare_run(read_config("configs/t5-base.yaml", overrides))
    batch = arrays(next(setup.task.batches(setup.bundle.tokenizer, 0)))
    assert (batch.src.shape, batch.labels.shape) == ((128, 512), (128, 114)) and batch.tgt_segments.all()


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"data.max_length": 4000, "training.batch_tokens": 2000, "tokenizer.vocab_size": 600}, "full rows need"),
        ({"data.max_length": 2}, "data.max_length must be at least 3"),
        ({"training.batch_tokens": 4}, r"training.batch_tokens \(4\) is less than a target"),
        ({"tokenizer.vocab_size": 300}, "100 ids go to sentinels"),
        ({"tokenizer.shared": False}, "one vocabulary"),
        ({"denoising": {"objective": "ul2", "noise_density": 0.3}}, "cannot be combined with objective ul2"),
        ({"data.source_prefix": "a"}, "data.source_prefix has no effect"),
        ({"task": "language_model", "denoising.objective": "ul2"}, "denoising.objective has no effect"),
    ],
)
def test_bad_settings_are_refused(prepare, overrides, words):
    with pytest.raises(tj.InputError, match=words):
        setup, _ = prepare(overrides)
        setup.task.batches(setup.bundle.tokenizer, 0)
