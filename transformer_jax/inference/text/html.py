"""HTML as blocks of text to translate, and the markup between them, which stays as it was written."""

import bisect
import html
import itertools

import regex

from transformer_jax.inference.text.blocks import Block, Element, Word, goes_on, has_letters
from transformer_jax.inference.text.html_tokens import CODE_IN_A_SENTENCE, DEEPEST, Lexer, Token
from transformer_jax.inference.text.placeholders import protected_spans
from transformer_jax.inference.text.words import word_spans

_INLINE = {
    *("a", "abbr", "b", "bdi", "bdo", "big", "cite", "data", "del", "dfn", "em", "font", "i", "ins", "mark", "nobr"),
    *("q", "s", "small", "span", "strike", "strong", "sub", "sup", "time", "u"),
}
_UNSPOKEN = {"img", "input", "wbr", "svg", "sub", "sup"}
_SUB, _SUP = "\u2062", "\u2063"  # These stand for a subscript and a superscript that have no letter.
_SYMBOL = r"(?:[A-Za-z\d]|\([A-Za-z\d]++\))"
_FORMULAS = (
    rf"{_SYMBOL}++{_SUB}(?:{_SYMBOL}|[{_SUB}{_SUP}])*+",
    # After anything longer, a superscript is a footnote's mark.
    rf"(?:\d(?:[\d.,]*\d)?[a-z]?|[A-Z][a-z]?|[a-z]|[ckm]m){_SUP}",
    rf"\d*+{_SUP}[/\u2044]{_SUB}",
    rf"{_SUP}[A-Z][a-z]?(?![a-z])",
)
_FORMULA = regex.compile(rf"(?<![A-Za-z\d]|\d[.,])(?:{'|'.join(_FORMULAS)})")
_EXPONENT = regex.compile(r"[\d\s.+\-\u2212]++")
_PROSE_IN_BRACES = regex.compile(r"\{(?!.*, *(?:plural|select)).*[.!?] ")
_STAND_ALONE = ("a", "del", "ins")


def read_html(source: str, protect: bool) -> list[str | Block]:
    """An inline element that is not closed, or that has a block in it, ends a block like any other tag."""
    page = _Page(source, protect)
    parts: list[str | Block] = [source[: page.tokens[0].start]]
    index = 0
    while index < len(page.tokens) - 1:
        block = Block(wrapped=page.tokens[index].is_in_an_element)
        after = max(page.fill(block, block.elements, index, len(page.tokens)), page.last_of(index) + 1)
        parts.append(block if has_letters(block.words) else page.raw(index, after - 1))
        index = after
    return parts


