"""What the model must not touch: format arguments, addresses, code and emoji; and what its tokenizer cannot spell."""

import functools
import unicodedata
from collections.abc import Iterator

import regex

from transformer_jax.data.tokenizers.spelling import check_spelling
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.inference.text.documents import OBJECT, Protected
from transformer_jax.inference.text.words import LETTER, UNSPACED_OR_ITS_PUNCTUATION


def _in_braces(character: str, depth: int) -> str:
    """A fixed depth keeps the search linear where braces are never closed."""
    return rf"\{{(?:{character}|{_in_braces(character, depth - 1)})*+\}}" if depth else "(?!)"


_ICU_HEAD = r"\{\s*+\w++\s*+,\s*+(?:plural|select|selectordinal)\s*+,"
_ICU = _in_braces("[^{}]", 12)
_IN_AN_ADDRESS = rf"[^\s<>\"{{}}()“”„«»{UNSPACED_OR_ITS_PUNCTUATION}]"
ICU_MESSAGE = regex.compile(rf"(?={_ICU_HEAD}){_ICU}")
_ARGUMENTS = (
    ICU_MESSAGE.pattern,
    r"(?!\{[^{}\n]*[.!?] )[$%#]?" + _in_braces(r"[^{}]", 3),  # Braces around sentences are punctuation.
    r"%[A-Z][A-Z_]++%",
    # In "50%off" and "5 %-Grenze", the sign is a per cent.
    r"(?!(?<=\d)%[A-Za-z']{2}|(?<=\d\s?)%-\p{L})%(?:\d+\$|\(\w++\))?[\-+#']*+(?:\*|\d*+)(?:\.(?:\*|\d+))?"
    r"(?:hh?|ll?|z)?(?:[sdiuxXfeEgGcr@%]|[SoFaACp](?![A-Za-z]))",
)
ADDRESS = regex.compile(
    # A URL may contain brackets and placeholders, but does not take the sentence's punctuation.
    r"(?<![A-Za-z0-9])(?i:[a-z][a-z0-9+]{1,15}://|www\.|mailto:)"
    rf"(?>(?:{_IN_AN_ADDRESS}|\({_IN_AN_ADDRESS}*+\)|\{{\w*+\}}|(?<=[/=])(?={UNSPACED_OR_ITS_PUNCTUATION})\w++)+"
    r"(?<![.,;:!?'\]\u0964\u2019]))"
    rf"|(?<![{LETTER}.+\-])[{LETTER}.+\-]++@[{LETTER}\-]++(?:\.[{LETTER}\-]++)+"
    r"|(?<![\d.])\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?(?!\.?\d)",
    regex.V1,
)
_NAME = r"[A-Za-z\d_\-]"
_ENDINGS = "com|org|net|edu|gov|io|txt|md|pdf|docx?|xlsx?|csv|json|ya?ml|toml|xml|html?|css|js|py|sh|zip|png|jpe?g|exe"
_CODE = (
    r"(?<!\d)%\d++",  # Qt's argument.
    rf"(?<![{LETTER}&])(?:#(?=\d*+\p{{L}})|@){LETTER}++(?:[.\-]{LETTER}++)*+",  # A hashtag or a mention.
    r"(?<!\S)[#@]\p{L}{1,12}+(?:#|(?!\S))",  # The same in Chinese, where only a space or a second # ends it.
    r"</?[A-Za-z][\w.:\-]*+/?>|&#?\w{1,32};|\\[nrt\p{Posix_Punct}]|`{3,}\w*+",
    # Paths, file and host names, flags, variables, identifiers and hashes.
    rf"(?<![{LETTER}./\\~\-])(?:(?:~?/|\.\.?/|[A-Z]:\\)\.?{_NAME}++(?:[/\\.]{_NAME}++)++/?"
    rf"|(?:{_NAME}++[./]){{1,16}}(?<=\.)(?:{_ENDINGS})(?:/{_NAME}++)*+(?!{LETTER})"
    rf"|--[a-z][a-z\-]++|\$[A-Z_]{{2,}}+(?!{LETTER})|[A-Za-z\d]*+_++[A-Za-z\d][A-Za-z\d_]*+"
    rf"|(?=[A-Za-z]*+\d)[A-Za-z\d]{{20,}}+|(?=[a-f]*+\d)(?=\d*+[a-f])[a-f\d]{{7,}}+(?!{LETTER}))",
)
PLACEHOLDER = regex.compile("|".join([ADDRESS.pattern, *_ARGUMENTS, *_CODE]), regex.V1)
# The other kinds can be running text: German writes 1.250.000.000, and Turkish %50.
ARGUMENT = regex.compile("|".join(_ARGUMENTS), regex.V1)

