"""ModelInput HTML as blocks. The markup between them stays as it was written, but for its visible attributes."""

import bisect
import functools
import html
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import regex

from transformer_jax.inference.text.documents import DEEPEST, OBJECT, Block, Parts, Protected
from transformer_jax.inference.text.placeholders import ADDRESS
from transformer_jax.inference.text.words import WORD, word_spans


def _tags(names: str) -> frozenset[str]:
    return frozenset(names.split())


CODE = _tags("code kbd samp tt var math")
NOT_WORDS = _tags("img input wbr svg sub sup")
INLINE = _tags(
    "a abbr b bdi bdo big cite data del dfn em font i ins mark nobr q s small span strike strong sub sup time u"
)
_ROWS = _tags("tr tbody tfoot")
_ENDS_A_PARAGRAPH = _ROWS | _tags(
    "address article aside blockquote dd details div dl dt fieldset figure footer form h1 h2 h3 h4 h5 h6 header hr li "
    "main nav ol p pre section table td th ul"
)
_RAW_TEXT = _tags("script style textarea xmp iframe noembed noframes")
_UNTRANSLATED = _RAW_TEXT | CODE | {"pre", "svg"}
_VOID = _tags("area base br col embed hr img input link meta source track wbr")
BLOCK = (
    _ENDS_A_PARAGRAPH | _RAW_TEXT | _tags("html head body title br button caption label option select summary thead")
)
# Elements whose end tag may be left out, and the start tags that end them then.
_ENDED_BY = {
    **dict.fromkeys(("html", "body"), frozenset[str]()),
    **dict.fromkeys(("dt", "dd"), _tags("dt dd")),
    **dict.fromkeys(("td", "th"), _ROWS | {"td", "th"}),
    **{"li": _tags("li"), "option": _tags("option optgroup"), "tr": _ROWS, "p": _ENDS_A_PARAGRAPH},
}
_VISIBLE = _tags("alt title placeholder label aria-label")

# Python's HTMLParser does not say where an attribute lies, and takes quadratic time on tags that are never closed.
_MARKUP = regex.compile(
    r"(?P<comment><!--.*?(?:-->|\Z))|<!\[CDATA\[.*?(?:\]\]>|\Z)|<\?(?:php|=).*?(?:\?>|\Z)"
    r"|<[!?][^>]*+>?|(?P<template>\{[{%](?=[^{}]*[<>&])[^{}]*+\}\}?)"
    r"""|<(?P<end>/)?(?P<tag>[A-Za-z][^\s/<>]*+)(?:[^<>=]++|=\s*+(?:"[^"]*+"|'[^']*+')?)*+>""",
    regex.DOTALL,
)
_ATTRIBUTE = regex.compile(r"""(?<=[\s"'/])([^\s/>=]++)\s*+=\s*+(?|(")([^"]*+)"|(')([^']*+)'|()([^\s>]++))""")
_LINE_BREAK = regex.compile(r"(?<!\s)([^\S\n]*+\n\s*+)")
_SUB, _SUP = "\u2062", "\u2063"  # These stand for a subscript and a superscript that have no letter.
_SYMBOL = r"(?:[A-Za-z\d]|\([A-Za-z\d]++\))"
_FORMULAS = (
    rf"\d++{OBJECT}++\d++",
    rf"{_SYMBOL}{{1,40}}+{_SUB}(?:{_SYMBOL}|[{_SUB}{_SUP}])*+",
    # After anything longer, a superscript is a footnote's mark.
    rf"(?:\d(?:[\d.,]*\d)?[a-z]?|[A-Z][a-z]?|[a-z]|[ckm]m){_SUP}",
    rf"\d*+{_SUP}[/\u2044]{_SUB}",
    rf"{_SUP}[A-Z][a-z]?(?![a-z])",
)
_FORMULA = regex.compile(rf"(?<![A-Za-z\d]|\d[.,])(?:{'|'.join(_FORMULAS)})")
_EXPONENT = regex.compile(r"[\d\s.+\-\u2212]++")


class _Token(NamedTuple):
    """`kind` is "text", "start", "end", "empty" (an element with no end tag), "comment", "template" or "other"."""

    kind: str
    text: str
    tag: str = ""

    def attributes(self) -> dict[str, str]:
        return {name.lower(): value.lower() for name, _, value in _ATTRIBUTE.findall(self.text)}

    def is_marked(self) -> bool:
        given = self.attributes()
        return given.get("translate") == "no" or "notranslate" in given.get("class", "").split()


def read_html(source: str, language: str | None = None) -> Parts:
    """`language`, if given, replaces the page's `lang`."""
    return _Page(source, language).parts()