class _Page:
    def __init__(self, source: str, protect: bool) -> None:
        lexer = Lexer()
        lexer.feed(source)
        lexer.close()
        self._source, self._protect, self._ends = source, protect, lexer.ends
        self.tokens = [*lexer.tokens, Token("other", len(source))]
        for index, token in enumerate(lexer.tokens):
            if token.tag in ("sub", "sup") and self._ends.get(index) == index + 2 and not self._has_a_letter(index + 1):
                self.tokens[index] = token._replace(is_untranslated=True)
        self._inline = self._inline_tokens()
        # A placeholder may have tags inside, so it is sought in the text as a reader sees it.
        seen = self._as_seen()
        self._places, text = [0, *itertools.accumulate(map(len, seen))], "".join(seen)
        spans = [span for span in protected_spans(text, protect) if not _PROSE_IN_BRACES.match(text, *span)]
        self._kept = _apart(spans, [found.span() for found in _FORMULA.finditer(text)])

    def raw(self, first: int, last: int) -> str:
        return self._source[self.tokens[first].start : self.tokens[last + 1].start]

    def last_of(self, index: int) -> int:
        """An element that is not translated is taken whole."""
        is_whole = self.tokens[index].kind == "start" and self.tokens[index].is_untranslated
        return self._ends.get(index, len(self.tokens) - 2) if is_whole else index

    def fill(self, block: Block, elements: list[Element], index: int, stop: int) -> int:
        """Takes inline tokens from `index` on, and returns the first that it has left."""
        while index < stop and index in self._inline:
            token, last, kept = self.tokens[index], self.last_of(index), self._kept_in(index)
            if token.kind == "text":
                text = self._text(index)
                block.add_text(text, _apart(kept, protected_spans(text, self._protect)))
            elif token.kind == "start" and not token.is_untranslated:
                last, block.end = self._ends[index], block.end or " " * self._parts_two_words(index)
                element = Element(self.raw(index, index), len(block.words), self.raw(last, last))
                self.fill(block, element.children, index + 1, last)
                element.last = len(block.words)
                if element.first < element.last:
                    elements.append(element)
                else:
                    block.add(Word("", element.opening + element.closing, 0, True, True, False, goes_on(kept)))
            else:
                is_spoken = bool(kept) or (token.kind == "start" and token.tag not in _UNSPOKEN)
                block.add(Word("", self.raw(index, last), 0, True, True, is_spoken, goes_on(kept)))
            index = last + 1
        return index

    def _text(self, index: int) -> str:
        return html.unescape(self.raw(index, index)) if self.tokens[index].kind == "text" else ""

    def _has_a_letter(self, index: int) -> bool:
        return any(map(str.isalpha, self._text(index)))

    def _parts_two_words(self, index: int) -> bool:
        """At a start tag right after an end tag, as in a menu. An editor may also split one word into two spans."""
        if index < 2 or self.tokens[index - 1].kind != "end":
            return False
        before = next((own for own in range(index - 2, -1, -1) if self.tokens[own].kind != "end"), 0)
        after = next(own for own in itertools.count(index) if self.tokens[own].kind != "start")
        meeting = self._text(before)[-1:] + self._text(after)[:1]
        stands_alone = any(token.tag in _STAND_ALONE for token in self.tokens[index - 1 : index + 1])
        starts_anew = self._text(before)[-2:].islower() and meeting[1:].isupper()
        return word_spans(meeting) == [(0, 2)] and (stands_alone or starts_anew)

    def _as_seen(self) -> list[str]:
        """What each token adds to the text. No placeholder has a line break, so one stands for the end of a block."""
        seen, index = [""] * len(self.tokens), 0
        inline_ends = {self._ends.get(start) for start in self._inline}
        while index < len(self.tokens):
            token = self.tokens[index]
            if token.kind == "text":
                seen[index] = self._text(index).replace("\n", " ") if token.is_in_an_element else self._text(index)
            elif token.tag == "a" and (index in self._inline or index in inline_ends):
                seen[index] = " "  # An address ends with its link.
            elif index not in self._inline:
                seen[index] = "" if index in inline_ends else "\n"
            elif token.is_untranslated and token.tag in ("sub", "sup"):
                seen[index] = (
                    _SUB if token.tag == "sub" else _SUP if _EXPONENT.fullmatch(self._text(index + 1)) else " "
                )
            elif token.kind == "start" and not token.is_untranslated:
                seen[index] = " " * self._parts_two_words(index)
            else:
                seen[index] = " " * (token.tag != "wbr")
            index = self.last_of(index) + 1
        return seen

    def _kept_in(self, index: int) -> list[tuple[int, int]]:
        """The kept spans that reach into a token, counted from its start."""
        start, end = self._places[index : index + 2]
        first = bisect.bisect_right(self._kept, start, key=lambda span: span[1])
        last = bisect.bisect_left(self._kept, end, key=lambda span: span[0])
        return [(begins - start, ends - start) for begins, ends in self._kept[first:last]]

    def _inline_tokens(self) -> set[int]:
        """Those that can be a part of a sentence. They are found from the end, so children come before parents."""
        tokens, ends = self.tokens, self._ends
        depths: dict[int, int] = {}
        for index in reversed(range(len(tokens))):
            kind, _, tag, is_untranslated, _ = tokens[index]
            is_closed = index in ends and (tokens[ends[index]].kind, tokens[ends[index]].tag) == ("end", tag)
            is_one_word = kind == "empty" or (is_closed and is_untranslated)
            if kind in ("text", "comment") or (is_one_word and tag in _INLINE | CODE_IN_A_SENTENCE | _UNSPOKEN):
                depths[index] = 0
            elif is_closed and tag in _INLINE:
                child, deepest = index + 1, 0
                while child < ends[index] and child in depths:
                    child, deepest = ends.get(child, child) + 1, max(deepest, depths[child])
                if child == ends[index] and deepest < DEEPEST:
                    depths[index] = deepest + 1
        return set(depths)


def _apart(spans: list[tuple[int, int]], others: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """`spans` and those of the `others` that overlap none of them, in order."""

    def overlaps(start: int, end: int) -> bool:
        following = bisect.bisect_right(spans, start, key=lambda span: span[1])
        return following < len(spans) and spans[following][0] < end

    return sorted([*spans, *(span for span in others if not overlaps(*span))])
