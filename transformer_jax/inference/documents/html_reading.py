"""HTML as blocks of text to translate, and the markup between them, which stays as it was written."""

import html
import html.parser
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from transformer_jax.inference.documents.blocks import Block, Element, Word, has_letters

_INLINE = {
    *("a", "abbr", "b", "bdi", "bdo", "big", "cite", "data", "del", "dfn", "em", "font", "i", "ins", "mark", "nobr"),
    *("q", "s", "small", "span", "strike", "strong", "sub", "sup", "time", "u"),
}
_CODE_IN_A_SENTENCE = {"code", "kbd", "samp", "tt", "var", "math"}
_UNSPOKEN = {"img", "input", "wbr", "svg"}
_UNTRANSLATED = {"script", "style", "pre", "textarea", "xmp", "iframe", "noembed", "noframes", "svg"}
_VOID = {"area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "source", "track", "wbr"}
_DEEPEST = 64  # An inline element below so many others stays where it is.


class _Token(NamedTuple):
    """`kind` is "text", "start", "end", "empty" (an element with no end tag), "comment" or "other"."""

    kind: str
    start: int
    tag: str = ""
    is_untranslated: bool = False


class _Lexer(html.parser.HTMLParser):
    """It notes where each token starts, so that markup can be copied from the source."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens: list[_Token] = []
        self.open: list[int] = []
        self.ends: dict[int, int] = {}  # The end tag of each start tag that has one.
        self._line_starts, self._size = [0], 0

    def feed(self, data: str) -> None:
        self._line_starts += [self._size + index + 1 for index, character in enumerate(data) if character == "\n"]
        self._size += len(data)
        super().feed(data)

    def handle_starttag(self, tag: str, attrs: list, kind: str = "start") -> None:
        given = {name: (value or "").lower() for name, value in attrs}
        is_marked = given.get("translate") == "no" or "notranslate" in given.get("class", "").split()
        if kind == "start" and tag not in _VOID:
            self.open.append(len(self.tokens))
        self._add("empty" if tag in _VOID else kind, tag, is_marked or tag in _UNTRANSLATED | _CODE_IN_A_SENTENCE)

    def handle_startendtag(self, tag: str, attrs: list) -> None:
        self.handle_starttag(tag, attrs, "empty")

    def handle_endtag(self, tag: str) -> None:
        nearest = range(len(self.open) - 1, max(-1, len(self.open) - 1 - _DEEPEST), -1)
        if (depth := next((depth for depth in nearest if self.tokens[self.open[depth]].tag == tag), None)) is not None:
            for unclosed in self.open[depth + 1 :]:
                if self.tokens[unclosed].is_untranslated:
                    self.ends[unclosed] = len(self.tokens) - 1
            self.ends[self.open[depth]] = len(self.tokens)
            del self.open[depth:]
        self._add("end", tag)

    def handle_data(self, data: str) -> None:
        if not self.tokens or self.tokens[-1].kind != "text":
            self._add("text")

    def handle_comment(self, data: str) -> None:
        self._add("comment")

    def handle_decl(self, decl: str) -> None:
        self._add("other")

    handle_pi = unknown_decl = handle_decl  # type: ignore[assignment]

    def _add(self, kind: str, tag: str = "", is_untranslated: bool = False) -> None:
        line, column = self.getpos()
        self.tokens.append(_Token(kind, self._line_starts[line - 1] + column, tag, is_untranslated))


def read_html(source: str, protect: bool) -> list[str | Block]:
    """An inline element that is not closed, or that has a block in it, ends a block like any other tag."""
    lexer = _Lexer()
    lexer.feed(source)
    lexer.close()
    tokens, ends = [*lexer.tokens, _Token("other", len(source))], lexer.ends
    parts: list[str | Block] = [source[: tokens[0].start]]
    inline = _inline_tokens(tokens, ends)

    def raw(first: int, last: int) -> str:
        return source[tokens[first].start : tokens[last + 1].start]

    def last_of(index: int) -> int:
        is_whole = tokens[index].kind == "start" and tokens[index].is_untranslated
        return ends.get(index, len(tokens) - 2) if is_whole else index

    def fill(block: Block, elements: list[Element], index: int, stop: int) -> int:
        while index < stop and index in inline:
            token, last = tokens[index], last_of(index)
            if token.kind == "text":
                block.add_text(html.unescape(raw(index, index)), protect)
            elif token.kind == "start" and not token.is_untranslated:
                last = ends[index]
                element = Element(raw(index, index), len(block.words), raw(last, last))
                fill(block, element.children, index + 1, last)
                element.last = len(block.words)
                if element.first < element.last:
                    elements.append(element)
                else:
                    block.add(Word("", element.opening + element.closing, 0, True, True, is_spoken=False))
            else:
                block.add(Word("", raw(index, last), 0, True, True, token.kind == "start" and token.tag != "svg"))
            index = last + 1
        return index

    index, depth = 0, 0
    while index < len(tokens) - 1:
        block = Block(wrapped=depth > 0)
        if (after := fill(block, block.elements, index, len(tokens))) > index:
            parts.append(block if has_letters(block.words) else raw(index, after - 1))
        else:
            after = last_of(index) + 1
            parts.append(raw(index, after - 1))
            depth = max(0, depth + {"start": after == index + 1, "end": -1}.get(tokens[index].kind, 0))
        index = after
    return parts


def _inline_tokens(tokens: list[_Token], ends: dict[int, int]) -> set[int]:
    """Those that can be a part of a sentence. They are found from the end, so that children come before parents."""
    depths: dict[int, int] = {}
    for index in reversed(range(len(tokens))):
        kind, _, tag, is_untranslated = tokens[index]
        is_closed = index in ends and tokens[ends[index]][::2] == ("end", tag)
        is_one_word = kind == "empty" or (is_closed and is_untranslated)
        if kind in ("text", "comment") or (is_one_word and tag in _INLINE | _CODE_IN_A_SENTENCE | _UNSPOKEN):
            depths[index] = 0
        elif is_closed and tag in _INLINE:
            child, deepest = index + 1, 0
            while child < ends[index] and child in depths:
                child, deepest = ends.get(child, child) + 1, max(deepest, depths[child])
            if child == ends[index] and deepest < _DEEPEST:
                depths[index] = deepest + 1
    return set(depths)


def html_documents(lines: Iterable[str]) -> Iterator[str]:
    """Joins lines until no element and no tag is open, so a page is one text, and a snippet on each line is too."""
    lexer, held = _Lexer(), []
    for line in lines:
        held.append(line)
        lexer.feed(line + "\n")
        if not (lexer.open or lexer.rawdata):
            yield "\n".join(held)
            lexer, held = _Lexer(), []
    if held:
        yield "\n".join(held)
