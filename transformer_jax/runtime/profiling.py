"""Recording a profiler trace of a few train steps."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from transformer_jax.progress import log

_STEPS = 5


@contextlib.contextmanager
def profiler(folder: Path, first_step: int | None) -> Iterator[Callable[[int, Any], None]]:
    """Yields a function to call before each step, with the step number and the current train state."""
    with contextlib.ExitStack() as recording:

        def before_step(step: int, state: Any) -> None:
            if first_step is None or step not in (first_step, first_step + _STEPS):
                return
            jax.block_until_ready(state)  # Dispatch is asynchronous, so earlier steps may still be running.
            recording.close()
            if step == first_step:
                options = jax.profiler.ProfileOptions()
                options.python_tracer_level = 0
                recording.callback(log.info, "The profiler's trace is in %s", folder)
                recording.enter_context(
                    jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options)
                )

        yield before_step
