"""The `transcribe` command, and what `evaluate` does with a table of clips."""

import collections
import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from transformer_jax.cli.flags import ModelPath, Precision, Step
from transformer_jax.cli.lines import STANDARD_OUTPUT, as_json, line_writer
from transformer_jax.errors import InputError
from transformer_jax.files import local_or_remote
from transformer_jax.progress import log

if TYPE_CHECKING:
    from transformer_jax.inference.speech.transcript import Transcript

_EXTENSIONS = {"text": ".txt", "srt": ".srt", "vtt": ".vtt", "json": ".json"}
_FORMATS = {extension: name for name, extension in _EXTENSIONS.items()} | {".jsonl": "json"}


def transcribe(
    model: ModelPath,
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Audio or video files.")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="A file, or a folder that gets a file for each recording. Default: stdout."),
    ] = None,
    format: Annotated[
        Literal["text", "srt", "vtt", "json"] | None,
        Option(help="text and json take a line for each recording. Default: by the output's extension, or text."),
    ] = None,
    language: Annotated[
        str | None, Option(help="The spoken language, as a code such as en. Default: the model's, or else detected.")
    ] = None,
    task: Annotated[
        Literal["transcribe", "translate"] | None, Option(help="translate writes English. Default: the model's task.")
    ] = None,
    prompt: Annotated[str | None, Option(help="Names and terms, spelled as the transcript should have them.")] = None,
    word_timestamps: Annotated[
        bool, Option("--word-timestamps", help="Add the words to JSON, or give each word a subtitle.")
    ] = False,
    beam_size: Annotated[int | None, Option(help="Hypotheses kept at each step; 1 is greedy search.")] = None,
    batch_size: Annotated[
        int | None, Option(help="Windows of 30 seconds decoded at once on each device. Default: as many as fit.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Keep what the model writes for silence, and in a loop.")] = False,
    step: Step = None,
    precision: Precision = "auto",
) -> None:
    """Write what is said in recordings of any length, as text, subtitles or JSON.

    A file that cannot be read is named, the others are still written, and the exit status is 2.
    """
    from transformer_jax.inference.transcriber import Transcriber

    output = None if str(output) in STANDARD_OUTPUT else output
    is_folder = bool(output and (output.is_dir() or not (output.suffix or output.exists())))
    chosen: Any = format or (None if is_folder or not output else _FORMATS.get(output.suffix.lower())) or "text"
    if word_timestamps and chosen == "text":
        raise InputError("--word-timestamps needs --format json, srt or vtt")
    if len(files) > 1 and chosen in ("srt", "vtt") and not is_folder:
        raise InputError("subtitles for several recordings need a folder as --output")
    targets = _files_in(output, files, _EXTENSIONS[chosen]) if output and is_folder else []
    if output and output.suffix.lower() not in _FORMATS and output.is_file():  # As in `-o *.mp3`.
        raise InputError(f"--output would replace {output}, which is not named like a transcript; remove it first")

    def lines(file: Path, transcript: "Transcript") -> list[str]:
        if chosen == "json":
            return [as_json({"file": str(file), **transcript.to_json(word_timestamps)})]
        return transcript.format(chosen, word_timestamps=word_timestamps).splitlines()

    refused = 0
    with contextlib.ExitStack() as stack:
        write = None if targets else stack.enter_context(line_writer(output, *files))
        results = Transcriber.load(model, step=step, precision=precision).stream(
            files,
            language=language,
            task=task,
            prompt=prompt,
            timestamps=chosen != "text",
            batch_size=batch_size,
            raw=raw,
            beam_size=beam_size,
        )
        for index, (file, result) in enumerate(zip(files, results, strict=True)):
            if isinstance(result, InputError):
                if len(files) == 1:
                    raise result
                log.error("%s", result)
                if (refused := refused + 1) == len(files):
                    raise InputError("none of the files could be read")
                if write:  # Its line keeps the other lines in step with the files.
                    write([as_json({"file": str(file), "error": str(result)}) if chosen == "json" else ""])
            elif write:
                write(lines(file, result))
            else:
                with line_writer(targets[index], *files) as write_one:
                    write_one(lines(file, result))
    if refused:
        raise InputError(f"{refused} of {len(files)} files could not be read; the others were transcribed")


def _files_in(folder: Path, recordings: Sequence[Path], extension: str) -> list[Path]:
    targets = [folder / (recording.stem + extension) for recording in recordings]
    [(name, count)] = collections.Counter(target.name.casefold() for target in targets).most_common(1)
    if count > 1:
        raise InputError(f"{count} recordings would be written to {folder / name}; rename them, or use several folders")
    return targets


def evaluate_clips(
    model: str, table: Path, output: Path | None, as_object: bool, loading: dict[str, Any], options: dict[str, Any]
) -> None:
    """Prints the word error rates on a table of `audio` and `text`. `options` are those of `Transcriber.stream`."""
    from transformer_jax.data.clips import COLUMNS, clips_of
    from transformer_jax.data.readers.tables import Table
    from transformer_jax.inference.speech.error_rate import word_error_rates
    from transformer_jax.inference.transcriber import Transcriber

    path = local_or_remote(table)
    try:
        rows = list(Table(path, COLUMNS, key="table"))
    except InputError as error:
        fix = "without --reference, --source must be a table of clips with the columns audio and text"
        raise InputError(f"{fix} ({error})") from error
    clips = clips_of(path, rows)
    with line_writer(output, table) if output else contextlib.nullcontext() as write:
        transcriber, transcripts = Transcriber.load(model, **loading), []
        for result in transcriber.stream([c.path for c in clips], timestamps=False, **options):
            if isinstance(result, InputError):
                raise result
            transcripts.append(result)
        outputs = [transcript.text for transcript in transcripts]
        if write:
            write(outputs)
    [(language, _)] = collections.Counter(transcript.language for transcript in transcripts).most_common(1)
    language = "en" if (options["task"] or transcriber.default_task) == "translate" else language
    report = word_error_rates(outputs, [clip.text for clip in clips], language)
    if as_object:
        print(json.dumps(report | {"clips": len(clips), "raw": bool(options.get("raw"))}))
    else:
        print(f"WER {report['wer']:.2f} ({report['wer_signature']})")
        print(f"Cased WER {report['cased_wer']:.2f} (without punctuation, and otherwise as written)")
        guards = "Scored with the guards against silence and loops; --raw scores the bare model"
        print("Scored the bare model" if options.get("raw") else guards)
