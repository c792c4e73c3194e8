"""`Transcriber` and its command, with a random model. Where the text matters, a script replaces the search."""

import functools
import json

import jax
import numpy as np
import pytest
from synthetic_speech import RATE, WORDS, random_whisper, spoken, write_clips, write_wav

import transformer_jax as tj
from transformer_jax.data.tokenizers.speech_tokens import SpeechTokens
from transformer_jax.inference.speech.recognition import Recognizer

CLIPS = [spoken(np.random.default_rng(seed).choice(WORDS, 1 + seed % 4)) for seed in range(11)]


@functools.partial(jax.jit, static_argnums=0)
def full_pass(model, variables, samples, ids):
    return jax.nn.log_softmax(model.apply(variables, model.features(samples[None]), ids[None])[0])


def log_probs_after(whisper, clip, ids):
    model, variables, *_ = whisper
    padded = np.pad(clip, (0, model.window_samples - len(clip))), np.pad(ids, (0, model.config.max_len - len(ids)))
    return np.asarray(full_pass(model, variables, *padded))[len(ids) - 1]


def greedy(whisper, clip, start, length):
    """The whole model runs again for each token."""
    tokenizer, ids = whisper[2], []
    while len(ids) < length:
        token = log_probs_after(whisper, clip, start + ids)[: tokenizer.eos_id + bool(ids)].argmax()
        if token == tokenizer.eos_id:
            break
        ids.append(int(token))
    return " ".join(tokenizer.decode(ids).split())


def test_the_search_equals_full_passes_while_slots_are_refilled_grow_and_shrink(whisper, transcriber):
    tokens = SpeechTokens(whisper[2])
    start = [tokens.previous, *tokens.encode("red blue", ""), *tokens.start_of("de", "translate")]
    options = {"language": "de-AT", "task": "translate", "prompt": "red blue", "max_length": 20, "batch_size": 4}
    texts = transcriber.transcribe(CLIPS, raw=True, **options)
    assert texts == [greedy(whisper, clip, start, 20) for clip in CLIPS] and len(set(texts)) > 1


def test_the_language_is_the_likeliest_token_after_the_start(whisper, transcriber):
    tokens = SpeechTokens(whisper[2])
    [transcript] = transcriber.search(CLIPS[3:4], raw=True, max_length=5, batch_size=4)
    log_probs = log_probs_after(whisper, CLIPS[3], [tokens.start])
    assert transcript.language == max(tokens.languages, key=lambda code: log_probs[tokens.languages[code]])
    assert " ".join(segment.text for segment in transcript.segments) == transcript.text
    assert transcript.seconds == 1.6 and transcript.segments[-1].end <= 1.6


@pytest.mark.slow
def test_beams_on_several_devices_and_on_a_mesh_give_the_same_text(whisper, transcriber, use_devices):
    model, variables, tokenizer, defaults = whisper
    options = {"language": "en", "raw": True, "beam_size": 3, "max_length": 6}
    expected = transcriber.transcribe(CLIPS, **options)
    assert expected != transcriber.transcribe(CLIPS, **options | {"beam_size": 1})
    use_devices(2)
    sharded = jax.device_put(variables, tj.shardings(variables, tj.make_mesh(fsdp=2)))
    for weights in (variables, sharded):
        results = tj.Transcriber(model, weights, tokenizer, defaults).search(CLIPS, **options, batch_size=2)
        assert [result.text for result in results] == expected


@pytest.fixture
def scripted(monkeypatch):
    """`scripted(write)` makes the search give `write(item, options)`, and returns the list of its calls."""

    def replace(write, log_prob=-0.1):
        calls = []

        def search(recognizer, items, options):
            for item in items:
                calls.append((item.window.offset / RATE, item.window.seconds, options.temperature))
                item.text = write(item, options)
                [item.ids] = recognizer.tokens.tokenizer.encode_plain([item.text])
                item.log_probs = np.full(len(item.ids) + 1, log_prob)

        monkeypatch.setattr(Recognizer, "_search", search)
        return calls

    return replace