_MAY_HAVE_ONE = regex.compile(
    r"[{%@#&<\\`_$/]|[.:\-][\w\-]|\d[A-Za-z]|[A-Za-z]\d"
)  # A quick test that most texts fail.
_EMOJI = regex.compile(
    r"(?:\p{Emoji_Presentation}|.\ufe0f)(?:[\p{M}\U000e0020-\U000e007f]|\u200d.)*+"
    r"|(?<!\S)(?:[:;]-?[()DP]|<3|:[a-z][a-z_]{1,30}:)(?![^\s.,!?])"
)
_MAY_HAVE_EMOJI = regex.compile(r"[:;<\u2000-\U0010ffff]")
_BRANCH = regex.compile(rf"(?<![^\s,}}])(=?\w++)\s*+({_ICU})")
_PLAIN_PUNCTUATION = dict(zip("\u2018\u2019\u201a“”„«»\u2010\u2011\u2013—", '\'\'\'"""""----', strict=True))
_IGNORABLE = regex.compile(r"[\s\p{Default_Ignorable_Code_Point}]|" + OBJECT)
_PUNCTUATION_OR_EMOJI = regex.compile(r"[\p{P}\p{Extended_Pictographic}]")
_WIDE_FORMS = regex.compile(r"[\uff01-\uff65]++")
_NUMBER = r"\d++(?:[.,]\d++)*+"
# A symbol goes with its number and its unit, as in 20°C, and a letter with its word.
_UNIT = regex.compile(
    rf"(?:(?<![\d.,]){_NUMBER})?[\p{{S}}\p{{No}}--[{OBJECT}\p{{Emoji_Presentation}}]]++(?:{_NUMBER}|\p{{Lu}}\b)?"
    rf"|(?:{LETTER}\p{{M}}*+)++|.\p{{M}}*+\u200d?",
    regex.V1,
)


def placeholders(text: str, start: int, end: int) -> list[Protected]:
    spans = []
    if _MAY_HAVE_ONE.search(text, start, end):
        spans += [Protected(*match.span()) for match in PLACEHOLDER.finditer(text, start, end)]
    if _MAY_HAVE_EMOJI.search(text, start, end):
        spans += [Protected(match.start(), match.end(), is_word=False) for match in _EMOJI.finditer(text, start, end)]
    return spans


def icu_branches(text: str, message: Protected) -> Iterator[tuple[str, int, int]]:
    """The selector and the span of each branch, if this is a message such as `{n, plural, one {A dog} other {...}}`."""
    if text[message.start] == "{" and (head := regex.match(_ICU_HEAD, text, pos=message.start)):
        for branch in _BRANCH.finditer(text, head.end(), message.end - 1):
            yield branch[1], branch.start(2) + 1, branch.end(2) - 1


def _is_a_sign(character: str) -> bool:
    """Such as ™, which is lost even where it is spelt as TM."""
    return unicodedata.category(character) == "So" and unicodedata.normalize("NFKC", character) != character


class UnknownTextFinder:
    """Finds the words that a tokenizer would change or drop, or read as a control token.

    With `strict`, it also finds words that are spelled in bytes, whose characters the model never saw in training.
    """

    def __init__(self, tokenizer: Tokenizer, strict: bool) -> None:
        self._tokenizer, self._in_bytes = tokenizer.source_side, strict and tokenizer.source.is_lossless
        self._is_unknown = functools.lru_cache(100_000)(self._look_up)
        self._known = {" "}
        # Typographic quotes and dashes become plain ones if the tokenizer has only the plain forms.
        self.plain_punctuation = {
            ord(fancy): plain
            for fancy, plain in _PLAIN_PUNCTUATION.items()
            if self._look_up(fancy) > self._look_up(plain)
        }

    def is_reserved(self, text: str) -> bool:
        """A token such as `<mask>`, which is meant for the model."""
        token = self._tokenizer.source.id_of(text) if text[0] in "<[{%" and len(text) > 2 else None
        return token is not None and token < self._tokenizer.vocab_size and token not in self._tokenizer.control_tokens

    def __call__(self, text: str, start: int, end: int) -> Iterator[Protected]:
        new = set(text[start:end]) - self._known
        suspects = {character for character in new if character in "<[_" or self._is_flaw(character)}
        self._known |= new - suspects
        for word in regex.finditer(r"[^ \n]++", text, pos=start, endpos=end) if suspects else ():
            if not suspects.isdisjoint(word[0]):
                yield from self._in_word(word[0], word.start())

    def _in_word(self, word: str, at: int) -> Iterator[Protected]:
        report = check_spelling([word], self._tokenizer, target=False)
        for token in (*report.controls.counts, *report.absent.counts):
            yield from (
                Protected(at + match.start(), at + match.end()) for match in regex.finditer(regex.escape(token), word)
            )
        if self._in_bytes and "<0x" not in "".join(self._tokenizer.pieces(self._tokenizer.encode_plain([word])[0])):
            return  # Its characters are in longer pieces, such as a reserved token.
        for unit in _UNIT.finditer(word):
            characters = unicodedata.normalize("NFC", unit[0])
            if any(
                self._is_flaw(character)
                and (self._in_bytes or character in report.lost.counts or _is_a_sign(character))
                for character in characters
            ):
                # A quoted Chinese phrase keeps its wide punctuation, which this tokenizer would make narrow.
                wide = None if self._in_bytes else _WIDE_FORMS.match(word, unit.end())
                end, is_word = wide.end() if wide else unit.end(), not _PUNCTUATION_OR_EMOJI.match(characters)
                yield Protected(at + unit.start(), at + end, is_word)

    def _is_flaw(self, character: str) -> bool:
        return self._is_unknown(character) and ord(character) not in self.plain_punctuation

    def _look_up(self, character: str) -> bool:
        if _IGNORABLE.match(character):
            return False
        if self._in_bytes or _is_a_sign(character):
            return self._tokenizer.source.lacks(character)
        return bool(check_spelling([character], self._tokenizer, target=False).lost)
