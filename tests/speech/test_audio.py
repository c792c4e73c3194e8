"""Reading recordings, and cutting them into windows."""

import struct

import av
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from synthetic_speech import RATE, WORDS, spoken, write_wav

import transformer_jax as tj
from transformer_jax.inference.speech.windows import Window, cut_into_windows


def tone(seconds, rate=RATE):
    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(int(seconds * rate)) / rate)).astype(np.float32)


def encode(path, codec, rate=48_000, seconds=3, video=False, delay=0, options=None):
    with av.open(str(path), "w", options=options) as container:
        picture = container.add_stream("mpeg4", rate=2, width=16, height=16) if video else None
        sound = container.add_stream(codec, rate=rate, layout="stereo") if codec else None
        for _ in range(2 * seconds * video):
            container.mux(picture.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
        if sound:
            frame = av.AudioFrame.from_ndarray(np.stack([tone(seconds, rate)] * 2), "fltp", "stereo")
            frame.rate, frame.pts = rate, delay * rate
            container.mux(sound.encode(frame))
        for stream in filter(None, (picture, sound)):
            container.mux(stream.encode())
    return path


def assert_is_the_tone(samples, seconds):
    assert samples.dtype == np.float32 and abs(len(samples) / RATE - seconds) < 0.1
    assert abs(np.fft.rfft(samples[RATE : 2 * RATE])).argmax() == 440
    assert samples[RATE : 2 * RATE].std() == pytest.approx(0.5 / 2**0.5, rel=0.06)


@pytest.mark.parametrize(("rate", "channels"), [(8000, 2), (16_000, 1), (44_100, 3), (96_000, 10)])
def test_any_rate_and_any_channels(rate, channels, tmp_path):
    path = write_wav(tmp_path / "a: é.wav", np.stack([tone(5, rate)] * channels, axis=1), rate)
    assert_is_the_tone(tj.read_audio(path), 5)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp3", "mp3"), ("a.flac", "flac"), ("a.opus", "libopus"), ("a.mp4", "aac"), ("a.mkv", "mp3")]
)
def test_common_formats(name, codec, tmp_path):
    assert_is_the_tone(tj.read_audio(encode(tmp_path / name, codec, video=name in ("a.mp4", "a.mkv"))), 3)


def test_a_tag_that_is_not_utf8_is_ignored(tmp_path):
    samples, title = (tone(3) * 2**15).astype("<i2").tobytes(), "Grüße!".encode("latin-1")
    chunks = {b"fmt ": struct.pack("<HHIIHH", 1, 1, RATE, 2 * RATE, 2, 16)}
    chunks |= {b"LIST": b"INFOINAM" + struct.pack("<I", len(title)) + title, b"data": samples}
    body = b"WAVE" + b"".join(name + struct.pack("<I", len(data)) + data for name, data in chunks.items())
    (tmp_path / "tagged.wav").write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    assert_is_the_tone(tj.read_audio(tmp_path / "tagged.wav"), 3)


def test_streams_with_tags_padding_half_a_frame_or_two_rates_are_read_whole(tmp_path):
    parts = [encode(tmp_path / "a.mp3", "mp3", rate).read_bytes() for rate in (48_000, 32_000)]
    (tmp_path / "tagged.mp3").write_bytes(parts[0] + b"TAG" + b"A title".ljust(125, b"\0"))
    (tmp_path / "joined.mp3").write_bytes(b"".join(parts))
    assert_is_the_tone(tj.read_audio(tmp_path / "tagged.mp3"), 3)
    (tmp_path / "padded.mp3").write_bytes(parts[0] + bytes(2000))
    assert_is_the_tone(tj.read_audio(tmp_path / "padded.mp3"), 3)
    (tmp_path / "cut.aac").write_bytes(encode(tmp_path / "a.aac", "aac").read_bytes()[:-50])
    assert_is_the_tone(tj.read_audio(tmp_path / "cut.aac"), 3)
    assert len(tj.read_audio(tmp_path / "joined.mp3")) / RATE == pytest.approx(6, abs=0.2)


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "flac"), ("a.ts", "mp2")])
def test_sound_that_starts_after_the_picture_keeps_its_time(name, codec, tmp_path):
    samples = tj.read_audio(encode(tmp_path / name, codec, video=True, delay=2))
    assert np.flatnonzero(abs(samples) > 0.1)[0] / RATE == pytest.approx(2, abs=0.03)


