"""When to save a checkpoint."""

import time

from jax.sharding import Mesh

from transformer_jax.config.schema import Checkpointing
from transformer_jax.runtime import hosts

_DEFAULT_STEPS_PER_CHECKPOINT = 1000


class SaveTimer:
    """Says when a checkpoint is due, by steps or by time. Hosts' clocks differ, so all must make the same calls."""

    def __init__(self, settings: Checkpointing, mesh: Mesh) -> None:
        self._minutes = settings.every_minutes
        self._steps = settings.every_steps or (None if self._minutes else _DEFAULT_STEPS_PER_CHECKPOINT)
        self._global_max, self._interval = hosts.delayed_global_max(mesh), 0
        self.restart()

    def restart(self) -> None:
        """Call it after every save, whatever its reason."""
        self._started, self._interval = time.monotonic(), self._interval + 1

    def is_due(self, step: int) -> bool:
        if self._minutes:
            has_elapsed = time.monotonic() - self._started >= 60 * self._minutes
            # The hosts' answer arrives a step late. It carries the interval's number, so it is ignored after a save.
            if self._global_max(self._interval * has_elapsed) == self._interval:
                return True
        return self._steps is not None and step % self._steps == 0
