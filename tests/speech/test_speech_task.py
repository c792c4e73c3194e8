"""Fine-tuning with `task: speech`."""

from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from synthetic_speech import RATE, WORDS, spoken, write_clips, write_wav

import transformer_jax as tj
from tests.commands import assert_trees_equal, losses, saved_state
from transformer_jax.config.loading import settings_of, validated
from transformer_jax.data.clips import pack_clips
from transformer_jax.inference.speech.error_rate import word_error_rates
from transformer_jax.interop.families.whisper import generation_settings
from transformer_jax.tasks.speech_loss import Styles, spec_augment
from transformer_jax.training.setup import prepare_run


@pytest.fixture
def settings(whisper_folder, tmp_path):
    (tmp_path / "data").mkdir()
    train = {"path": str(write_clips(tmp_path / "data/train.csv", 12)), "source_lang": "de"}
    training = {"init_from": str(whisper_folder), "log_every": 1}
    return {"task": "speech", "output_dir": str(tmp_path / "run"), "data": {"train": train}, "training": training}


def prepared(settings, **overrides):
    return prepare_run(validated(settings_of(settings, overrides)))[0]


@hypothesis.given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9)), min_size=1), st.integers(0, 99))
def test_packing_takes_each_clip_once_and_fits(sizes, seed):
    windows = pack_clips(np.array(sizes), (30, 9), np.random.default_rng(seed))
    assert sorted(index for window in windows for index in window) == list(range(len(sizes)))
    assert all((np.array(sizes)[window].sum(axis=0) <= (30, 9)).all() for window in windows)


def test_a_row_has_the_text_of_its_audio(settings):
    setup = prepared(settings, **{"training.batch_tokens": 20 * 48})
    tokenizer, batch = setup.bundle.tokenizer, next(setup.task.batches(None, 0)).take(np.arange(20))
    assert tokenizer.languages.source == "de" and not batch["is_uncased"].any()
    for audio, tgt, labels, counts in zip(*map(batch.get, ("audio", "tgt", "labels", "tgt_segments")), strict=True):
        assert tokenizer.pieces(tgt[:4]) == ["<|startoftranscript|>", "<|de|>", "<|transcribe|>", "<|notimestamps|>"]
        *ids, end = labels[counts != 0]
        assert end == tokenizer.eos_id and list(tgt[4 : 4 + len(ids)]) == ids
        loud = np.convolve(abs(audio), np.ones(160), "same") > 1
        bursts = np.flatnonzero(np.diff(loud, prepend=False, append=False)).reshape(-1, 2)
        pitches = [abs(np.fft.rfft(audio[start:stop], RATE)).argmax() for start, stop in bursts]
        assert [WORDS[round(np.log2(pitch / 300))] for pitch in pitches] == tokenizer.decode(ids).split()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("long.wav,one", r"row 13 \(long.wav\) is longer than the model's window of 2 seconds"),
        ("absent.wav,one", r"row 13 \(absent.wav\): No such file"),
        ("train.csv,one", r"row 13 \(train.csv\) is damaged"),
        ("train-0.wav,", "row 13 .* has no text"),
        ("train-0.wav,one <|de|>", "row 13 .* special token"),
        ("train-0.wav," + "one " * 45, "row 13 .* has 45 tokens"),
    ],
)
def test_a_bad_clip_is_refused_by_its_row(row, message, settings, tmp_path):
    write_wav(tmp_path / "data/long.wav", spoken(WORDS * 2))
    with (tmp_path / "data/train.csv").open("a") as table:
        table.write(row + "\n")
    with pytest.raises(tj.InputError, match=message):
        prepared(settings)


def test_a_model_that_learns_only_to_translate_does_so_by_default(settings):
    bundle = prepared(settings, **{"data.train.target_lang": "en"}).bundle
    assert generation_settings(bundle).items() >= {"language": "de", "task": "translate"}.items()


def test_bad_settings(settings):
    for key, value, message in [
        ("training.init_from", None, "needs training.init_from"),
        ("training.init_from", str(Path(__file__).parents[1] / "released/format-2/run"), "needs a Whisper model"),
        ("data.train.source_lang", None, "set data.train.source_lang"),
        ("data.train.target_lang", "fr", "only into English"),
        ("data.max_length", 9, "does not read it"),
    ]:
        with pytest.raises(tj.InputError, match=message):
            prepared(settings, **{key: value})


