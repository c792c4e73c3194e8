"""Where words begin and end, in any script."""

import unicodedata

import regex

Span = tuple[int, int]  # The start and end of some characters.

# These scripts put no spaces between words, so a word may begin at any of their characters.
_UNSPACED_SCRIPTS = r"[\p{Han}\p{Hiragana}\p{Bopomofo}\p{Yi}\p{Line_Break=Complex_Context}]"
_KATAKANA = r"[\p{Katakana}ー]"
LETTER = rf"[\w--{_UNSPACED_SCRIPTS}--{_KATAKANA}]"
_JOINED = r"[\p{Mark}\p{Join_Control}]"
# A mark belongs to the character before it. As in Unicode's rules, a run of katakana is one word.
WORD = regex.compile(rf"(?:{LETTER}{_JOINED}*)+|(?:{_KATAKANA}{_JOINED}*)+|(?=\S)\X", regex.V1)
_INSIDE_A_WORD = regex.compile(rf"(?<={LETTER}{_JOINED}*){LETTER}", regex.V1)
UNSPACED_OR_ITS_PUNCTUATION = rf"[{_UNSPACED_SCRIPTS}{_KATAKANA}\u3001-\u303f\uff01-\uff65]"
_UNSPACED_CHARACTER = regex.compile(UNSPACED_OR_ITS_PUNCTUATION, regex.V1)
_SPACE_BESIDE_UNSPACED = regex.compile(
    rf"(?<={UNSPACED_OR_ITS_PUNCTUATION}) | (?={UNSPACED_OR_ITS_PUNCTUATION})", regex.V1
)
_INVISIBLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}--\p{Join_Control}]", regex.V1)
_OTHER_WIDTH = regex.compile("[\uff00-\uffef]+")
_PLAIN = str.maketrans({"\u2019": "'", "\u2010": "-", "\u2011": "-", "\u200b": " "})


def words_of(text: str) -> tuple[str, ...]:
    """A punctuation mark, or a character of an unspaced script, is one word. Variant forms are normalized."""
    if not text.isascii():
        text = _INVISIBLE.sub("", text.translate(_PLAIN))
        text = unicodedata.normalize("NFC", _OTHER_WIDTH.sub(lambda run: unicodedata.normalize("NFKC", run[0]), text))
    return tuple(WORD.findall(text))


def word_spans(text: str) -> list[Span]:
    return [match.span() for match in WORD.finditer(text)]


def without_case(words: tuple[str, ...]) -> tuple[str, ...]:
    """Folding leaves the dot of a Turkish capital I on the small i."""
    return tuple(word.casefold().replace("i\u0307", "i") for word in words)


def begins_a_word(part: str, text: str) -> bool:
    """Whether `text` has `part` at the start of a word, which may go on with an ending."""
    place = text.find(part)
    while place >= 0 and _INSIDE_A_WORD.match(text, place):
        place = text.find(part, place + 1)
    return place >= 0


def is_unspaced(character: str) -> bool:
    """Whether it belongs to a script without spaces between words, such as Chinese or Thai."""
    return bool(_UNSPACED_CHARACTER.match(character))


def spaces_in_unspaced_script(text: str) -> int:
    return len(_SPACE_BESIDE_UNSPACED.findall(text))
