"""`check`."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Argument

from transformer_jax.cli.flags import settings_from
from transformer_jax.errors import InputError
from transformer_jax.files import is_remote, local_or_remote
from transformer_jax.findings import Finding
from transformer_jax.progress import log


def check(
    arguments: Annotated[
        list[str],
        Argument(metavar="[CONFIG] [KEY=VALUE]... | MODEL", help="What `train` takes, or what `translate` takes."),
    ],
) -> None:
    """Report on a config before a long run, or verify a model."""
    if len(arguments) == 1 and _names_a_model(arguments[0]):
        from transformer_jax.diagnostics.verification import verify

        if problems := _show(verify(arguments[0]), "FAILED"):
            raise InputError(f"{arguments[0]}: {problems[0]}")
    else:
        from transformer_jax.cli.process import tune_for_training
        from transformer_jax.config.loading import validated
        from transformer_jax.diagnostics.preflight import preflight

        tune_for_training()
        log.setLevel(logging.WARNING)  # The report says all that the messages of `train` would.
        problems = _show(preflight(validated(settings_from(arguments))), "warning")
    print(f"{len(problems)} warning(s)" if problems else "No problem found")


def _names_a_model(argument: str) -> bool:
    if "=" in argument and not is_remote(argument):  # A setting, whose value may be a URL.
        return Path(argument).expanduser().is_dir()
    path = local_or_remote(argument)
    return path.is_dir() or not (path.is_file() or path.suffix in (".yaml", ".yml"))


def _show(findings: Iterable[Finding], label: str) -> list[str]:
    problems = []
    for topic, text, problem in findings:
        print(f"{topic}: {text}", flush=True)
        if problem:
            print(f"  {label}: {problem}")
            problems.append(problem)
    return problems
