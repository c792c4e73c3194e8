"""HTML as tokens that know their place in the source, and which end tag belongs to which start tag."""

import html.parser
from collections.abc import Iterable, Iterator
from typing import NamedTuple

CODE_IN_A_SENTENCE = {"code", "kbd", "samp", "tt", "var", "math"}
DEEPEST = 64  # An inline element below so many others stays where it is.

_UNTRANSLATED = {"script", "style", "pre", "textarea", "xmp", "iframe", "noembed", "noframes", "svg"}
_VOID = {"area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "source", "track", "wbr"}
_ROWS = {"tr", "tbody", "tfoot"}
# Elements whose end tag may be left out, and the start tags that end them then.
_ENDED_BY = {
    "li": {"li"},
    "option": {"option", "optgroup"},
    "tr": _ROWS,
    **{tag: {"dt", "dd"} for tag in ("dt", "dd")},
    **{tag: {"td", "th", *_ROWS} for tag in ("td", "th")},
    "p": {
        *("address", "article", "aside", "blockquote", "dd", "details", "div", "dl", "dt", "fieldset", "figure"),
        *("footer", "form", "h1", "h2", "h3", "h4", "h5", "h6", "header", "hr", "li", "main", "nav", "ol", "p", "pre"),
        *("section", "table", "td", "th", "ul", *_ROWS),
    },
}


class Token(NamedTuple):
    """`kind` is "text", "start", "end", "empty" (an element with no end tag), "comment" or "other"."""

    kind: str
    start: int
    tag: str = ""
    is_untranslated: bool = False
    is_in_an_element: bool = False


class Lexer(html.parser.HTMLParser):
    """It notes where each token starts, so that markup can be copied from the source."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens: list[Token] = []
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
        while self.open and tag in _ENDED_BY.get(self.tokens[self.open[-1]].tag, ()):
            self._end_without_a_tag(len(self.open) - 1)
        self._add("empty" if tag in _VOID else kind, tag, is_marked or tag in _UNTRANSLATED | CODE_IN_A_SENTENCE)
        if self.tokens[-1].kind == "start":
            self.open.append(len(self.tokens) - 1)

    def handle_startendtag(self, tag: str, attrs: list) -> None:
        self.handle_starttag(tag, attrs, "empty")

    def handle_endtag(self, tag: str) -> None:
        nearest = range(len(self.open) - 1, max(-1, len(self.open) - 1 - DEEPEST), -1)
        if (depth := next((depth for depth in nearest if self.tokens[self.open[depth]].tag == tag), None)) is not None:
            self._end_without_a_tag(depth + 1)
            self.ends[self.open.pop()] = len(self.tokens)
        self._add("end", tag)

    def handle_data(self, data: str) -> None:
        if not self.tokens or self.tokens[-1].kind != "text":
            self._add("text")

    def handle_comment(self, data: str) -> None:
        self._add("comment")

    def handle_decl(self, decl: str) -> None:
        self._add("other")

    handle_pi = unknown_decl = handle_decl  # type: ignore[assignment]

    def parse_marked_section(self, i: int, report: bool = True) -> int:
        """Browsers end all but CDATA at the next `>`, where Python's parser fails on an unknown keyword."""
        if self.rawdata.startswith("<![CDATA[", i):
            return super().parse_marked_section(i, report)
        if (end := self.rawdata.find(">", i)) < 0:
            return -1
        self._add("other")
        return end + 1

    def _end_without_a_tag(self, depth: int) -> None:
        for unclosed in self.open[depth:]:
            if self.tokens[unclosed].is_untranslated:
                self.ends[unclosed] = len(self.tokens) - 1
        del self.open[depth:]

    def _add(self, kind: str, tag: str = "", is_untranslated: bool = False) -> None:
        line, column = self.getpos()
        self.tokens.append(Token(kind, self._line_starts[line - 1] + column, tag, is_untranslated, bool(self.open)))


def html_documents(lines: Iterable[str]) -> Iterator[str]:
    """Joins lines until no element and no tag is open, so a page is one text, and a snippet on each line is too."""
    lexer, held = Lexer(), []
    for line in lines:
        held.append(line)
        lexer.feed(line + "\n")
        if not (lexer.open or lexer.rawdata):
            yield "\n".join(held)
            lexer, held = Lexer(), []
    if held:
        yield "\n".join(held)