def test_capitals_teach_neither_case_nor_punctuation(whisper):
    tokenizer, logits = whisper[2], np.random.default_rng(0).normal(size=(1, 1, 400)).astype(np.float32)
    lower, title, upper, comma, other = (
        ids[0] for ids in tokenizer.encode_plain([" red", " Red", " RED", ",", " two"])
    )
    styles = Styles.of(tokenizer, 400)
    loss, gradient = jax.value_and_grad(lambda x: styles.losses(x, np.array([[lower]])).sum())(logits)
    weights, gradient = np.exp(logits[0, 0]), np.asarray(gradient[0, 0])
    assert loss == pytest.approx(-np.log(weights[[lower, title, upper]].sum() / weights[~styles.is_punctuation].sum()))
    # The three forms gain in proportion to their probabilities, and the comma neither gains nor loses.
    assert np.ptp((gradient / weights)[[lower, title, upper]]) < 1e-6 and gradient[comma] == 0 < gradient[other]


def test_only_transcripts_in_capitals_are_uncased(settings, tmp_path):
    (tmp_path / "data/train.csv").write_text(
        "audio,text\ntrain-0.wav,I SAW RED\ntrain-1.wav,A Red\ntrain-2.wav,我的AI朋友\n"
    )
    setup = prepared(settings)
    clips = [(setup.bundle.tokenizer.decode(clip.ids), clip.is_uncased) for clip in setup.task._training_clips]
    assert clips == [(" I saw red.", True), (" A Red", False), (" 我的AI朋友", False)]


def test_spec_augment_masks_spans_and_bands_of_the_audio_alone():
    masked = np.asarray(spec_augment(np.ones((8, 3000, 80)), np.arange(3000)[None] < 2000, jax.random.key(0))) == 0
    spans, bands = masked[:, :2000].all(axis=2), masked[:, :2000].all(axis=1)
    assert 0.03 < spans.mean() < 0.07 and 0.05 < bands.mean() < 0.2 and not masked[:, 2000:].any()
    assert (masked[:, :2000] == spans[:, :, None] | bands[:, None]).all()


def test_word_error_rates():
    scores = word_error_rates(
        ["Mr. Bell didn't pay $5!", "ONE dog"], ["mister Bell did not pay five dollars", "a dog"], "en"
    )
    assert scores["wer"] == pytest.approx(100 / 8) and scores["cased_wer"] == pytest.approx(100 * 6 / 9)
    assert word_error_rates(["你好，世人"], ["你好世界。"], "zh")["wer"] == 25
    assert word_error_rates(["किताब यह"], ["किताब वह"], "hi")["wer"] == 50


@pytest.mark.slow
def test_lora_resumes_exactly_and_refuses_changed_audio(settings, tmp_path, command):
    write_clips(tmp_path / "data/train.csv", 12, style=str.upper)
    overrides = {"training.lora": {}, "training.batch_tokens": 5 * 48, "training.max_steps": 6}
    whole, parts = tmp_path / "whole", tmp_path / "run"
    tj.train(settings, overrides=overrides | {"output_dir": whole})
    tj.train(settings, overrides=overrides | {"training.max_steps": 3})
    restored = tj.restore_run(parts)
    _, metrics = restored.train_step(restored.state, next(restored.batches()))
    assert metrics["loss"] == pytest.approx(losses(whole)[3])
    command("train", parts, "training.max_steps=6").ok()
    assert losses(parts) == losses(whole) and len(set(losses(whole))) == 6
    assert_trees_equal(saved_state(parts), saved_state(whole))
    write_wav(tmp_path / "data/train-3.wav", spoken(["red"]))
    command("train", parts, "training.max_steps=7").refused("data.train has changed")


@pytest.mark.slow
def test_a_random_model_learns_synthetic_speech_and_transcribes_a_long_recording(settings, tmp_path, command):
    write_clips(tmp_path / "data/train.csv", 300)
    training = {"max_steps": 500, "learning_rate": 0.005, "warmup_steps": 50, "schedule": "linear", "batch_tokens": 384}
    overrides = {f"training.{key}": value for key, value in training.items()} | {"speech.spec_augment": False}
    run = tj.train(settings, overrides=overrides)
    assert run.scores["valid_wer"] < 10 and "Whisper's" in run.scores["valid_wer_signature"]
    steps = np.random.default_rng(1).integers(1, 4, 36)  # So small a model miscounts a repeated word.
    words = [WORDS[index % 4] for index in steps.cumsum()]
    [transcript] = tj.Transcriber.load(tmp_path / "run").search([spoken(words)])
    assert transcript.language == "de" and word_error_rates([transcript.text], [" ".join(words)], "de")["wer"] < 15
    assert "285 clips" in command("check", tmp_path / "run/config.yaml").out