def heard(item, _=None):
    """The words of `spoken`, from the pitch of each burst."""
    loud = np.convolve(abs(item.window.samples), np.ones(160), "same") > 1
    edges = np.flatnonzero(np.diff(loud, prepend=False, append=False)).reshape(-1, 2)
    pitches = (abs(np.fft.rfft(item.window.samples[start:end], RATE)).argmax() for start, end in edges)
    return "".join(f" {WORDS[round(np.log2(pitch / 300))]}" for pitch in pitches)


def test_a_long_recording_loses_and_doubles_no_word_and_its_silence_is_not_searched(transcriber, scripted):
    calls, words = scripted(heard), np.random.default_rng(0).choice(WORDS, 60).tolist()
    noise = np.random.default_rng(0).normal(0, 0.1, 5 * RATE)
    recording = np.concatenate([spoken(words[:30]), np.zeros(20 * RATE), spoken(words[30:])])
    long, silent, short = transcriber.search([recording, noise, spoken(["red"])], batch_size=1, language="en")
    assert (long.text, silent.text, silent.segments, short.text) == (" ".join(words), "", (), "red")
    assert not [start for start, *_ in calls if 13 < start < 30]
    starts = [word.start for segment in long.segments for word in segment.words]
    assert starts == sorted(starts) and starts[29] < 12.1 and starts[30] > 30


@pytest.mark.parametrize(
    ("no_speech", "log_prob", "text"),
    [(0.7, -1, ""), (0.6, -0.4, "red"), (0.99, -0.1, "red"), (0.3, -1, "red"), (0.3, -3, ""), (0.05, -3, "red")],
)
def test_text_is_dropped_if_no_speech_is_likelier(no_speech, log_prob, text, transcriber, scripted, monkeypatch):
    monkeypatch.setattr(Recognizer, "_first_tokens", lambda _, items: dict.fromkeys(items, np.full(400, no_speech)))
    scripted(lambda *_: " red", log_prob)
    assert transcriber.transcribe(CLIPS[:1]) == [text] and transcriber.transcribe(CLIPS[:1], raw=True) == ["red"]


def test_a_loop_is_searched_again(transcriber, scripted, monkeypatch):
    loop = " one two" * 50
    calls = scripted(lambda item, options: heard(item) if options.temperature == 0.4 else loop)
    assert transcriber.transcribe([spoken(["red"])]) == ["red"] and [call[2] for call in calls] == [None, 0.2, 0.4]

    scripted(lambda *_: loop)
    with pytest.warns(UserWarning, match=r"recordings\[0\]: the model loops"):
        assert transcriber.transcribe([spoken(["red"])]) == [""]

    monkeypatch.setattr("transformer_jax.inference.speech.recognition._SHORTEST_TO_HALVE", 1.5)
    scripted(lambda item, _: loop if item.window.seconds > 1.5 else heard(item))
    assert transcriber.transcribe([spoken(WORDS)]) == [" ".join(WORDS)]


def test_a_window_that_reaches_the_models_length_limit_is_halved(whisper, scripted, monkeypatch):
    def write(item, _):
        item.hit_cap = item.window.seconds > 1.5
        return " one" if item.hit_cap else heard(item)

    monkeypatch.setattr("transformer_jax.inference.speech.recognition._SHORTEST_TO_HALVE", 1.5)
    scripted(write)
    transcriber = tj.Transcriber(*whisper[:3], whisper[3].changed(max_length=9))
    assert transcriber.transcribe([spoken(WORDS)]) == [" ".join(WORDS)]
    assert transcriber.transcribe([spoken(WORDS)], max_length=9) == ["one"]


def test_bad_recordings_are_named_and_the_others_are_kept(transcriber, scripted, tmp_path):
    scripted(heard)
    with pytest.raises(tj.UnreadableRecordings, match=r"absent\.mp3.*recordings\[2\]") as caught:
        transcriber.transcribe([tmp_path / "absent.mp3", spoken(["two"]), np.zeros((2, 2))])
    assert caught.value.results == [None, "two", None]


