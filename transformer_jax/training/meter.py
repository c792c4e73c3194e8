"""Watching the updates without holding the devices up."""

import dataclasses
import math
import time
from typing import Any

import jax

from transformer_jax.model.config import TransformerConfig
from transformer_jax.tasks.flops import training_flops


@dataclasses.dataclass
class _Window:
    """Sums since the last record."""

    started: float = dataclasses.field(default_factory=time.perf_counter)
    source_tokens: int = 0
    target_tokens: int = 0
    counted_tokens: int = 0
    loss: float = 0.0
    gradient_norm: float = math.nan


class Meter:
    """Sums the steps' metrics into records. Pauses for validation and saving do not count as training time."""

    def __init__(self, config: TransformerConfig, peak_flops: float | None) -> None:
        self._config, self._peak_flops, self._window = config, peak_flops, _Window()

    def add(self, metrics: dict[str, jax.Array], source_tokens: int, target_tokens: int) -> bool:
        """Waits for the step that gave `metrics`. Returns whether its update was skipped."""
        values, window = jax.device_get(metrics), self._window
        window.source_tokens += source_tokens
        window.target_tokens += target_tokens
        if not values["skipped"]:
            window.counted_tokens += target_tokens
            window.loss += float(values["loss"]) * target_tokens
            window.gradient_norm = float(values["gradient_norm"])
        return bool(values["skipped"])

    def discount(self, seconds: float) -> None:
        self._window.started += seconds

    def record(self) -> dict[str, Any]:
        window, self._window = self._window, _Window()
        seconds = self._window.started - window.started
        flops = training_flops(self._config, window.source_tokens, window.target_tokens) / seconds
        return {
            "loss": window.loss / window.counted_tokens if window.counted_tokens else math.nan,
            "gradient_norm": window.gradient_norm,
            "tokens_per_second": window.target_tokens / seconds,
            "tflops": flops / 1e12,
            **({"flops_share": flops / self._peak_flops} if self._peak_flops else {}),
        }
