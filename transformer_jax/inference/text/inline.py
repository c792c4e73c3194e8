"""The inline markup that people write in plain text, Markdown and subtitles: code, links, emphasis and tags."""

import collections
import itertools
from collections.abc import Collection, Iterable, Sequence

import regex

from transformer_jax.inference.text import html
from transformer_jax.inference.text.documents import DEEPEST, OBJECT, Block, Parts
from transformer_jax.inference.text.placeholders import ADDRESS
from transformer_jax.inference.text.words import Span

_TARGET = r"(?:\((?:[^()]|\([^()]*+\))*+\)|\[[^\[\]]++\])"
_VALUE = r"""=(?:"[^"<]*+"|'[^'<]*+'|[^\s<>]++)"""
_ATTRIBUTES = rf"(?:(?=[^<>=]*+=)(?:\s++[\w:\-]++(?:{_VALUE})?)++)?\s*+"  # With no value at all, it may be prose.
_UNTRANSLATED = "|".join(sorted({*html.CODE, "script", "style"}))
_MARKUP = regex.compile(
    "|".join(
        (
            r"(?P<escape>\\.)",
            r"(?P<word>(?<!`)(?P<ticks>`++)(?:[^`]++|(?!(?P=ticks)(?!`))`++){1,20}+(?P=ticks)"
            r"|(?<![\w/.])__[^\W_]++__(?!\.?\w)"
            rf"|<(?P<code>{_UNTRANSLATED}|\w++(?=[^<>]*translate=.?no\b))\b[^<>]*+>[^<]*+</(?P=code)>"
            rf"|<(?:{ADDRESS.pattern})>|\[(?=(?:https?://|www\.)[^\s\[\]]++\])[^\[\]]++\]{_TARGET})",
            r"(?P<mark><(?P<script>su[bp])>(?P<digits>[^<\p{L}]++)</(?P=script)>)",
            # A comment, a footnote's mark, and a subtitle's position, time or speaker.
            r"(?P<not_a_word><!--[^<>]*+>|\[\^[^\s\[\]]++\]|(?<=[^\s\]])\[\d{1,3}\](?![(\[])|\{\\[^{}]*+\}|<\d\d:[\d:.]++>"
            r"|<(?:v|lang)[ .][^<>]*+>|</(?:v|lang)>)",
            rf"(?P<image>!\[(?P<alt>[^\[\]]*+)\]{_TARGET})",
            r"(?P<label>\[(?P<name>[^\[\]]++)\](?:\[\])?(?![(\[]))",
            rf"(?P<link>\[)|(?P<target>\]{_TARGET})",
            rf"<(?P<end>/)?(?P<tag>[A-Za-z\d][\w:\-]*+)[\w.]*+{_ATTRIBUTES}/?>",
            r"(?P<emphasis>\*++|_++|~~)",
        )
    ),
    regex.V1,
)
_MAY_HAVE_MARKUP = regex.compile(r"[`<\[\]{*_~]")


def with_blocks(source: str, paragraphs: Iterable[Sequence[Span]], has_markup: bool, labels: Collection = ()) -> Parts:
    """A document of paragraphs, each given as the spans of its lines' text. All else in `source` is copied.

    `labels` are those of Markdown's link definitions, in capitals.
    """
    parts, done = Parts(), 0
    for lines in paragraphs:
        start, end = lines[0][0], lines[-1][1]
        parts.append(source[done:start])
        if len(lines) == 1 and not (has_markup and _MAY_HAVE_MARKUP.search(source, start, end)):
            parts.append(Block.of(source[start:end], start))
        else:
            parts += _paragraph(source, lines, has_markup, labels)
        done = end
    return html.with_formulas([*parts, source[done:]])


def _paragraph(source: str, lines: Sequence[Span], has_markup: bool, labels: Collection) -> Parts:
    origin, breaks = lines[0][0], collections.deque((end, start) for (_, end), (start, _) in itertools.pairwise(lines))
    text = "".join(
        source[start:end].ljust(following - start)
        for (start, end), (following, _) in itertools.pairwise([*lines, (0, 0)])
    )  # With spaces between its lines, over which markup may run.
    matches = list(_marks(text, labels)) if has_markup else []
    closers, parts, done = _pairs(matches), Parts(), origin
    closing = {match.start() for match in closers.values()}
    parts.append(block := Block())

    def add_text(until: int) -> None:
        start = done
        while breaks and breaks[0][0] < until:
            end, following = breaks.popleft()
            if end >= start:
                block.add_text(source[start:end], (start, end))
                block.add_line_break(source[end:following], (end, following))
                start = following
        block.add_text(source[start:until], (start, until))

    def written(match: regex.Match) -> str:
        return source[origin + match.start() : origin + match.end()]

    for match in matches:
        tag, kind, span = (match["tag"] or "").lower(), match.lastgroup, (origin + match.start(), origin + match.end())
        if not (match.start() in closers or match.start() in closing):
            is_a_name = tag and tag not in html.BLOCK | html.NOT_WORDS | html.INLINE and " " not in match[0]
            if kind in ("escape", "link", "emphasis") or is_a_name:  # <name> is a placeholder, or the model's token.
                continue
        add_text(span[0])
        done = span[1]
        if match.start() in closers:
            block.open([written(match)], written(closers[match.start()]))
        elif match.start() in closing:
            block.close()
        elif tag in html.BLOCK:
            parts += written(match), (block := Block())
        elif match["image"]:
            alt = Block.of(" ".join(match["alt"].split()))
            block.add_markup(["![", alt, source[origin + match.end("alt") : done]], False, span)
        else:
            character = html.mark_character(match["script"], match["digits"]) if match["mark"] else OBJECT
            block.add_markup([written(match)], kind in ("word", "label"), span, character)
    add_text(lines[-1][1])
    return parts


def _marks(text: str, labels: Collection) -> Iterable[regex.Match]:
    start = 0
    while match := _MARKUP.search(text, start):
        is_only_text = bool(match["label"]) and " ".join(match["name"].upper().split()) not in labels
        start = match.start() + 1 if is_only_text else match.end()
        if not is_only_text:
            yield match


def _pairs(matches: list[regex.Match]) -> dict[int, regex.Match]:
    """The closing mark of each element, by the position of its opening mark."""
    closers, stack = dict[int, regex.Match](), list[tuple[str, int]]()
    for match in matches:
        key, opens, closes = (match["tag"] or "").lower(), not match["end"], bool(match["end"])
        if key in html.BLOCK:
            stack.clear()
            continue
        if match["link"] or match["target"]:
            key, opens, closes = "[", bool(match["link"]), bool(match["target"])
        elif key := match["emphasis"] or key:
            before, after = match.string[match.start() - 1 : match.start()], match.string[match.end() : match.end() + 1]
            may_touch = key in ("**", "***", "~~")  # A single * or _ inside a word is no emphasis.
            if match["emphasis"]:
                opens = bool(after.strip()) and (may_touch or not before.isalnum())
                closes = bool(before.strip()) and (may_touch or not after.isalnum())
        depth = next((depth for depth in reversed(range(len(stack))) if stack[depth][0] == key), None)
        if closes and depth is not None:
            closers[stack[depth][1]] = match
            del stack[depth:]
        elif key and opens and len(stack) < DEEPEST:
            stack.append((key, match.start()))
    return closers
