"""Which row of a table, if any, names its columns. A row that could be a header or a pair is refused."""

import re
from collections.abc import Sequence

from transformer_jax.data.readers.columns import USUAL_NAMES, folded, listed, matches
from transformer_jax.data.readers.table_file import TableFile

Row = tuple[int, list[str]]  # A line number, and the cells.

_TITLE_ROWS = 10
_COULD_BE_A_NAME = re.compile(r"\w+([ -]\w+)?( \(\w+\))?")
_CODE = re.compile(r"[a-z]{2}([-_][a-z]{2,4})?")
# With no names in `columns`, a header needs one of the first words, and the others confirm it.
_KEY_WORDS = frozenset("source target src tgt trg text sentence translation input english en".split())  # noqa: SIM905
_KNOWN_WORDS = _KEY_WORDS | frozenset(
    """output original translated reference id sentences translations texts afrikaans albanian amharic arabic armenian
    basque belarusian bengali bosnian breton bulgarian burmese cantonese catalan chinese croatian czech danish dutch
    esperanto estonian farsi filipino finnish french galician georgian german greek gujarati hausa hebrew hindi
    hungarian icelandic igbo indonesian irish italian japanese kannada kazakh khmer korean kurdish lao latin latvian
    lithuanian macedonian malay malayalam maltese mandarin marathi mongolian nepali norwegian pashto persian polish
    portuguese punjabi romanian russian serbian sinhala slovak slovenian somali spanish swahili swedish tagalog tamil
    telugu thai turkish ukrainian urdu uzbek vietnamese welsh xhosa yoruba zulu deutsch español français italiano
    português""".split()  # noqa: SIM905
)
_FILLERS = frozenset("language lang phrase phrases word words term terms segment".split())  # noqa: SIM905
_OF_SOURCES, _OF_TARGETS = re.compile("source|src|input|origin"), re.compile("target|tgt|trg|output|translat|referen")


def find_header(file: TableFile, sample: Sequence[Row]) -> int | None:
    """Its place among the rows. Those above it are a title."""
    if place := _header_place(file, sample):
        file.warn(sample[place][0], "this is the header, and the rows above it are skipped as a title")
    return place


def _header_place(file: TableFile, sample: Sequence[Row]) -> int | None:
    first = next((place for place, (_, cells) in enumerate(sample) if len(filled(cells)) > 1), 0)
    if named := [column for column in file.columns or () if isinstance(column, str)]:
        rows = (place for place, (_, cells) in enumerate(sample) if all(matches(name, cells) for name in named))
        if file.header is False:
            file.warn(None, f"{file.key}.header=false has no effect, for {file.key}.columns has names")
        return next(rows, first)
    if file.header is False:
        return None
    line, cells = sample[first]
    for later, others in sample[first + 1 : first + _TITLE_ROWS]:
        if _is_surely_header(others) and sorted(map(folded, others)) != sorted(map(folded, cells)):
            raise file.fault(
                later,
                f"{listed(others)} may be a header under a title; if so, put two of its names in {file.key}.columns, "
                f"and if not, set {file.key}.header=false",
            )
    if file.header or _is_surely_header(cells):
        return first
    if not _could_be_names(cells):
        return None
    body = [others for _, others in sample[first + 1 :]]
    # One name such as `English` is a sign above sentences, but in a list of words it is a word.
    if _has_key_word(cells) and any(map(_is_known, cells)) and 2 * sum(map(_could_be_names, body)) < len(body):
        file.warn(line, f"{listed(cells)} is taken for the header; set {file.key}.header to true or false")
        return first
    raise file.fault(line, f"{listed(cells)} may be a header or a pair; set {file.key}.header to true or false")


def looks_reversed(first: str, second: str) -> bool:
    """Whether two columns' names say that the target comes first, as `target_text` and `source_text` do."""

    def role(name: str) -> int:
        return bool(_OF_TARGETS.search(folded(name))) - bool(_OF_SOURCES.search(folded(name)))

    return role(first) > role(second)


def filled(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _is_surely_header(cells: Sequence[str]) -> bool:
    names = set(map(folded, cells))
    codes = {name for name in names if _CODE.fullmatch(name)}
    known = {name for name in names if _is_known(name)} | (codes if _has_key_word(list(codes)) else set())
    return any(set(pair) <= names for pair in USUAL_NAMES) or (len(known) > 1 and _has_key_word(list(known)))


def _is_known(cell: str) -> bool:
    """`English`, `Source text` and `my_translation` are names, and `En France` and `The text` are not."""
    name = re.sub(r" \(\w+\)$", "", folded(cell))
    words = set(re.split(r"[ _/-]|\.(?=\w)", name)) - _FILLERS
    is_identifier = re.fullmatch(r"\w+([._]\w+)+", name)
    return bool(words & _KNOWN_WORDS and (words <= _KNOWN_WORDS or is_identifier))


def _has_key_word(cells: Sequence[str]) -> bool:
    return not _KEY_WORDS.isdisjoint(re.split(r"[\W_]", folded(" ".join(cells))))


def _could_be_names(cells: Sequence[str]) -> bool:
    names = filled(cells)
    return len(names) > 1 and all(_COULD_BE_A_NAME.fullmatch(name.strip()) for name in names)
