"""Finding the paragraphs of plain text, Markdown and subtitles. All that lies between them is copied."""

import functools
import itertools
from collections.abc import Iterator
from typing import Literal

import regex

from transformer_jax.errors import InputError
from transformer_jax.inference.text.documents import Parts
from transformer_jax.inference.text.html import read_html
from transformer_jax.inference.text.inline import with_blocks
from transformer_jax.inference.text.placeholders import ADDRESS, ICU_MESSAGE
from transformer_jax.inference.text.words import Span

Format = Literal["text", "html", "markdown", "subtitles"]

_LINE = regex.compile(r"(?!\Z)([^\n\r\v\f\x85\u2028\u2029]*+)(?:\r\n|.|\Z)", regex.DOTALL)
_MARKDOWN_LINE = regex.compile(r"([^\n\r]*+)(?:\r\n|.|\Z)", regex.DOTALL)
# Quotation marks of mail, then bullets, numbers, check boxes, a heading's marks, a footnote's label or a chat's time.
_MARKERS = regex.compile(
    r"(?P<indent>[\s>\ufeff]*+)(?P<item>(?:(?:[\-*+•◦▪·\u2013—]|#{1,6}|\d{1,3}[.)]|\(?[a-z]\)"
    r"|\[(?:[ xX]|![A-Z]++|\^\w++|\d[\d:/., APM\-]*+)\]:?)(?:[\s>]++|$)"
    r"|(?:[(\uff08]\d{1,3}[)\uff09]|\d{1,3}[、\uff09\uff0e](?!\d)|[一二三四五六七八九十]{1,3}、)\s*+)*+)"
)
_CELL = regex.compile(r"(?:`[^`\t]*+`|\\.|[^\t|])++")
_COLUMN = regex.compile(r"(?:`[^`]*+`|[^\t])++")
_FENCED_CODE = regex.compile(r"^[ \t]*+```[^`\n]*+\n.*?^[ \t]*+```", regex.MULTILINE | regex.DOTALL)
_FRONT_MATTER = regex.compile(
    r"\ufeff?(---|\+\+\+)\r?\n(?:\s|#[^\n]*+)*+[\w\-]++ ?[:=].*?\n\1(?=\r?\n|\Z)", regex.DOTALL
)
_CLOSED = regex.compile(r"(?r)[\p{Sentence_Terminal}:…][\p{P}\s]*")
_CUE_TIMES = regex.compile(r"\s*+(\d++(?::\d++)++)[.,]?(\d*+)\s*+-->\s*+(\d++(?::\d++)++)[.,]?(\d*+)")
_SPEAKER = regex.compile(r"\w++: ")
_NEW_SPEAKER = regex.compile(r"(?:<[^<>]*+>|\{[^{}]*+\})*+[\-\u2013—]\s*+|(?=<v[ .])")
_LONGEST_PAUSE = 2  # In seconds, between the cues of one sentence.
_MOST_CUES = 3  # In one sentence. Captions without punctuation would otherwise drift from their times.


def read(source: str, format: Format, protect: bool, language: str | None) -> Parts:
    """`language` is the target language, for a format that declares its language."""
    if format == "html":
        return read_html(source, language)
    if format == "markdown":
        return _read_markdown(source)
    if format == "subtitles":
        return with_blocks(source, _cues(source), has_markup=True)
    text = source  # A copy in which fenced code is blank, and each ICU message is on one line.
    if protect and ("```" in source or "{" in source):
        text = _FENCED_CODE.sub(lambda code: "\n" * len(code[0]), text)
        text = ICU_MESSAGE.sub(lambda message: regex.sub(r"\s", " ", message[0]), text)
    return with_blocks(source, _plain_paragraphs(text), protect)


def _plain_paragraphs(source: str) -> Iterator[list[Span]]:
    """Each line is a paragraph, unless a sentence runs over the line break."""
    lines, indent, is_item = list[Span](), "", False
    for line in _LINE.finditer(source):
        markers, cells = _cells(source, *line.span(1))
        # In a list, only an indented line continues an item.
        fits = len(markers["indent"]) > len(indent) if is_item else markers["indent"].count(">") == indent.count(">")
        if lines and len(cells) == 1 and fits and not markers["item"] and _runs_on(source, lines[-1], cells[0]):
            lines += cells
            continue
        yield from _one_or_each(source, lines)
        lines, indent, is_item = cells if len(cells) == 1 else [], markers["indent"], bool(markers["item"])
        yield from ([cell] for cell in cells if not lines)
    yield from _one_or_each(source, lines)


def _one_or_each(source: str, lines: list[Span]) -> list[list[Span]]:
    """Lines that neither start as a sentence nor end as one are a list or a chat."""
    if len(lines) > 1 and (source[lines[0][0]].isupper() or _CLOSED.match(source, *lines[-1])):
        return [lines]
    return [[line] for line in lines]


