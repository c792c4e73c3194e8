"""The inline markup that people write in plain text, Markdown and subtitles: code, links, emphasis and tags."""

from collections.abc import Collection, Iterable, Sequence

import regex

from transformer_jax.inference.text import html
from transformer_jax.inference.text.blocks import DEEPEST, Block, Parts
from transformer_jax.inference.text.placeholders import ADDRESS
from transformer_jax.inference.translation import Span

_TARGET = r"(?:\((?:[^()]|\([^()]*+\))*+\)|\[[^\[\]]++\])"
_ATTRIBUTES = r"""(?:\s++[\w:\-]++=(?:"[^"<]*+"|'[^'<]*+'|[^\s<>]++))*+\s*+"""
_MARKUP = regex.compile(
    "|".join(
        (
            r"(?P<escape>\\.)",
            r"(?P<spoken>(?<!`)(?P<ticks>`++)(?:[^`]|(?!(?P=ticks)(?!`))`++){1,1000}+(?P=ticks)|\b__\w+__\b"
            rf"|<(?P<code>{'|'.join(sorted(html.CODE))})>[^<]*+</(?P=code)>"
            rf"|<(?:{ADDRESS.pattern})>|\[(?=(?:https?://|www\.)[^\s\[\]]++\])[^\[\]]++\]{_TARGET})",
            # A comment, a footnote's mark, and a subtitle's position, time or speaker.
            r"(?P<unspoken><!--[^<>]*+>|\[\^[^\s\[\]]++\]|(?<=[^\s\]])\[\d{1,3}\](?![(\[])|\{\\[^{}]*+\}|<\d\d:[\d:.]++>"
            r"|<v[ .][^<>]*+>|</v>)",
            rf"(?P<image>!\[(?P<alt>[^\[\]]*+)\]{_TARGET})",
            r"(?P<label>\[(?P<name>[^\[\]]++)\](?:\[\])?(?![(\[]))",
            rf"(?P<link>\[)|(?P<target>\]{_TARGET})",
            rf"<(?P<end>/)?(?P<tag>[A-Za-z\d][\w:\-]*+)[\w.]*+{_ATTRIBUTES}/?>",
            r"(?P<emphasis>\*++|_++|~~)",
        )
    ),
    regex.V1,
)
_MAY_HAVE_MARKUP = regex.compile(r"[`<\[{*_~]")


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
    return [*parts, source[done:]]


def _paragraph(source: str, lines: Sequence[Span], has_markup: bool, labels: Collection) -> Parts:
    found = [list(_marks(source, *line, labels)) if has_markup else [] for line in lines]
    opening, closing = _pairs([match for line in found for match in line])
    parts: Parts = [block := Block()]
    done = lines[0][0]
    for (start, end), matches in zip(lines, found, strict=True):
        if done < start:
            block.add_line_break(source[done:start], (done, start))
        done = start
        for match in matches:
            tag, is_paired = (match["tag"] or "").lower(), match.start() in opening or match.start() in closing
            if not (is_paired or tag or match.lastgroup in ("spoken", "label", "unspoken", "image", "target")):
                continue
            if not is_paired and tag and tag not in html.BLOCK | html.UNSPOKEN | html.INLINE and " " not in match[0]:
                continue  # A placeholder such as <name>, or a token of the model's.
            block.add_text(source[done : match.start()], (done, match.start()))
            done = match.end()
            if match.start() in opening:
                block.open([match[0]])
            elif match.start() in closing:
                block.close(match[0])
            elif tag in html.BLOCK:
                parts += match[0], (block := Block())
            elif match["image"]:
                alt = Block.of(match["alt"], match.start("alt"))
                block.add_markup(["![", alt, source[match.end("alt") : done]], False, match.span())
            else:
                block.add_markup([match[0]], match.lastgroup in ("spoken", "label"), match.span())
        block.add_text(source[done:end], (done, end))
        done = end
    return parts


def _marks(source: str, start: int, end: int, labels: Collection) -> Iterable[regex.Match]:
    while match := _MARKUP.search(source, start, end):
        is_only_text = bool(match["label"]) and match["name"].upper() not in labels
        start = match.start() + 1 if is_only_text else match.end()
        if not is_only_text:
            yield match


def _pairs(matches: list[regex.Match]) -> tuple[set[int], set[int]]:
    """The positions of the marks that open an element, and of those that close one."""
    opening, closing, stack = set[int](), set[int](), list[tuple[str, int]]()
    for match in matches:
        key, opens, closes = (match["tag"] or "").lower(), not match["end"], bool(match["end"])
        if key in html.BLOCK:
            stack.clear()
            continue
        if match["link"] or match["target"]:
            key, opens, closes = "[", bool(match["link"]), bool(match["target"])
        elif key := match["emphasis"] or key:
            before, after = match.string[match.start() - 1 : match.start()], match.string[match.end() : match.end() + 1]
            may_touch = key in ("**", "***", "~~")  # A lone one inside a word is a product or part of a name.
            if match["emphasis"]:
                opens = bool(after.strip()) and (may_touch or not before.isalnum())
                closes = bool(before.strip()) and (may_touch or not after.isalnum())
        depth = next((depth for depth in reversed(range(len(stack))) if stack[depth][0] == key), None)
        if closes and depth is not None:
            opening.add(stack[depth][1])
            closing.add(match.start())
            del stack[depth:]
        elif key and opens and len(stack) < DEEPEST:
            stack.append((key, match.start()))
    return opening, closing
