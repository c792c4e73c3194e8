"""Streaming lines from a file or a pipe, through a translator in chunks, and to a file or standard output."""

import contextlib
import fcntl
import functools
import hashlib
import itertools
import json
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from transformer_jax.cli.flags import LanguageOptions, SearchOptions
from transformer_jax.data.readers.compression import COMPRESSIONS, format_of
from transformer_jax.data.readers.tables import FORMATS
from transformer_jax.data.readers.text import decode_lines, encode_lines, read_lines
from transformer_jax.errors import InputError
from transformer_jax.files import is_stream, require_local, staged
from transformer_jax.inference.text.words import word_spans
from transformer_jax.progress import log, progress_bar

if TYPE_CHECKING:
    from transformer_jax.inference.translator import Translation, Translator

Item = TypeVar("Item")

DOCUMENT_FORMATS = {
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    **dict.fromkeys((".md", ".markdown"), "markdown"),
    **dict.fromkeys((".srt", ".vtt"), "subtitles"),
}
# This omits .pl, .ml, .ts and .sh, which are also language codes in the names of corpus files.
_UNSUPPORTED_FORMATS = (
    ".po", ".pot", ".xml", ".yaml", ".yml", ".toml", ".ini", ".properties", ".strings", ".resx", ".arb", ".ftl", ".ass",
    ".ssa", ".sbv", ".ttml", ".tex", ".rst", ".adoc", ".rtf", ".eml", ".ipynb", ".pdf", ".doc", ".docx", ".odt",
    ".pptx", ".epub", ".svg", ".mdx",
)  # fmt: skip
STANDARD_OUTPUT = ("-", "/dev/stdout", "/dev/fd/1")
_CHUNK_LINES = 2048  # Per device.
_IDLE_SECONDS = 0.05
_MIN_PARAGRAPH_WORDS = 10
_END = object()


# Input.


def input_format(path: Path | None, supported: Mapping[str, str], fix: str) -> str:
    """The format that the file's extension implies. A format that reading line by line would destroy is refused."""
    extension = format_of(path) if path and str(path) != "-" else ""
    if extension not in supported and extension in (*FORMATS, *DOCUMENT_FORMATS, *_UNSUPPORTED_FORMATS):
        raise InputError(f"{path} is a {extension} file, and reading it as one text per line would break it; {fix}")
    return supported.get(extension, "text")


def input_lines(path: Path | None) -> tuple[Iterable[str], int | None]:
    """The lines of a file or of standard input, and their number, which is None for a stream."""
    if path is None or str(path) == "-":
        return decode_lines(sys.stdin.buffer, "standard input"), None
    # Reading a file once in advance gives the progress bar its total, and reports a bad line before any slow work.
    total = None if is_stream(path) else sum(1 for _ in read_lines(path))
    return read_lines(path), total


def refuse_paragraphs(lines: Iterable[str]) -> Iterator[str]:
    """Passes on the lines for a model such as a summarizer, which must not get an article one paragraph at a time."""
    previous, follows_blank_line = "", False
    for number, line in enumerate(lines, start=1):
        starts_paragraph = follows_blank_line and line.strip()
        if starts_paragraph and max(len(word_spans(previous)), len(word_spans(line))) > _MIN_PARAGRAPH_WORDS:
            raise InputError(
                f"line {number}: the input is in paragraphs, and the model takes whole texts; pass --format document "
                "if it is one text, or --format text if each line is one"
            )
        previous, follows_blank_line = (line, False) if line.strip() else (previous, bool(previous))
        yield line


def chunked(items: Iterable[Item], size: int, *, is_interactive: bool) -> Iterator[list[Item]]:
    """Groups items into lists of at most `size`, reading ahead in a thread.

    For interactive input, a shorter list is yielded as soon as the input pauses, so that its writer gets an answer.
    """
    buffer: queue.Queue = queue.Queue(size)

    def read() -> None:
        try:
            for item in items:
                buffer.put(item)
            buffer.put(_END)
        except Exception as error:
            buffer.put(error)

    threading.Thread(target=read, daemon=True).start()
    chunk: list[Item] = []
    while True:
        try:
            item = buffer.get(timeout=_IDLE_SECONDS if chunk and is_interactive else None)
        except queue.Empty:
            item = None
        if isinstance(item, Exception):
            raise item
        if item is not None and item is not _END:
            chunk.append(item)
        if chunk and (item is None or item is _END or len(chunk) == size):
            yield chunk
            chunk = []
        if item is _END:
            return


# Translation.


