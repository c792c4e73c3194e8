"""Progress bars and messages, on standard error."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

log = logging.getLogger("transformer_jax")
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextlib.contextmanager
def progress_bar(title: str, total: int | None, done: int = 0, *, shown: bool = True) -> Iterator[Callable[..., None]]:
    """Yields `update(done, note="")`. The bar is drawn only on a terminal, and only if INFO messages are enabled."""
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False),
        progress.TimeElapsedColumn() if total is None else progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not (shown and console.is_terminal and log.isEnabledFor(logging.INFO)),
    )
    task = bar.add_task(title, total=total, completed=done, note="")
    with bar:
        yield lambda done, note="": bar.update(task, completed=done, note=note)
