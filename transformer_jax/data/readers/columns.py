"""What all table formats share: the user's settings for a file, and choosing its source and target columns.

The fields of a JSON record and the languages of a translation memory count as columns too.
"""

import dataclasses
import importlib
import re
from collections.abc import Sequence
from types import ModuleType

from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath
from transformer_jax.progress import log

Location = int | str | None  # A line number, words such as "row 3", or None for the whole file.

SAMPLE_ROWS = 100  # The layout of a file is inferred from this many rows.
_USUAL_NAMES = (("source", "target"), ("src", "tgt"), ("src", "trg"))
_LANGUAGE = re.compile(r"[a-z]{2,3}([-_][a-z\d]+)*")
# After an underscore, only a region or a script counts. Otherwise `en` would match `en_notes`.
_SUBTAGS = re.compile(r"(-[A-Za-z\d]+|_([A-Z]{2}|[A-Z][a-z]{3}|\d{3}))+")
_MAX_LISTED = 12


class LayoutError(InputError):
    """It is unclear how to split a file into pairs. `problem` is the message without its advice on config keys."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}; {fix}")
        self.problem = problem


@dataclasses.dataclass(frozen=True)
class TableFile:
    """A file of pairs, with the settings that the config has for it under `key`. Messages use `key` to name a fix."""

    path: AnyPath
    columns: Sequence[str | int] | None = None
    separator: str | None = None
    header: bool | None = None
    quoted: bool | None = None
    key: str = "data.train"
    sheet: str | None = None
    languages: tuple[str | None, str | None] = (None, None)
    _warned: set[str] = dataclasses.field(default_factory=set, init=False, repr=False, compare=False)

    def error(self, location: Location, message: str) -> InputError:
        return InputError(self._located(location, message))

    def layout_error(self, location: Location, problem: str, fix: str) -> LayoutError:
        return LayoutError(self._located(location, problem), fix)

    def warn(self, location: Location, message: str) -> None:
        """Logs each message once, however many rows cause it and however often the file is read."""
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", self._located(location, message))

    def import_library(self, name: str) -> ModuleType:
        try:
            return importlib.import_module(name)
        except ImportError as error:
            raise self.error(None, f'this format needs {name}: pip install "transformer-jax[formats]"') from error

    def _located(self, location: Location, message: str) -> str:
        where = "" if location is None else f", line {location}" if isinstance(location, int) else f", {location}"
        return f"{self.path}{where}: {message}"


def choose_columns(
    file: TableFile, location: Location, columns: Sequence[str | int] | None, names: Sequence[str]
) -> list[int]:
    """The indices of `columns` in `names`. Without `columns`, it looks for the usual names, and may return nothing."""
    if columns:
        indices = [only_match(file, location, column, names) for column in columns]
        if indices[0] == indices[1]:
            raise file.error(location, f"{file.key}.columns selects {names[indices[0]]!r} twice; name two columns")
        return indices
    candidates = ([_exact_matches(name, names) for name in pair] for pair in _USUAL_NAMES)
    indices = [index for sides in candidates if all(sides) for side in sides for index in side]
    # Fields under different parents, such as `meta.source` and `target`, are seldom a pair.
    if len(indices) > 2 or len({names[index].rpartition(".")[0] for index in indices}) > 1:
        problem = f"it is unclear whether the pair is among {short_list([names[i] for i in sorted(set(indices))])}"
        raise file.layout_error(location, problem, f"choose two with {file.key}.columns")
    return indices


def order_by_language(file: TableFile, indices: list[int], names: Sequence[str]) -> list[int]:
    """For two columns that were chosen only by their order: puts one that is named after a language on its side."""
    if file.languages[0] == file.languages[1]:
        return indices
    for side, language in enumerate(file.languages):
        if language and (matches := matching_columns(language, names)) and indices[side] not in matches:
            if indices[1 - side] in matches and not file.languages[1 - side]:
                return indices[::-1]
            key, pair = f"{file.key}.{('source', 'target')[side]}_lang", short_list([names[i] for i in indices])
            problem = f"{key} is {language}, but the pair would be {pair}"
            raise file.layout_error(None, problem, f"choose two with {file.key}.columns")
    return indices


def matching_columns(column: str | int, names: Sequence[str]) -> list[int]:
    """The indices that a column number (counted from 1) or a name could mean.

    A name matches in any letter case. If no column has that name, it matches the end of a dotted path
    (`translation.en`), and after that the same language with a region or script (`en-US`).
    """
    if isinstance(column, int):
        return [column - 1] if 1 <= column <= len(names) else []
    wanted = fold(column)
    return (
        [index for index, name in enumerate(names) if fold(name) == wanted]
        or [index for index, name in enumerate(names) if fold(name).endswith(f".{wanted}")]
        or [index for index, name in enumerate(names) if _is_language_variant(name.strip().rpartition(".")[2], wanted)]
    )


def only_match(file: TableFile, location: Location, column: str | int, names: Sequence[str]) -> int:
    matches = matching_columns(column, names)
    if len(matches) != 1:
        among = short_list([names[index] for index in matches] or names) if any(names) else len(names)
        problem = f"matches {len(matches)} columns, {among}" if matches else f"is not one of the {among} columns"
        raise file.error(location, f"{file.key}.columns has {column!r}, which {problem}")
    return matches[0]


def fold(name: str) -> str:
    return name.strip().casefold()


def short_list(names: Sequence[str]) -> str:
    """Formats names for a message, which must stay short whatever the file holds."""
    return str([name.strip()[:40] for name in names[:_MAX_LISTED]] + ["..."] * (len(names) > _MAX_LISTED))


def _exact_matches(wanted: str, names: Sequence[str]) -> list[int]:
    """Excludes language variants: `src` is not a language, so it must not match `src-lang`."""
    return [index for index in matching_columns(wanted, names) if fold(names[index]).endswith(wanted)]


def _is_language_variant(name: str, language: str) -> bool:
    start, rest = name[: len(language)], name[len(language) :]
    has_same_start = fold(start).replace("_", "-") == language.replace("_", "-")
    return bool(has_same_start and _LANGUAGE.fullmatch(language) and (not rest or _SUBTAGS.fullmatch(rest)))