def test_what_cannot_be_read_is_refused_by_name(tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "notes.mp3").write_text("Not audio.\n" * 500)
    write_wav(tmp_path / "none.wav", np.zeros(0))
    encode(tmp_path / "mute.mp4", None, video=True)
    for name, codec in (("cut.flac", "flac"), ("cut.m4a", "aac"), ("cut.mka", "flac")):
        content = encode(tmp_path / name, codec, seconds=8).read_bytes()
        (tmp_path / name).write_bytes(content[: len(content) // 2])
    content = encode(tmp_path / "hole.opus", "libopus", seconds=8).read_bytes()
    (tmp_path / "hole.opus").write_bytes(content[: len(content) // 3] + content[2 * len(content) // 3 :])
    for path in [*tmp_path.iterdir(), tmp_path / "absent.wav", tmp_path]:
        with pytest.raises(tj.InputError, match=path.name):
            tj.read_audio(path)


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_wav(tmp_path / "private.wav", tone(1))
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile private.wav\n")
    with pytest.raises(tj.InputError, match=r"list\.wav"):
        tj.read_audio("list.wav")


def test_arrays():
    np.testing.assert_allclose(tj.read_audio((tone(9) * 2**15).astype(np.int16)), tone(9), atol=1e-4)
    for bad in (np.zeros((2, 9)), np.zeros(0), np.full(9, np.nan), tone(1) * 2**15, np.zeros(9, int), None):
        with pytest.raises(tj.InputError, match="the array"):
            tj.read_audio(bad)


@hypothesis.given(st.lists(st.sampled_from([0.1, 0.4, 1.5, 6, 14]), min_size=1, max_size=25), st.integers(1, 40))
def test_windows_cover_the_recording_once_and_never_cut_a_word(gaps, blocks):
    recording = np.concatenate([spoken([WORDS[index % 4]], gap) for index, gap in enumerate(gaps)])
    windows = list(cut_into_windows(np.array_split(recording, blocks), 10 * RATE))
    np.testing.assert_array_equal(np.concatenate([window.samples for window in windows]), recording)
    assert [w.offset for w in windows] == np.cumsum([0, *(len(w.samples) for w in windows[:-1])]).tolist()
    assert all(0 < window.seconds <= 10 for window in windows)
    assert all(abs(recording[max(0, window.offset - 30) : window.offset + 30]).max() < 0.01 for window in windows[1:])
    assert all(window.is_stationary() == (abs(window.samples).max() < 0.01) for window in windows)
    assert [w.offset for w in windows] == [w.offset for w in cut_into_windows([recording], 10 * RATE)]


def test_a_bang_does_not_turn_quiet_speech_into_a_pause():
    recording = np.concatenate([spoken(WORDS * 4, gap=0.05) / 50, np.random.default_rng(0).normal(0, 0.4, RATE // 10)])
    assert len(list(cut_into_windows([recording], 30 * RATE))) == 1


def test_noise_is_stationary_and_a_word_under_louder_noise_is_not():
    noise = np.random.default_rng(0).normal(0, 0.3, 20 * RATE)
    assert (
        Window(0, noise).is_stationary()
        and Window(0, tone(3)).is_stationary()
        and Window(0, np.zeros(1)).is_stationary()
    )
    noise[RATE : RATE + 3200] += spoken(["one"], gap=0)
    assert not Window(0, noise).is_stationary() and not Window(0, spoken(["one"], gap=0)).is_stationary()