def mark_character(tag: str, text: str) -> str:
    """What stands for a `sub` or `sup` element that has no letter."""
    return _SUB if tag == "sub" else _SUP if _EXPONENT.fullmatch(_unescaped(text)) else OBJECT


def with_formulas(parts: Parts) -> Parts:
    """Keeps each formula whole, and each number that has a tag inside: moving that would change its value."""
    for block in (part for part in parts if isinstance(part, Block) and (part.markup or part.elements)):
        text = block.text
        inside = [at for at in block.tag_positions if len(pair := text[at - 1 : at + 1]) == 2 and pair.isdigit()]
        inside += [element.start for element in block.all_elements if element.closing.lower() in ("</sub>", "</sup>")]
        inside.sort()
        words = (word.span() for word in WORD.finditer(text)) if inside else ()
        spans = [span for span in words if bisect.bisect(inside, span[0]) < bisect.bisect_left(inside, span[1])]
        spans += [match.span() for match in _FORMULA.finditer(text)]
        block.protected = sorted([*block.protected, *itertools.starmap(Protected, spans)])
    return parts


def _tokens(source: str) -> Iterator[_Token]:
    done = 0
    while match := _MARKUP.search(source, done):
        tag = (match["tag"] or "").lower()
        kind = "end" if match["end"] else "empty" if tag in _VOID or match[0].endswith("/>") else "start"
        if done < match.start():
            yield _Token("text", source[done : match.start()])
        yield _Token(kind if tag else match.lastgroup or "other", match[0], tag)
        done = match.end()
        if kind == "start" and tag in _RAW_TEXT:
            closing = regex.search(f"(?i)</{tag}", source, pos=done)
            start, done = done, closing.start() if closing else len(source)
            yield _Token("other", source[start:done])
    yield _Token("text", source[done:])


