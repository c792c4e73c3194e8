"""Word times, segments and subtitles."""

import itertools
import json

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pysubs2
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from synthetic_speech import RATE, spoken

import transformer_jax as tj
from transformer_jax.inference.speech.transcript import group_into_segments, joined
from transformer_jax.inference.speech.windows import Window
from transformer_jax.inference.speech.word_times import first_frames, timed_words, token_frame_scores


def all_paths(tokens, frames):
    if tokens == frames == 1:
        yield [(0, 0)]
    for down, across in ((1, 0), (0, 1), (1, 1)):
        if tokens > down and frames > across:
            yield from ([*path, (tokens - 1, frames - 1)] for path in all_paths(tokens - down, frames - across))


@hypothesis.given(st.integers(1, 4), st.integers(1, 6), st.integers(0, 1000))
def test_time_warping_equals_exhaustive_search(tokens, frames, seed):
    scores = np.random.default_rng(seed).normal(size=(tokens, frames))
    best = max(all_paths(tokens, frames), key=lambda path: sum(scores[cell] for cell in path))
    assert first_frames(scores).tolist() == [min(f for t, f in best if t == token) for token in range(tokens)]


def test_scores_are_standardized_and_median_filtered():
    heads, is_real = np.random.default_rng(0).random((2, 1, 6, 20), np.float32), np.arange(6)[None] < 4
    real = heads[:, 0, :4]
    padded = np.pad(
        (real - real.mean(1, keepdims=True)) / real.std(1, keepdims=True), [(0, 0), (0, 0), (3, 3)], "reflect"
    )
    expected = np.median(sliding_window_view(padded, 7, axis=-1), axis=-1).mean(axis=0)
    np.testing.assert_allclose(token_frame_scores(list(heads), is_real)[0, :4], expected, atol=1e-5)


def words_for(tokenizer, text, window, boundaries):
    [ids] = tokenizer.encode_plain([text])
    frames = np.arange(len(window.samples) // 320)
    scores = np.where(np.searchsorted(boundaries, frames, "right") == np.arange(len(ids) + 1)[:, None], 1.0, -1.0)
    return list(timed_words(tokenizer, ids, np.log(np.full(len(ids), 0.5)), scores, window))


def test_a_word_does_not_include_the_pause_beside_it(whisper):
    words = words_for(whisper[2], " one two", Window(60 * RATE, spoken(["one", "two"], gap=2)), [62, 218])
    assert [(word.text, word.probability) for word, _ in words] == [("one", 0.5), ("two", 0.5)]
    times = [(word.start, word.end) for word, _ in words]
    np.testing.assert_allclose(times, [(61, 61.2), (63.2, 63.4)], atol=0.07)


def test_characters_of_several_tokens_stay_whole_and_words_never_overlap(whisper):
    words = words_for(whisper[2], "你好，世界 café!", Window(0, spoken(["one", "two"])), [])
    assert [word.text for word, _ in words] == ["你", "好，", "世", "界", "café!"]
    assert [segment.text for segment in group_into_segments(words)] == ["你好，世界 café!"]
    assert all(a.start < a.end <= b.start < b.end <= 0.8 for (a, _), (b, _) in itertools.pairwise(words))


def transcript_of(text, seconds_per_word=0.3):
    words = [
        (tj.Word(word, 3599 + index * seconds_per_word, 3599 + (index + 1) * seconds_per_word, 1.0), True)
        for index, word in enumerate(text.split())
    ]
    return tj.Transcript(text, "en", 4000, tuple(group_into_segments(words)))


@hypothesis.given(st.lists(st.sampled_from(["a", "word,", "end.", "Mr.", "extraordinarily"]), min_size=1, max_size=60))
def test_subtitles_keep_every_word_within_their_limits(words):
    transcript = transcript_of(" ".join(words))
    for format in ("srt", "vtt"):
        cues = pysubs2.SSAFile.from_string(transcript.format(format), format)
        assert " ".join(cue.plaintext for cue in cues).split() == words and cues[0].start == 3_599_000
        assert all(len(cue.plaintext) <= 84 and 0 < cue.duration <= 7000 for cue in cues)
        assert len(pysubs2.SSAFile.from_string(transcript.format(format, word_timestamps=True), format)) == len(words)


def test_sentences_start_segments_and_text_stays_text():
    transcript = transcript_of("Ask Mr. Bell. Is <b> --> & {\\an8} so?")
    assert [segment.text[:6] for segment in transcript.segments] == ["Ask Mr", "Is <b>"]
    assert "&lt;b&gt; --&gt; &amp;" in transcript.format("vtt")
    assert transcript.format("srt").count("-->") == 2 and not set("<{") & set(transcript.format("srt"))
    assert "words" not in json.loads(transcript.format("json"))["segments"][0]
    with pytest.raises(tj.InputError, match="format"):
        transcript.format("ass")


def test_a_short_subtitle_lasts_into_the_pause_and_no_line_ends_in_a_title():
    assert transcript_of("Yes. No.").format("srt").count("00:59:59,300") == 2
    assert "--> 01:00:00,300" in transcript_of("Yes. No.").format("srt")
    assert "Mr. Bell" in transcript_of("the other an order to Mr. Bell of Newport Essex,").format("srt")


def test_windows_are_joined_as_their_script_wants():
    assert joined([" One.", "Two\n", " ", "你好。", "世界", "한국", "어"]) == "One. Two 你好。世界 한국 어"


def test_subtitles_go_into_translate(translator):
    subtitles = transcript_of("The cat has called a man. The mouse has found the cat.").format("srt")
    [translated] = translator.translate([subtitles], format="subtitles")
    before, after = (pysubs2.SSAFile.from_string(text, "srt") for text in (subtitles, translated))
    assert [(cue.start, cue.end) for cue in after] == [(cue.start, cue.end) for cue in before]
    assert all("hat" in cue.text for cue in after)