@pytest.mark.parametrize(
    ("recordings", "options", "message"),
    [
        ("a.wav", {}, "pass \\[recording\\]"),
        (CLIPS[0], {}, "pass \\[recording\\]"),
        ([], {"language": "English"}, "en, de, zh"),
        ([], {"task": "summarize"}, "transcribe or translate"),
        ([], {"prompt": "one " * 24}, "24 tokens"),
        ([], {"prompt": "<|de|>"}, "special token"),
        ([], {"mbr": 2}, "mbr"),
        ([], {"beams": 2}, "beams"),
    ],
)
def test_bad_arguments(recordings, options, message, transcriber):
    with pytest.raises(tj.InputError, match=message):
        transcriber.transcribe(recordings, **options)


def test_each_model_is_sent_to_its_own_class(whisper, trained_run):
    with pytest.raises(tj.InputError, match="Transcriber"):
        tj.Translator(*whisper)
    with pytest.raises(tj.InputError, match="cannot transcribe"):
        tj.Transcriber.load(trained_run)
    with pytest.raises(tj.InputError, match="English-only"):
        tj.Transcriber(*random_whisper(is_multilingual=False)).transcribe([], task="translate")


def test_the_command(whisper_folder, scripted, command, tmp_path):
    scripted(heard)
    files = [write_wav(tmp_path / f"{word}.wav", spoken([word, "two"])) for word in ("red", "blue")]
    (bad := tmp_path / "bad.wav").write_text("text")
    assert command("transcribe", whisper_folder, *files).ok().out == "red two\nblue two\n"
    assert command("transcribe", whisper_folder, files[0], "-o", "-").ok().out == "red two\n"
    result = command("transcribe", whisper_folder, files[0], bad, files[1], "-o", tmp_path / "all.txt")
    assert result.status == 2 and "bad.wav is damaged" in result.err
    assert (tmp_path / "all.txt").read_text() == "red two\n\nblue two\n"
    assert command("transcribe", whisper_folder, bad, *files, "--format", "vtt", "-o", tmp_path / "out").status == 2
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["blue.vtt", "red.vtt"]
    command("transcribe", whisper_folder, files[0], "-o", tmp_path / "a.srt").ok()
    assert (tmp_path / "a.srt").read_text().startswith("1\n00:00:00,")
    printed = json.loads(command("transcribe", whisper_folder, files[0], "--format=json", "--word-timestamps").ok().out)
    assert [word["text"] for word in printed["segments"][0]["words"]] == ["red", "two"]

    command("transcribe", whisper_folder, *files, "--format", "srt").refused("folder")
    command("transcribe", whisper_folder, files[0], "-o", files[1]).refused("would replace")
    command("transcribe", whisper_folder, files[0], tmp_path / "red.mp3", "-o", tmp_path).refused("red.txt")
    command("transcribe", whisper_folder, bad, "-o", tmp_path / "a.srt").refused("bad.wav")
    assert (tmp_path / "a.srt").read_text().startswith("1\n")


def test_evaluate_gives_the_word_error_rate(whisper_folder, scripted, command, tmp_path):
    scripted(lambda item, _: heard(item).title().replace("Red", "Bed") + ".")
    table = write_clips(tmp_path / "clips.csv", 6, style=str.title)
    words = " ".join(line.partition(",")[2] for line in table.read_text().splitlines()[1:]).split()
    report = json.loads(command("evaluate", whisper_folder, "--source", table, "--source-lang=de", "--json").ok().out)
    assert report["wer"] == report["cased_wer"] == pytest.approx(100 * words.count("Red") / len(words))
    assert "Whisper's English" in command("evaluate", whisper_folder, "--source", table, "--source-lang=en").ok().out
    command("evaluate", whisper_folder, "--source", table, "--rouge").refused("--rouge", "--reference")
