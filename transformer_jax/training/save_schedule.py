"""When a run saves a checkpoint: by steps or by time."""

import time

from jax.sharding import Mesh

from transformer_jax.config.schema import Checkpointing
from transformer_jax.runtime import hosts

_DEFAULT_STEPS = 1000


class SaveSchedule:
    """Hosts' clocks differ, so they agree on the step. All must make the same calls."""

    def __init__(self, settings: Checkpointing, mesh: Mesh) -> None:
        self._minutes = settings.every_minutes
        self._steps = settings.every_steps or (None if self._minutes else _DEFAULT_STEPS)
        self._agreed, self._interval = hosts.delayed_maximum(mesh), 0
        self.restart()

    def restart(self) -> None:
        """After a save, for whatever reason."""
        self._started, self._interval = time.monotonic(), self._interval + 1

    def is_due(self, step: int) -> bool:
        if self._minutes:
            has_elapsed = time.monotonic() - self._started >= 60 * self._minutes
            # The answer comes a step late, so it names its interval, which a save may have ended meanwhile.
            if self._agreed(self._interval * has_elapsed) == self._interval:
                return True
        return self._steps is not None and step % self._steps == 0
