"""Lines through a translator in chunks, and out to a file or a stream."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformer_jax.cli.options import SearchOptions
from transformer_jax.data.readers.text import encode_lines, read_lines, through_compression
from transformer_jax.errors import InputError
from transformer_jax.files import staged
from transformer_jax.inference.stream import chunks_as_they_come
from transformer_jax.progress import progress_bar

if TYPE_CHECKING:
    from transformer_jax.inference.translator import Translation, Translator

_CHUNK_LINES = 2048


def in_chunks(
    translator: "Translator",
    lines: Iterable[str],
    total: int | None,
    search: SearchOptions,
    n_best: int = 1,
    shown: bool = True,
) -> Iterator[tuple[int, list[list["Translation"]]]]:
    """Each chunk's first line number and its translations. With no `total`, lines are answered as they come."""
    arguments, first = search.arguments(), 1
    translator.n_best([], n_best, **arguments)  # Refuses bad options before any input is waited for.
    pairs = zip(lines, itertools.repeat("")) if search.prefixes is None else _with_prefixes(lines, search.prefixes)
    with progress_bar("Translating", total, shown=shown) as update:
        for chunk in chunks_as_they_come(pairs, _CHUNK_LINES, patience=0.05 if total is None else None):
            sentences, prefixes = zip(*chunk, strict=True)
            prefixes = prefixes if search.prefixes else None  # type: ignore[assignment]
            yield (first, translator.n_best(sentences, n_best, prefixes=prefixes, first_line=first, **arguments))
            first += len(chunk)
            update(first - 1)


def _with_prefixes(lines: Iterable[str], path: Path) -> Iterator[tuple[str, str]]:
    for line, prefix in itertools.zip_longest(lines, read_lines(path)):
        if line is None or prefix is None:
            raise InputError(f"{path} must have one line for each line of the input")
        yield line, prefix


@contextlib.contextmanager
def line_writer(path: Path | None, *inputs: Path | None) -> Iterator[Callable[[Iterable[str]], Any]]:
    """A file replaces the old one only once it is whole. Anything else gets each chunk at once."""
    if path and path.is_file() and any(other and other.exists() and path.samefile(other) for other in inputs):
        raise InputError(f"--output would replace an input, {path}")
    with contextlib.ExitStack() as stack:
        file: Any = sys.stdout.buffer
        if path and str(path) not in ("-", "/dev/stdout", "/dev/fd/1"):
            try:
                is_device = path.exists() and not path.is_file()
                file = stack.enter_context((path if is_device else stack.enter_context(staged(path))).open("wb"))
            except OSError as error:
                raise InputError(f"cannot write {path}: {error.strerror}") from error
            file = stack.enter_context(through_compression(file, path, "wb"))
        yield lambda lines: (file.write(encode_lines(lines)), file.flush())
