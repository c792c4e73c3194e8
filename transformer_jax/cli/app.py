"""The commands, and how their failures reach the user."""

import functools
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

import transformer_jax
from transformer_jax.cli import check, convert, download, generate, process, serve, train, transcribe, translate
from transformer_jax.cli.flags import with_plugins
from transformer_jax.errors import InputError
from transformer_jax.progress import console, log

_MAX_REMEMBERED_WARNINGS = 1000

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    *(train.train, check.check, translate.translate, translate.evaluate, translate.score, translate.attention),
    *(transcribe.transcribe, generate.generate, serve.serve),
    *(convert.average, convert.import_, convert.export, download.download),
):
    app.command(command.__name__.rstrip("_"))(with_plugins(command))


@app.callback(invoke_without_command=True)
def _start(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Train and run encoder-decoder Transformers in JAX."""
    if version:
        print(f"transformer-jax {transformer_jax.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        console.print(level + " ".join(record.getMessage().splitlines()))


def _warn(text: str) -> None:
    if not process.drop_unreadable_cache_entry(text):
        log.warning("%s", text)


def run(arguments: Sequence[str]) -> int:
    """Runs one command and returns its exit status: 2 for bad input, and 1 for a failure of the system."""
    log.handlers, log.propagate = [_ConsoleHandler()], False
    log.setLevel(logging.INFO)
    # Orbax's threads log a traceback for each failure that they also raise.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    # A long input is translated in chunks, and each chunk would repeat the warnings about the options.
    warn_once = functools.lru_cache(_MAX_REMEMBERED_WARNINGS)(_warn)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: warn_once(str(message))
        try:
            return app(list(arguments), prog_name="transformer-jax", standalone_mode=False) or 0
        except InputError as error:
            log.error("%s", error)
            return 2
        except typer.TyperException as error:
            log.error("%s (see --help)", " ".join(error.format_message().split()))
            return 2
        except OSError as error:
            log.error("%s", error)
            return 1


def main(arguments: Sequence[str] | None = None) -> None:
    process.tune_process()
    status = run(sys.argv[1:] if arguments is None else arguments)
    if status in (1, 2):
        # An orderly exit would wait for a thread that reads a pipe, or for processes that wait for this one.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)