def _cells(source: str, start: int, end: int, is_row: bool = False) -> tuple[regex.Match, list[Span]]:
    """A line's markers, and the spans of its text: one, or several in a table."""
    markers = _MARKERS.match(source, start, end)
    assert markers
    cell = _CELL if is_row or source.startswith("|", markers.end()) else _COLUMN
    return markers, [
        span for match in cell.finditer(source, markers.end(), end) for span in _stripped(source, *match.span())
    ]


def _stripped(source: str, start: int, end: int) -> list[Span]:
    text = source[start:end]
    return [(end - len(text.lstrip()), start + len(text.rstrip()))] if text.strip() else []


def _runs_on(source: str, line: Span, following: Span) -> bool:
    """A line of one or two words was not wrapped for lack of room."""
    if not source[following[0]].islower() or source.count(" ", *line) < 2 or _CLOSED.match(source, *line):
        return False
    return not (_SPEAKER.match(source, *following) or ADDRESS.fullmatch(source, *following))


def _read_markdown(source: str) -> Parts:
    from markdown_it import MarkdownIt

    front_matter = _FRONT_MATTER.match(source)
    done, lines = (
        0,
        [line.span(1) for line in _MARKDOWN_LINE.finditer(source, front_matter.end() if front_matter else 0)],
    )
    parser, environment = (
        MarkdownIt("commonmark", {"maxNesting": 100}).enable("table").disable("inline"),
        dict[str, dict](),
    )
    tokens, parts = parser.parse(source[lines[0][0] :].removeprefix("\ufeff"), environment), Parts()
    for token, following in itertools.pairwise([*tokens, None]):
        if not token or token.type not in ("paragraph_open", "heading_open", "tr_open", "html_block"):
            continue
        numbers = following.map if following and token.type == "heading_open" else token.map  # Not its underline.
        block_lines = lines[slice(*numbers or ())]
        start, end = block_lines[0][0], block_lines[-1][1]
        parts.append(source[done:start])
        if (
            token.type == "html_block" and ">" not in _cells(source, *block_lines[0])[0][0]
        ):  # It would escape a quote's marks.
            parts += read_html(source[start:end])
        else:
            text = source[start:end]
            paragraphs = _markdown_paragraphs(
                text, [(a - start, b - start) for a, b in block_lines], token.type == "tr_open"
            )
            parts += with_blocks(text, paragraphs, True, environment.get("references", ()))
        done = end
    return [*parts, source[done:]]


def _markdown_paragraphs(source: str, lines: list[Span], is_row: bool) -> Iterator[list[Span]]:
    """A line break is a space, unless it is a hard break."""
    held: list[Span] = []
    for start, end in lines:
        is_hard = source.endswith(("  ", "\\"), start, end)
        markers, cells = _cells(source, start, end - source.endswith("\\", start, end), is_row)
        if held and (markers["item"] or len(cells) != 1):
            yield held
            held = []
        yield from ([cell] for cell in cells[:-1])
        held += cells[-1:]
        if held and is_hard:
            yield held
            held = []
    if held:
        yield held


def _cues(source: str) -> list[list[Span]]:
    """SRT and WebVTT. Numbers, times, settings, styles and notes are not parsed, so all of them stay as they are."""
    lines = [line.span(1) for line in _MARKDOWN_LINE.finditer(source)]
    times = [_CUE_TIMES.match(source, *line) for line in lines]
    is_timed, last_end = [bool(match) for match in times], 0.0
    if source.strip() and not any(is_timed) and not source.lstrip("\ufeff").startswith("WEBVTT"):
        raise InputError("the text has no cue times, as in 00:00:01,000 --> 00:00:03,500, so it is not SRT or WebVTT")
    paragraphs, cues, position = list[list[Span]](), 0, None  # `position` counts the lines of a cue's text.
    for index, (line, precedes_times) in enumerate(itertools.zip_longest(lines, is_timed[1:])):
        text = source[line[0] : line[1]].strip()
        if match := times[index]:
            cues = cues if _seconds(match[1], match[2]) - last_end <= _LONGEST_PAUSE else _MOST_CUES
            position, last_end = 0, _seconds(match[3], match[4])
        elif not text and (position or source.lstrip("\ufeff").startswith("WEBVTT", 0, 7)) and line[0] == line[1]:
            position = None
        elif text and position is not None and not (precedes_times and text.isdigit()):
            speaker = _NEW_SPEAKER.match(source, *line)
            spans = _stripped(source, speaker.end() if speaker else line[0], line[1])
            last = paragraphs[-1][-1] if paragraphs and spans and not speaker else None
            # A tag must not move to another cue.
            is_plain = (
                last and not position and not regex.search(r"[<{]", source[paragraphs[-1][0][0] : last[1]] + text)
            )
            if last and (position or (is_plain and cues < _MOST_CUES and _runs_on(source, last, spans[0]))):
                paragraphs[-1] += spans
                cues += not position
            elif spans:
                paragraphs.append(spans)
                cues = 1
            position += 1
    return paragraphs


def _seconds(clock: str, fraction: str) -> float:
    whole = functools.reduce(lambda total, part: 60 * total + float(part), clock.split(":"), 0.0)
    return whole + float(f"0.{fraction}")
