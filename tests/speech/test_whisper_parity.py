"""Whisper against transformers, peft and faster-whisper."""

import json

import numpy as np
import pytest
from synthetic_speech import RATE, WORDS, random_whisper, spoken, write_clips

import transformer_jax as tj
from transformer_jax.checkpoints.shapes import weight_shapes
from transformer_jax.interop.families import whisper as family
from transformer_jax.interop.families.family import Saved
from transformer_jax.interop.weight_mapping import to_weights

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("error:.*may differ")]

CLIPS = [spoken(WORDS[:count]) for count in (1, 3, 4)]


@pytest.mark.parametrize("bins", [80, 128])
def test_features(bins):
    import transformers

    samples = np.random.default_rng(0).normal(0, 0.01, (1, 2 * RATE)).astype(np.float32)
    samples[:, :25_600] += CLIPS[2]
    expected = transformers.WhisperFeatureExtractor(bins, chunk_length=2)(samples, sampling_rate=RATE)["input_features"]
    np.testing.assert_allclose(tj.log_mel(samples, bins).mT, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("width", "encoder", "decoder", "bins", "vocab_size"),
    [(768, 12, 12, 80, 51864), (1280, 32, 32, 128, 51866), (1280, 32, 4, 128, 51866), (1280, 32, 2, 80, 51865)],
    ids=["small.en", "large-v3", "turbo", "distil-large-v2"],
)
def test_published_sizes_have_our_names_and_shapes(width, encoder, decoder, bins, vocab_size):
    import torch
    import transformers

    sizes = {f"{stack}_attention_heads": width // 64 for stack in ("encoder", "decoder")}
    sizes |= {f"{stack}_ffn_dim": 4 * width for stack in ("encoder", "decoder")}
    config = transformers.WhisperConfig(
        vocab_size=vocab_size, num_mel_bins=bins, d_model=width, encoder_layers=encoder, decoder_layers=decoder, **sizes
    )
    with torch.device("meta"):
        state = transformers.WhisperForConditionalGeneration(config).model.state_dict()
    tensors = {name: np.broadcast_to(np.float32(0), tensor.shape) for name, tensor in state.items()}
    model, tensors = family.FAMILY.read(Saved(config.to_dict(), tensors, None, {"alignment_heads": [[20, 1]]}))
    names = {path: name.removeprefix("model.") for path, name in family.NAMES.items()}
    weights = to_weights(weight_shapes(model), tensors, names, (), "")
    assert weights["conv1/kernel"].shape == (3 * bins, width) and max(model.timing_heads)[0] < decoder


@pytest.mark.parametrize("is_multilingual", [True, False])
def test_an_export_gives_the_same_text_in_transformers_and_comes_back(is_multilingual, command, tmp_path):
    import ctranslate2
    import torch
    import transformers

    model, variables, *_ = ours = random_whisper(is_multilingual=is_multilingual, alignment_heads=((0, 1),))
    tj.save(tmp_path / "ours", *ours)
    command("export", tmp_path / "ours", tmp_path / "theirs", "--format", "huggingface").ok()
    peer, report = transformers.WhisperForConditionalGeneration.from_pretrained(
        tmp_path / "theirs", output_loading_info=True
    )
    assert not any(report.values())
    processor = transformers.WhisperProcessor.from_pretrained(tmp_path / "theirs")
    features, ids = (
        processor(CLIPS, sampling_rate=RATE, return_tensors="pt")["input_features"],
        np.arange(15).reshape(3, 5),
    )
    with torch.inference_mode():
        expected = peer(features, decoder_input_ids=torch.tensor(ids)).logits
    np.testing.assert_allclose(model.apply(variables, features.mT.numpy(), ids), expected, atol=1e-4)

    command("export", tmp_path / "ours", tmp_path / "ctranslate2", "--format", "ctranslate2").ok()
    assert ctranslate2.models.Whisper(str(tmp_path / "ctranslate2")).is_multilingual == is_multilingual

    peer.save_pretrained(tmp_path / "saved")
    processor.save_pretrained(tmp_path / "saved")
    assert tj.load(tmp_path / "saved")[0] == model
    transcriber, asked = tj.Transcriber.load(tmp_path / "saved"), {"language": "de"} if is_multilingual else {}
    special = list(range(transcriber.tokenizer.eos_id + 1, 400))
    for beams in (1, 3):
        outputs = peer.generate(features, **asked, num_beams=beams, max_new_tokens=8, suppress_tokens=special)
        texts = transcriber.transcribe(CLIPS, **asked, beam_size=beams, max_length=8, raw=True)
        assert texts == [" ".join(transcriber.tokenizer.decode(row).split()) for row in outputs.tolist()]


@pytest.mark.parametrize(
    ("generation", "config", "defaults"),
    [
        ({"language": "german", "task": "translate"}, {}, ("de", "translate")),
        ({"language": "<|zh|>"}, {}, ("zh", "transcribe")),
        ({}, {"forced_decoder_ids": [[1, 392], [2, 394]]}, ("de", "translate")),
        ({"forced_decoder_ids": [[1, None], [2, 395]]}, {"forced_decoder_ids": [[1, 391]]}, (None, "transcribe")),
    ],
)
def test_a_model_as_transformers_4_saves_it(generation, config, defaults, whisper, whisper_folder, command, tmp_path):
    import tokenizers

    command("export", whisper_folder, tmp_path, "--format", "huggingface").ok()
    fast = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    fast.model.save(str(tmp_path))
    added = {token.content: index for index, token in fast.get_added_tokens_decoder().items()}
    (tmp_path / "added_tokens.json").write_text(json.dumps(added))
    (tmp_path / "tokenizer.json").unlink()
    for name, entries in (("generation_config.json", generation), ("config.json", config)):
        old = {key: value for key, value in json.loads((tmp_path / name).read_text()).items() if key != "task"}
        (tmp_path / name).write_text(json.dumps(old | entries))
    transcriber = tj.Transcriber.load(tmp_path)
    assert (transcriber.tokenizer.languages.source, transcriber.default_task) == defaults
    assert transcriber.tokenizer.encode_plain([" Red, é<|de|>"]) == whisper[2].encode_plain([" Red, é<|de|>"])
    assert b"<|notimestamps|>" in transcriber.tokenizer.files()["tokenizer.json"]


def test_a_fine_tuned_model_loads_in_peft_and_faster_whisper(command, tmp_path):
    import faster_whisper
    import peft
    import torch
    import transformers

    base, run = tmp_path / "base", tmp_path / "run"
    tj.save(tmp_path / "random", *random_whisper(is_multilingual=False, seconds=30, max_len=448))
    command("export", tmp_path / "random", base, "--format", "huggingface").ok()
    settings = [f"data.train={write_clips(tmp_path / 'clips.csv', 2)}", "training.lora={}", "training.max_steps=2"]
    settings += ["training.warmup_steps=0", "training.learning_rate=0.05"]
    command("train", "task=speech", f"training.init_from={base}", *settings, f"output_dir={run}").ok()
    for format in ("peft", "ctranslate2", "huggingface"):
        command("export", run, tmp_path / format, "--format", format).ok()

    model, variables, tokenizer = tj.load(run)
    features, ids = np.array(model.features(CLIPS[1][None])), np.arange(5)[None]
    adapted = peft.PeftModel.from_pretrained(
        transformers.WhisperForConditionalGeneration.from_pretrained(base), tmp_path / "peft"
    )
    with torch.inference_mode():
        expected = adapted(input_features=torch.tensor(features).mT, decoder_input_ids=torch.tensor(ids)).logits
    np.testing.assert_allclose(model.apply(variables, features, ids), expected, atol=1e-4)

    merged = transformers.WhisperForConditionalGeneration.from_pretrained(tmp_path / "huggingface")
    assert merged.generate(torch.tensor(features).mT, max_new_tokens=2).shape == (1, 2)

    peer = faster_whisper.WhisperModel(str(tmp_path / "ctranslate2"), "cpu", compute_type="float32")
    start, special = [tokenizer.start_id, 399], list(range(tokenizer.eos_id + 1, 400))
    [result] = peer.model.generate(
        peer.encode(features[0].T), [start], beam_size=1, max_length=12, suppress_tokens=special
    )
    [text] = tj.Transcriber.load(run).transcribe(CLIPS[1:2], raw=True, max_length=len(result.sequences_ids[0]))
    assert text == " ".join(tokenizer.decode(result.sequences_ids[0]).split())
    assert json.loads((tmp_path / "ctranslate2/preprocessor_config.json").read_text())["feature_size"] == 80


def test_the_normalizer_is_whispers():
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer as Theirs
    from whisper_normalizer.english import EnglishTextNormalizer

    text = "Mr. Bell didn't pay £800, um, on the twenty-first [noise] (really); it's 3.5 per cent!"
    assert EnglishTextNormalizer()(text).split() == Theirs({})(text).split()
