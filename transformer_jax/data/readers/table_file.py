"""A file of pairs with the user's settings for it, as each format's reader gets it."""

import dataclasses
import importlib
from collections.abc import Sequence
from types import ModuleType

from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath
from transformer_jax.progress import log

Place = int | str | None  # A line number, words such as "row 3", or the whole file.


@dataclasses.dataclass(frozen=True)
class TableFile:
    """
    Attributes:
        key: The config's name for this file, under which messages name the fix.
        assumed_header: Set only for a run that resumes, whose fingerprint shows whether its text was read rightly. No
            doubt is then raised, and this says whether an unclear first row is the header.
    """

    path: AnyPath
    columns: Sequence[str | int] | None = None
    separator: str | None = None
    header: bool | None = None
    quoted: bool | None = None
    key: str = "data.train"
    sheet: str | None = None
    languages: tuple[str | None, str | None] = (None, None)
    assumed_header: bool | None = None
    _warned: set[str] = dataclasses.field(default_factory=set, init=False, repr=False, compare=False)

    def fault(self, place: Place, problem: str) -> InputError:
        where = "" if place is None else f", line {place}" if isinstance(place, int) else f", {place}"
        return InputError(f"{self.path}{where}: {problem}")

    def doubt(self, place: Place, problem: str) -> None:
        """Refuses what could be read in two ways."""
        if self.assumed_header is None:
            raise self.fault(place, problem)

    def warn(self, place: Place, problem: str) -> None:
        """Once for each problem, however many rows have it and however often the file is read."""
        if problem not in self._warned:
            self._warned.add(problem)
            log.warning("%s", self.fault(place, problem))

    def library(self, name: str) -> ModuleType:
        try:
            return importlib.import_module(name)
        except ImportError as error:
            raise self.fault(None, f'this format needs {name}: pip install "transformer-jax[formats]"') from error
