"""Lines in, through a translator in chunks, and out to a file or a stream."""

import contextlib
import functools
import itertools
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformer_jax.cli.journal import journal_of
from transformer_jax.cli.options import LanguageOptions, SearchOptions
from transformer_jax.data.readers.archives import COMPRESSIONS, format_of
from transformer_jax.data.readers.tables import FORMATS
from transformer_jax.data.readers.text import decode_lines, encode_lines, read_lines
from transformer_jax.errors import InputError
from transformer_jax.files import is_stream, require_local, staged
from transformer_jax.inference.stream import chunks_as_they_come
from transformer_jax.inference.text.words import word_spans
from transformer_jax.progress import progress_bar

if TYPE_CHECKING:
    from transformer_jax.inference.translator import Translation, Translator

_CHUNK_LINES = 2048  # For each device.
_FEWEST_WORDS_IN_A_PARAGRAPH = 10
DOCUMENTS = {
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    **dict.fromkeys((".md", ".markdown"), "markdown"),
    **dict.fromkeys((".srt", ".vtt"), "subtitles"),
}
# Not .pl, .ml, .ts or .sh, which also name the languages of a corpus.
_OTHER_FORMATS = (
    ".po", ".pot", ".xml", ".yaml", ".yml", ".toml", ".ini", ".properties", ".strings", ".resx", ".arb", ".ftl", ".ass",
    ".ssa", ".sbv", ".ttml", ".tex", ".rst", ".adoc", ".rtf", ".eml", ".ipynb", ".pdf", ".doc", ".docx", ".odt",
    ".pptx", ".epub", ".svg", ".mdx",
)  # fmt: skip
_STANDARD_OUTPUT = ("-", "/dev/stdout", "/dev/fd/1")


def input_format(path: Path | None, offered: Mapping[str, str], fix: str) -> str:
    """By the file's extension. A file with a structure that would be destroyed is refused."""
    ending = format_of(path) if path and str(path) != "-" else ""
    if ending not in offered and (ending in FORMATS or ending in DOCUMENTS or ending in _OTHER_FORMATS):
        raise InputError(f"{path} is a {ending} file, and reading it as one text a line would break it; {fix}")
    return offered.get(ending, "text")


def without_paragraphs(lines: Iterable[str]) -> Iterator[str]:
    """For a whole-text model, which would take each paragraph of an article for a text of its own."""
    last, is_apart = "", False
    for number, line in enumerate(lines, start=1):
        if (
            is_apart
            and line.strip()
            and max(len(word_spans(last)), len(word_spans(line))) > _FEWEST_WORDS_IN_A_PARAGRAPH
        ):
            raise InputError(
                f"line {number}: the input is in paragraphs, and the model takes whole texts; pass --format document "
                "if it is one text, or --format text if each line is one"
            )
        last, is_apart = (line, False) if line.strip() else (last, bool(last))
        yield line


def input_lines(path: Path | None) -> tuple[Iterable[str], int | None]:
    """The lines of a file or of standard input, and their number unless they come as a stream."""
    if path is None or str(path) == "-":
        return decode_lines(sys.stdin.buffer, "standard input"), None
    # A file is read through first, for the bar's total and so that a bad line shows before the slow work.
    total = None if is_stream(path) else sum(1 for _ in read_lines(path))
    return read_lines(path), total


def translated_lines(
    translator: "Translator",
    lines: Iterable[str],
    total: int | None,
    search: SearchOptions,
    languages: LanguageOptions,
    *,
    n_best: int | None = None,
    output: Path | None = None,
    shown: bool = True,
    alignments: bool = False,
) -> Iterator[list[str]]:
    """Each chunk's best texts, or JSON for `n_best` or `alignments`. With no `total`, each is answered at once.

    With an `output`, a run of several chunks keeps a journal beside it until the iterator ends.
    """
    arguments, first = dict[str, Any](search.arguments(), **vars(languages), alignments=alignments), 1
    translator.n_best([], n_best or 1, **arguments)  # Refuses bad options before any input is waited for.
    pairs = zip(lines, itertools.repeat("")) if search.prefixes is None else _with_prefixes(lines, search.prefixes)

    def translate(chunk: list[tuple[str, str]], first: int) -> list[str]:
        sentences, prefixes = zip(*chunk, strict=True)
        own: dict[str, Any] = arguments | ({"prefixes": prefixes} if search.prefixes else {})
        results = translator.n_best(sentences, n_best or 1, first_line=first, **own)
        if n_best is None and not alignments:
            return [found[0].text for found in results]
        return [as_json({"line": n, "hypotheses": [*map(entry, found)]}) for n, found in enumerate(results, first)]

    chunk_lines = _CHUNK_LINES * translator.device_count
    with contextlib.ExitStack() as stack:
        update, journal = stack.enter_context(progress_bar("Translating", total, shown=shown)), None
        if output and _is_file(output) and total and total > chunk_lines:
            settings = {name: value for name, value in arguments.items() if name != "batch_size"}
            journal = stack.enter_context(journal_of(output, (translator.identity(), settings, n_best)))
        for chunk in chunks_as_they_come(pairs, chunk_lines, patience=0.05 if total is None else None):
            work = functools.partial(translate, chunk, first)
            yield journal.lines(first, chunk, work) if journal else work()
            first += len(chunk)
            update(first - 1)


def entry(translation: "Translation") -> dict:
    fields = {name: value for name, value in vars(translation).items() if value is not None}
    return fields | {"log_probability": translation.log_probability}


def as_json(record: dict) -> str:
    return json.dumps(record, ensure_ascii=False)


def _with_prefixes(lines: Iterable[str], path: Path) -> Iterator[tuple[str, str]]:
    for line, prefix in itertools.zip_longest(lines, read_lines(path)):
        if line is None or prefix is None:
            raise InputError(f"{path} must have one line for each line of the input")
        yield line, prefix


@contextlib.contextmanager
def line_writer(path: Path | None, *inputs: Path | None) -> Iterator[Callable[[Iterable[str]], Any]]:
    """A file replaces the old one only once it is whole. Anything else gets each chunk at once."""
    if path:
        require_local(path, "--output")
    if path and path.is_file() and any(other and other.exists() and path.samefile(other) for other in inputs):
        raise InputError(f"--output would replace an input, {path}")
    with contextlib.ExitStack() as stack:
        file: Any = sys.stdout.buffer
        if path and str(path) not in _STANDARD_OUTPUT:
            try:
                draft = stack.enter_context(staged(path, follow_link=True)) if _is_file(path) else path
                file = stack.enter_context(draft.open("wb"))
            except OSError as error:
                raise InputError(f"cannot write {path}: {error.strerror}") from error
            if compress := COMPRESSIONS.get(path.suffix.lower()):
                file = stack.enter_context(compress(file, "wb"))
        yield lambda lines: (file.write(encode_lines(lines)), file.flush())


def _is_file(path: Path) -> bool:
    """Or will be one: not a device or a pipe."""
    return str(path) not in _STANDARD_OUTPUT and (path.is_file() or not path.exists())
