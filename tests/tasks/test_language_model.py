import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests import formulas
from tests.commands import assert_trees_equal, losses, records, saved_state
from transformer_jax.data.readers.text import encode_lines


@pytest.fixture
def settings(tmp_path, pairs):
    texts = [source for source, _ in pairs]
    (tmp_path / "train.txt").write_bytes(encode_lines([*texts[:100], " ", " ".join(texts[:9])]))
    (tmp_path / "valid.txt").write_bytes(encode_lines([*texts[100:104], "", " ".join(texts[104:110])]))
    return [
        "task=language_model", f"data.dir={tmp_path}", "data.train=train.txt", "data.valid=valid.txt",
        f"output_dir={tmp_path / 'run'}", "model.d_model=16", "model.num_decoder_layers=1", "model.d_ff=32",
        "model.num_heads=2", "data.max_length=24", "training.max_steps=20", "training.batch_tokens=256",
        "training.learning_rate=0.02", "training.warmup_steps=3", "training.log_every=1", "model.preset=paper",
    ]  # fmt: skip


@pytest.mark.slow
def test_perplexity_is_that_of_each_window_alone_and_a_run_resumes_to_the_bit(settings, tmp_path, command):
    result = command("train", *settings).ok()
    assert "dropped 1 blank" in result.err and losses(tmp_path / "run")[-1] < losses(tmp_path / "run")[0] - 1
    model, variables, tokenizer = tj.load(tmp_path / "run")
    texts, expected = [text for text in (tmp_path / "valid.txt").read_text().splitlines() if text], []
    for ids in map(tokenizer.encode_target, texts):
        for labels in (ids[start : start + 24] for start in range(0, len(ids), 24)):
            logits = model.apply(variables, np.array([[tokenizer.start_id, *labels[:-1]]]))[0]
            expected += list(-np.log(formulas.softmax(np.float64(logits)))[range(len(labels)), labels])
    (actual,) = records(tmp_path / "run", "valid_perplexity")
    assert actual["valid_perplexity"] == pytest.approx(np.exp(np.mean(expected)), rel=1e-4) and len(ids) > 24
    assert f"perplexity {actual['valid_perplexity']:.3f}" in result.out

    command("train", *settings, f"output_dir={tmp_path / 'parts'}", "training.max_steps=7").ok()
    command("train", tmp_path / "parts", "training.max_steps=20").ok()
    assert_trees_equal(saved_state(tmp_path / "parts"), saved_state(tmp_path / "run"))
    command("train", tmp_path / "run", "task=translation").refused("cannot resume", "task was language_model")


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_gpt2_is_fine_tuned_from_its_own_weights(settings, tmp_path, tokenizer, command, precision):
    sizes = {"d_model": 16, "num_heads": 2, "d_ff": 16, "num_decoder_layers": 2, "max_len": 16, "dropout": 0}
    tied = {"scale_embeddings": False, "tie_output": True, "output_bias": False}
    model = tj.Gpt2(tj.TransformerConfig(tgt_vocab_size=tokenizer.vocab_size, positions="learned", **sizes, **tied))
    tj.save(tmp_path / "gpt2", model, jax.jit(model.init)(jax.random.key(0), *model.example_inputs()), tokenizer)
    tuned = [f"training.init_from={tmp_path / 'gpt2'}", f"training.precision={precision}", "training.scan_layers=true"]
    without_sizes = [setting for setting in settings if not setting.startswith("model.")]
    command("train", *without_sizes, *tuned, "task=translation", "data.train=null", "data.valid=null").refused(
        "is a Gpt2"
    )
    command("train", *without_sizes, *tuned).ok()
    assert tj.load(tmp_path / "run")[0] == model.clone(start_token=True)
    assert losses(tmp_path / "run")[-1] < losses(tmp_path / "run")[0] - 1


@pytest.mark.slow
def test_the_default_architecture_is_exported_as_llama(settings, tmp_path, command):
    command("train", *settings[:-1], "training.max_steps=1", "data.valid=null").ok()
    command("export", tmp_path / "run", tmp_path / "exported", "--format", "huggingface").ok()
    assert '"LlamaForCausalLM"' in (tmp_path / "exported/config.json").read_text()


def test_check_reports_on_plain_text(settings, command):
    report = command("check", *settings).ok().out
    assert "Texts: " in report and "to validate" in report and "source positions" not in report


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("data.train=pairs.csv", "plain text"),
        ("data.train.columns=[1,2]", "data.train.columns is for pairs"),
        ("data.source_prefix=a", "data.source_prefix has no effect"),
        ("model.num_encoder_layers=2", "no encoder"),
    ],
)
def test_what_belongs_to_pairs_is_refused(settings, command, override, words):
    command("train", *settings, override).refused(words)
