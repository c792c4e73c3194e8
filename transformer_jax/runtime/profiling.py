"""Recording a profiler trace of a few updates."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from transformer_jax.progress import log

_STEPS = 5


@contextlib.contextmanager
def profiler(folder: Path, first_step: int | None) -> Iterator[Callable[[int, Any], None]]:
    """Yields a function to call before each update, with its number and the state that it starts from."""
    with contextlib.ExitStack() as recording:

        def before_update(step: int, state: Any) -> None:
            if first_step is None or step not in (first_step, first_step + _STEPS):
                return
            jax.block_until_ready(state)  # The devices run behind the host.
            recording.close()
            if step == first_step:
                options = jax.profiler.ProfileOptions()
                options.python_tracer_level = 0
                recording.callback(log.info, "The profiler's trace is in %s", folder)
                recording.enter_context(
                    jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options)
                )

        yield before_update