def translate_in_chunks(
    translator: "Translator",
    lines: Iterable[str],
    total: int | None,
    search: SearchOptions,
    languages: LanguageOptions,
    *,
    n_best: int | None = None,
    alignments: bool = False,
    output: Path | None = None,
    show_progress: bool = True,
) -> Iterator[list[str]]:
    """Yields the output lines of each chunk: the best translations, or JSON if `n_best` or `alignments` is set.

    If there are several chunks, a journal beside `output` lets a killed command resume.
    """
    arguments, first_line = dict[str, Any](search.arguments(), **vars(languages), alignments=alignments), 1
    translator.n_best([], n_best or 1, **arguments)  # Refuses bad options without waiting for input.
    pairs = zip(lines, itertools.repeat("")) if search.prefixes is None else _with_prefixes(lines, search.prefixes)

    def translate(chunk: list[tuple[str, str]], first_line: int) -> list[str]:
        sources, prefixes = zip(*chunk, strict=True)
        options: dict[str, Any] = arguments | ({"prefixes": prefixes} if search.prefixes else {})
        results = translator.n_best(sources, n_best or 1, first_line=first_line, **options)
        if n_best is None and not alignments:
            return [hypotheses[0].text for hypotheses in results]
        numbered = enumerate(results, first_line)
        return [as_json({"line": line, "hypotheses": [*map(json_fields, hypotheses)]}) for line, hypotheses in numbered]

    chunk_lines = _CHUNK_LINES * translator.device_count
    with contextlib.ExitStack() as stack:
        update, journal = stack.enter_context(progress_bar("Translating", total, shown=show_progress)), None
        if output and _is_regular_file(output) and total and total > chunk_lines:
            settings = {name: value for name, value in arguments.items() if name != "batch_size"}
            journal = stack.enter_context(journal_of(output, (translator.identity(), settings, n_best)))
        for chunk in chunked(pairs, chunk_lines, is_interactive=total is None):
            work = functools.partial(translate, chunk, first_line)
            yield journal.lines(first_line, chunk, work) if journal else work()
            first_line += len(chunk)
            update(first_line - 1)


def _with_prefixes(lines: Iterable[str], path: Path) -> Iterator[tuple[str, str]]:
    for line, prefix in itertools.zip_longest(lines, read_lines(path)):
        if line is None or prefix is None:
            raise InputError(f"{path} must have one line for each line of the input")
        yield line, prefix


class Journal:
    """The finished chunks of a `translate` command, as one line of JSON each.

    An entry has a hash of its input, its output and the settings, and is reused only if that hash still matches.
    """

    def __init__(self, file: BinaryIO, settings: Any) -> None:
        self._file, self._settings, self._is_replaying = file, _hash(settings), True

    def lines(self, first_line: int, chunk: Any, translate: Callable[[], list[str]]) -> list[str]:
        """The chunk's output lines, from the journal if they are there, and otherwise from `translate`."""
        if self._is_replaying:
            start, entry = self._file.tell(), self._read_entry()
            if entry.get("hash") == _hash([self._settings, first_line, chunk, entry.get("lines")]):
                return entry["lines"]
            if first_line > 1:
                log.info("Resuming from line %d, where an earlier run stopped", first_line)
            elif entry:
                log.info("Starting over, because the run that stopped had another input, model or options")
            self._is_replaying = False
            self._file.truncate(self._file.seek(start))
        lines = translate()
        entry = {"hash": _hash([self._settings, first_line, chunk, lines]), "lines": lines}
        self._file.write(json.dumps(entry).encode() + b"\n")
        self._file.flush()
        return lines

    def _read_entry(self) -> dict:
        """Empty at the end of the file, or if a kill or a power cut left the entry incomplete."""
        line = self._file.readline()
        with contextlib.suppress(ValueError):
            if line.endswith(b"\n") and isinstance(entry := json.loads(line), dict):
                return entry
        return {}


@contextlib.contextmanager
def journal_of(output: Path, settings: Any) -> Iterator[Journal | None]:
    """Yields None if another command holds the journal, or the file system has no locks. Removes it on success."""
    path = output.with_name(f".{output.name}.journal")
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink():  # The link's target would be truncated.
        path.unlink()
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "rb+") as file:  # noqa: PTH123
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            log.warning("cannot lock %s (%s), so this command cannot resume if it is stopped", path, error.strerror)
            journal = None
        else:
            journal = Journal(file, settings)
        yield journal
        if journal:
            path.unlink(missing_ok=True)


def _hash(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


# Output.


def json_fields(translation: "Translation") -> dict:
    fields = {name: value for name, value in vars(translation).items() if value is not None}
    return fields | {"log_probability": translation.log_probability}


def as_json(fields: dict) -> str:
    return json.dumps(fields, ensure_ascii=False)


@contextlib.contextmanager
def line_writer(path: Path | None, *inputs: Path | None) -> Iterator[Callable[[Iterable[str]], Any]]:
    """Yields a function that writes lines. A file is replaced atomically at the end; a stream is flushed each time."""
    if path:
        require_local(path, "--output")
    if path and path.is_file() and any(other and other.exists() and path.samefile(other) for other in inputs):
        raise InputError(f"--output would replace an input, {path}")
    with contextlib.ExitStack() as stack:
        file: Any = sys.stdout.buffer
        if path and str(path) not in STANDARD_OUTPUT:
            try:
                draft = stack.enter_context(staged(path, follow_link=True)) if _is_regular_file(path) else path
                file = stack.enter_context(draft.open("wb"))
            except OSError as error:
                raise InputError(f"cannot write {path}: {error.strerror}") from error
            if compress := COMPRESSIONS.get(path.suffix.lower()):
                file = stack.enter_context(compress(file, "wb"))
        yield lambda lines: (file.write(encode_lines(lines)), file.flush())


def _is_regular_file(path: Path) -> bool:
    """True for a path that does not exist yet, and false for a device or a pipe."""
    return str(path) not in STANDARD_OUTPUT and (path.is_file() or not path.exists())