class _Page:
    def __init__(self, source: str, language: str | None) -> None:
        self._tokens, self._language = list(_tokens(source)), language
        self._last: dict[int, int] = {}  # The last token of each element that ends, with or without an end tag.
        self._closed: set[int] = set()
        self._pair_tags()
        self._whole = {index for index in range(len(self._tokens)) if self._is_untranslated(index)}
        self._inline = self._inline_tokens()

    def parts(self) -> Parts:
        parts: Parts = [Block(_escaped)]
        index, inside_until = 0, -1
        while index < len(self._tokens):
            token, block = self._tokens[index], parts[-1]
            assert isinstance(block, Block)
            if token.kind == "text" and index > inside_until:  # Outside all elements, each line stands alone.
                first, *rest = _LINE_BREAK.split(token.text)
                self._add_text(block, first)
                for line_break, line in zip(rest[::2], rest[1::2], strict=True):
                    parts += line_break, (block := Block(_escaped))
                    self._add_text(block, line)
            elif index in self._inline:
                self._add(block, index)
            else:
                parts += *self._markup(index), Block(_escaped)
                inside_until = max(inside_until, self._last.get(index, -1))
            index = 1 + (self._last.get(index, index) if index in self._inline or index in self._whole else index)
        return with_formulas(parts)

    def _add(self, block: Block, index: int) -> None:
        token = self._tokens[index]
        if token.kind == "text":
            self._add_text(block, token.text)
        elif index in self._closed and index not in self._whole:
            block.add_text(" " * self._separates_words(index))
            block.open(self._markup(index), self._tokens[self._last[index]].text)
            for child in self._children(index):
                self._add(block, child)
            block.close()
        elif token.tag in ("sub", "sup") and index in self._closed:
            block.add_markup(
                self._markup(index), False, character=mark_character(token.tag, self._tokens[index + 1].text)
            )
        else:
            block.add_markup(
                self._markup(index), is_word=token.kind in ("start", "template") and token.tag not in NOT_WORDS
            )

    def _add_text(self, block: Block, text: str) -> None:
        for number, part in enumerate(_LINE_BREAK.split(text)):
            if number % 2:
                block.add_line_break(part)
            elif "&" in part and not block.size and not any(map(str.isalpha, _unescaped(part))):
                block.add_markup([part], is_word=False)  # With no words, its entities stay as they are written.
            else:
                block.add_text(_unescaped(part))

    def _markup(self, index: int) -> Parts:
        """A tag, with a block for each visible attribute; and the rest of its element, if that is not translated."""
        token, done, parts = self._tokens[index], 0, Parts()
        given = token.attributes() if token.kind in ("start", "empty") and not token.is_marked() else {}
        is_a_button = token.tag == "input" and given.get("type") in ("submit", "button", "reset")
        visible = _VISIBLE | {"value"} if is_a_button else _VISIBLE
        visible |= {"content"} if token.tag == "meta" and given.get("name") == "description" else set()
        for match in _ATTRIBUTE.finditer(token.text) if given else ():
            name, quote = match[1].lower(), match[2] or '"'
            if name in visible and any(map(str.isalpha, match[3])):
                value: str | Block = Block.of(_unescaped(match[3]), escape=functools.partial(_escaped, quote=quote))
            elif (token.tag, name) == ("html", "lang") and self._language is not None:
                value = self._language
            else:
                continue
            parts += token.text[done : match.start(2)] + quote, value, quote
            done = match.end()
        rest = self._tokens[index + 1 : self._last.get(index, index) + 1] if index in self._whole else []
        return [*parts, token.text[done:] + "".join(inner.text for inner in rest)]

    def _pair_tags(self) -> None:
        tokens, opened = self._tokens, list[int]()

        def end_without_a_tag(depth: int, last: int) -> None:
            for start in opened[depth:]:
                if tokens[start].tag in _ENDED_BY or tokens[start].tag in _RAW_TEXT or tokens[start].is_marked():
                    self._last[start] = last
            del opened[depth:]

        for index, (kind, _, tag) in enumerate(tokens):
            while kind in ("start", "empty") and opened and tag in _ENDED_BY.get(tokens[opened[-1]].tag, ()):
                end_without_a_tag(len(opened) - 1, index - 1)
            if kind == "start":
                opened.append(index)
            elif kind == "end":
                nearest = range(len(opened) - 1, max(-1, len(opened) - 1 - DEEPEST), -1)
                if (depth := next((depth for depth in nearest if tokens[opened[depth]].tag == tag), None)) is not None:
                    end_without_a_tag(depth + 1, index - 1)
                    self._closed.add(start := opened.pop())
                    self._last[start] = index
        end_without_a_tag(0, len(tokens) - 1)

    def _is_untranslated(self, index: int) -> bool:
        token = self._tokens[index]
        if token.kind != "start" or index not in self._last:
            return False
        is_short = token.tag in ("sub", "sup", "a") and self._last[index] - index < 12
        inner = self._tokens[index + 1 : self._last[index]] if is_short else [_Token("text", "several words")]
        text = _unescaped("".join(child.text for child in inner if child.kind == "text"))
        is_a_mark = token.tag in ("sub", "sup") and not any(map(str.isalpha, text))
        is_an_address = token.tag == "a" and bool(ADDRESS.fullmatch(text))
        return token.tag in _UNTRANSLATED or is_a_mark or is_an_address or token.is_marked()

    def _children(self, index: int) -> Iterator[int]:
        child = index + 1
        while child < self._last[index]:
            yield child
            child = self._last.get(child, child) + 1

    def _inline_tokens(self) -> set[int]:
        """The tokens that can be part of a sentence. Going backwards visits children before their parents."""
        depths: dict[int, int] = {}
        for index, (kind, _, tag) in reversed(list(enumerate(self._tokens))):
            is_one_word = kind == "empty" or (index in self._closed and index in self._whole)
            is_unknown = kind == "start" and index not in self._last and tag not in INLINE | BLOCK | CODE  # As <name>.
            if (
                kind in ("text", "comment", "template")
                or is_unknown
                or (is_one_word and tag in INLINE | CODE | NOT_WORDS)
            ):
                depths[index] = 0
            elif index in self._closed and tag in INLINE:
                deepest = max((depths.get(child, DEEPEST) for child in self._children(index)), default=0)
                if deepest < DEEPEST:
                    depths[index] = deepest + 1
        return set(depths)

    def _separates_words(self, index: int) -> bool:
        """Whether this start tag, right after an end tag, begins a new word, as in a menu, or continues a word."""
        tokens = self._tokens
        if index < 2 or tokens[index - 1].kind != "end":
            return False
        before = next((tokens[at] for at in range(index - 2, -1, -1) if tokens[at].kind != "end"), tokens[0])
        after = next(tokens[at] for at in itertools.count(index) if tokens[at].kind != "start")
        left, right = (_unescaped(token.text) if token.kind == "text" else "" for token in (before, after))
        stands_alone = any(token.tag in ("a", "del", "ins") for token in tokens[index - 1 : index + 1])
        starts_anew = left[-2:].islower() and right[:1].isupper()
        return word_spans(left[-1:] + right[:1]) == [(0, 2)] and (stands_alone or starts_anew)


def _unescaped(text: str) -> str:
    """A number that is too long for a character is text. Python would refuse to parse it."""
    return html.unescape(regex.sub(r"&(?=#\d{10})", "&amp;", text)) if "&" in text else text


def _escaped(text: str, quote: str = "") -> str:
    text = html.escape(text, quote=False).replace("\xa0", "&nbsp;")
    return text.replace(quote, html.escape(quote)) if quote else text
