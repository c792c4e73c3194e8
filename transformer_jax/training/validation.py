"""Scoring weights on the validation set."""

import functools
import itertools
from collections.abc import Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from transformer_jax import registry
from transformer_jax.checkpoints.description import Bundle
from transformer_jax.config.schema import RunConfig, Validation
from transformer_jax.errors import InputError
from transformer_jax.ops.products import true_precision
from transformer_jax.progress import log
from transformer_jax.runtime import hosts, sharding
from transformer_jax.runtime.gathering import gathered_on_use
from transformer_jax.runtime.mesh import traced_on
from transformer_jax.runtime.precision import with_precision, without_float16
from transformer_jax.tasks.feed import copied, iterate, place
from transformer_jax.tasks.loss import count, map_micro_batched, micro_batch_axes, next_token_loss, with_metrics
from transformer_jax.tasks.task import NamedSets, Report, Task, with_means
from transformer_jax.tasks.text import TextTask
from transformer_jax.training.state import Progress

MOST_OWN_BATCHES = 10_000
_MODES = {"loss": "min", "perplexity": "min", "bleu": "max", "chrf": "max"}


class Validator:
    """Works with the precision that `evaluate` takes, and without label smoothing."""

    def __init__(self, task: Task, bundle: Bundle, batches: Iterable, mesh: Mesh, settings: Validation) -> None:
        model = with_precision(bundle.model, settings.precision, jax.local_devices()[0])
        self.bundle, self._task, self._mesh = bundle._replace(model=model), task, mesh
        model = without_float16(model)  # For the loss alone, where an overflow would hide the best weights.
        named = batches if isinstance(batches, NamedSets) else {"": batches}
        self.sets = {name: _all(own) for name, own in named.items()}
        self.metric, self.mode = settings.metric, _mode(settings, self.sets)
        loss = functools.partial(task.loss, **registry.named_by(task.loss, label_smoothing=0.0, balance_weight=0.0))

        @jax.jit
        def sums(params: dict, batch: Any) -> tuple[dict, jax.Array]:
            axes = micro_batch_axes(batch)
            rows = map_micro_batched(lambda array: array.reshape(-1, *array.shape[axes + 1 :]), batch)
            with traced_on(mesh), true_precision(getattr(model, "dtype", jnp.float32)):
                weights = gathered_on_use(model, params, sharding.shardings(params, mesh))
                _, means = with_metrics(loss)(model, {"params": weights}, rows, None)
            return sharding.replicate(({name: mean * count(rows) for name, mean in means.items()}, count(rows)), mesh)

        self._sums = sums

    @property
    def needs_slow_scores(self) -> bool:
        return self.metric not in ("loss", *(f"{name}_loss" for name in self.sets))

    def __call__(self, variables: dict, *, slow: bool) -> Report:
        """With `slow`, the report has the scores that need a search too."""
        slow = slow or self.needs_slow_scores
        return self._task.validation_report(self.bundle._replace(variables=variables), self.losses(variables), slow)

    def losses(self, variables: dict) -> dict[str, float]:
        """The loss and its metrics, as means over each set's batches."""

        def means(batches: list) -> dict[str, float]:
            found = jax.device_get([self._sums(variables["params"], place(batch, self._mesh)) for batch in batches])
            total = sum(int(size) for _, size in found)
            return {name: sum(float(own[name]) for own, _ in found) / max(1, total) for name in found[0][0]}

        return with_means({name: means(batches) for name, batches in self.sets.items()})

    def score(self, report: Report) -> float:
        """Higher is better."""
        return report.record[f"valid_{self.metric}"] * (-1 if self.mode == "min" else 1)

    def require_the_metric(self, variables: dict) -> None:
        """Before the first step, and not after the first thousand."""
        batch = place(next(iter(self.sets.values()))[0], self._mesh)
        metrics = dict.fromkeys(self._sums.eval_shape(variables["params"], batch)[0], 0.0)
        names = [name.removeprefix("valid_") for name in with_means(dict.fromkeys(self.sets, metrics))]
        if self.metric not in names:
            names += self._task.score_names(self.bundle._replace(variables=variables))
        _require_among(names, self._task.config)


def check_settings(task: Task) -> None:
    """Refuses what it can before the slow start of a run. Only the model can tell the metrics of a user's own task."""
    sets = task.text_corpora.valid
    if sets and isinstance(task, TextTask) and task.loss is next_token_loss:
        _require_among([*task.names_of("loss"), *task.score_names(Bundle(None, {}, None))], task.config)
    _mode(task.config.validation, sets)


def resumed_progress(progress: Progress, stored_mode: str | None, config: RunConfig) -> Progress:
    """If `validation.mode` has changed, the best weights so far are the worst, and the others are gone."""
    if {stored_mode, config.validation.mode} != {"min", "max"}:
        return progress
    if progress.step >= config.training.max_steps:
        raise InputError(
            f"validation.mode was {stored_mode}, and a finished run cannot choose its model again; raise "
            "training.max_steps to choose among later validations, or load one of its checkpoints with --step"
        )
    log.info("validation.mode has changed, so the model is chosen among the validations after step %d", progress.step)
    return Progress(progress.step, progress.position, progress.skipped, overflowed=progress.overflowed)


def _mode(settings: Validation, sets: Iterable[str]) -> str:
    modes = _MODES | {f"{name}_{metric}": mode for name in sets for metric, mode in _MODES.items()}
    mode = modes.get(settings.metric, settings.mode)
    if mode is None:
        raise InputError(
            f"set validation.mode to min or max, to say whether a lower or a higher {settings.metric} is better"
        )
    if settings.mode not in (None, mode):
        raise InputError(f"validation.mode={settings.mode} would keep the worst {settings.metric}; leave it unset")
    return mode


def _require_among(names: Collection[str], config: RunConfig) -> None:
    if (metric := config.validation.metric) not in names:
        hint = "; validation does not run training.loss, so return the metric from the loss or the scores of a Task"
        raise InputError(
            f"validation.metric must be one of {', '.join(sorted(set(names)))}, not {metric!r}"
            + hint * bool(config.training.loss)
        )


def _all(batches: Iterable) -> list:
    found = (
        batches
        if isinstance(batches, list)
        else list(map(copied, itertools.islice(iterate(batches, "valid_batches"), MOST_OWN_BATCHES + 1)))
    )
    if not found or (found is not batches and len(found) > MOST_OWN_BATCHES):
        raise InputError(f"valid_batches must give at least one batch, and end within {MOST_OWN_BATCHES:,}")
    if len(set(hosts.from_each(len(found)))) > 1:
        raise InputError("the processes differ in their number of validation batches")
    return found
