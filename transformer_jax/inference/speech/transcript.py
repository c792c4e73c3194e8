"""A transcript with its times, and its forms as text, subtitles and JSON."""

import dataclasses
import html
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import regex

from transformer_jax.errors import InputError

TranscriptFormat = Literal["text", "srt", "vtt", "json"]

# These scripts put no spaces between words.
UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]")
_NOT_AFTER_A_TITLE = r"(?<!\b(?:Mrs?|Ms|Dr|St|\p{Lu})\.)"  # Nor after an initial.
_SENTENCE_END = regex.compile(rf"\p{{Sentence_Terminal}}{_NOT_AFTER_A_TITLE}\p{{P}}*$")
_CLAUSE_END, _LINE_BREAK = regex.compile(rf"\p{{P}}{_NOT_AFTER_A_TITLE}$"), regex.compile(f"{_NOT_AFTER_A_TITLE} ")
_WIDE = regex.compile(r"[\p{East_Asian_Width=Wide}\p{East_Asian_Width=Fullwidth}]")
# The usual limits of a subtitle: two lines of 42 columns, for 1 to 7 seconds.
_LINE, _LEAST_SECONDS, _MOST_SECONDS = 42, 1.0, 7.0
_LONGEST_PAUSE = 1.0


@dataclasses.dataclass(frozen=True)
class Word:
    """A word with its punctuation. In a script without spaces, it is one token's characters.

    Attributes:
        start, end: Seconds from the start of the recording.
        probability: The mean of the model's probabilities of its tokens.
    """

    text: str
    start: float
    end: float
    probability: float


@dataclasses.dataclass(frozen=True)
class SpeechSegment:
    """A sentence, or a part of one that fits a subtitle. `start` and `end` are in seconds."""

    text: str
    start: float
    end: float
    words: tuple[Word, ...]


@dataclasses.dataclass(frozen=True)
class Transcript:
    """What was said in one recording.

    Attributes:
        text: All of it, on one line.
        language: The code of the spoken language. None if it was to be detected, and there is no speech.
        seconds: The recording's length.
        segments: The text in parts, with their times and words.
    """

    text: str
    language: str | None
    seconds: float
    segments: tuple[SpeechSegment, ...]

    def format(self, format: TranscriptFormat, *, word_timestamps: bool = False) -> str:
        """The content of a file in this format. `word_timestamps` adds words to JSON, or gives each word a subtitle."""
        if format == "text":
            return f"{self.text}\n"
        if format == "json":
            return json.dumps(self.to_json(word_timestamps), ensure_ascii=False) + "\n"
        words = [word for segment in self.segments for word in segment.words]
        cues: Sequence[Word | SpeechSegment] = words if word_timestamps else list(self._readable_segments())
        if format == "srt":  # It has no escapes, so what could start a tag or a time is replaced by a look-alike.
            texts = (_wrapped(cue.text).translate(str.maketrans("<>{}", "\u2039\u203a()")) for cue in cues)
            return "".join(
                f"{number}\n{_times(cue, ',')}\n{text}\n\n"
                for number, cue, text in zip(itertools.count(1), cues, texts)
            )
        if format == "vtt":
            blocks = (f"{_times(cue, '.')}\n{html.escape(_wrapped(cue.text), quote=False)}\n\n" for cue in cues)
            return "WEBVTT\n\n" + "".join(blocks)
        raise InputError(f"format must be text, srt, vtt or json, not {format!r:.40}")

    def _readable_segments(self) -> Iterator[SpeechSegment]:
        """A short subtitle stays on screen during the pause after it."""
        next_starts = [*(segment.start for segment in self.segments[1:]), self.seconds]
        for segment, limit in zip(self.segments, next_starts, strict=False):
            yield dataclasses.replace(segment, end=max(segment.end, min(segment.start + _LEAST_SECONDS, limit)))

    def to_json(self, word_timestamps: bool) -> dict:
        content = dataclasses.asdict(self)
        for segment in () if word_timestamps else content["segments"]:
            del segment["words"]
        return content


def joined(texts: Iterable[str]) -> str:
    """Joins texts with spaces, except where a script without spaces meets itself or punctuation."""
    parts = [" ".join(text.split()) for text in texts if text.strip()]
    gaps = ("" if _needs_no_space(left[-1], right[0]) else " " for left, right in itertools.pairwise(parts))
    return "".join(part + gap for part, gap in itertools.zip_longest(parts, gaps, fillvalue=""))


def _needs_no_space(*characters: str) -> bool:
    return all(UNSPACED.match(c) or (_WIDE.match(c) and not c.isalpha()) for c in characters)


def group_into_segments(words: Sequence[tuple[Word, bool]]) -> Iterator[SpeechSegment]:
    """Groups one window's words, each given with whether a space precedes it."""
    if not words:
        return
    text = "".join(" " * is_spaced + word.text for word, is_spaced in words).strip()
    first, last = words[0][0], words[-1][0]
    gaps = list(itertools.pairwise(word for word, _ in words))
    cuts = [i for i, (a, b) in enumerate(gaps, 1) if _SENTENCE_END.search(a.text) or b.start - a.end > _LONGEST_PAUSE]
    if gaps and not cuts and (_columns(text) > 2 * _LINE or last.end - first.start > _MOST_SECONDS):

        def merit(index: int) -> float:
            """Near the middle, and rather after a comma or at a pause."""
            before, after = gaps[index - 1]
            return (
                0.3 * bool(_CLAUSE_END.search(before.text)) + after.start - before.end - abs(index / len(words) - 0.5)
            )

        cuts = [max(range(1, len(words)), key=merit)]
    if not cuts:
        yield SpeechSegment(text, first.start, last.end, tuple(word for word, _ in words))
    for start, end in itertools.pairwise([0, *cuts, len(words)] if cuts else []):
        yield from group_into_segments(words[start:end])


def _columns(text: str) -> int:
    return len(text) + len(_WIDE.findall(text))


def _wrapped(text: str) -> str:
    """Two lines of about equal length, if one is too long and has a space."""
    spaces = [match.start() for match in _LINE_BREAK.finditer(text)]
    if _columns(text) <= _LINE or not spaces:
        return text
    middle = min(spaces, key=lambda index: abs(index - len(text) / 2))
    return f"{text[:middle]}\n{text[middle + 1 :]}"


def _times(cue: Word | SpeechSegment, separator: str) -> str:
    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{separator}{milliseconds % 1000:03}"

    return f"{clock(cue.start)} --> {clock(cue.end)}"
