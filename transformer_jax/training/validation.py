"""Scoring weights on the validation sets."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from transformer_jax import registry
from transformer_jax.checkpoints.description import Bundle
from transformer_jax.config.schema import METRIC_MODES, Mode
from transformer_jax.errors import InputError
from transformer_jax.model.base import Model
from transformer_jax.ops.matmul import true_precision
from transformer_jax.runtime import hosts, sharding
from transformer_jax.runtime.mesh import use_auto_mesh
from transformer_jax.runtime.precision import dtypes_of, with_precision, without_float16
from transformer_jax.tasks.task import Task, average_sets
from transformer_jax.tasks.teacher import gather_teacher_on_use
from transformer_jax.training.loader import copy_batch, iterate, place_batch
from transformer_jax.training.loss import Metrics, compute_loss, count, micro_batch, num_micro_batches, with_extra

_MAX_BATCHES = 10_000
_TITLES = {"bleu": "BLEU", "chrf": "chrF", "wer": "WER"}


@dataclasses.dataclass(frozen=True)
class Report:
    """One validation.

    Attributes:
        metrics: By name, each with the prefix `valid_`.
        samples: A few inputs, each with its output and its reference.
        has_scores: False if the task's slow scores were left out.
    """

    metrics: dict[str, Any]
    samples: Sequence[tuple[str, str, str]] = ()
    has_scores: bool = True


def format_metrics(metrics: Mapping[str, Any]) -> str:
    """As in "loss 1.561, BLEU 39.75"."""

    def one(name: str, value: float) -> str:
        set_name, _, metric = name.rpartition("_")
        return f"{set_name} {_TITLES[metric]} {value:.2f}".lstrip() if metric in _TITLES else f"{name} {value:.3f}"

    floats = {name.removeprefix("valid_"): value for name, value in metrics.items() if isinstance(value, float)}
    return ", ".join(itertools.starmap(one, floats.items()))


def metric_mode(task: Task) -> Mode:
    """Whether a lower or a higher `validation.metric` is better."""
    settings, declared = task.config.validation, task.metric_modes()
    mode = {**METRIC_MODES, **declared}.get(settings.metric, settings.mode)
    if mode is None:
        raise InputError(
            f"validation.metric must be one of {', '.join(sorted({'loss', *declared}))}, not {settings.metric!r}; "
            "for a metric of your loss or task, set validation.mode to min or max"
        )
    if settings.mode not in (None, mode):
        raise InputError(f"validation.mode={settings.mode} would keep the worst {settings.metric}; leave it unset")
    return mode


def read_sets(batches: Iterable | None) -> dict[str, list]:
    """The batches of each validation set, in memory. A single set has the name ""."""
    if batches is None:
        return {}
    is_named = isinstance(batches, Mapping) and all(isinstance(value, list | Iterator) for value in batches.values())
    sets = {}
    for name, of_set in batches.items() if is_named else [("", batches)]:  # type: ignore[attr-defined]
        limit = len(of_set) if isinstance(of_set, list) else _MAX_BATCHES
        sets[name] = [copy_batch(batch) for batch in itertools.islice(iterate(of_set, "valid_batches"), limit + 1)]
        if not 0 < len(sets[name]) <= limit:
            raise InputError(f"valid_batches must give at least one batch, and end within {_MAX_BATCHES:,}")
    sizes = hosts.all_gather([len(of_set) for of_set in sets.values()])
    if any(other != sizes[0] for other in sizes):
        raise InputError("the processes differ in their number of validation batches")
    return sets


class Validator:
    """Validates with the same precision as `evaluate`, and without dropout or label smoothing.

    The constructor rejects an unknown `validation.metric`, so that the mistake shows before training starts.
    """

    def __init__(
        self, task: Task, bundle: Bundle, sets: dict[str, list], mesh: Mesh, rules: sharding.Rules, teacher: Any
    ) -> None:
        settings = task.config.validation
        self.model: Model = with_precision(bundle.model, settings.precision, jax.local_devices()[0])
        self.metric, self.mode, self.sets = settings.metric, metric_mode(task), sets
        self._task, self._tokenizer, self._mesh, self._rules = task, bundle.tokenizer, mesh, rules
        self._teacher, self._sums = teacher, self._compile_sums(with_training_loss=False)

        variables = bundle.variables
        from_loss, from_scores = self._loss_metric_names(variables), set(task.metric_modes())
        if self.metric not in from_loss | from_scores and not task.slow_scores:
            from_scores |= self._scores(variables)[0].keys()
        if self.metric not in from_loss | from_scores and task.config.training.loss:
            self._sums = self._compile_sums(with_training_loss=True)
            from_loss = self._loss_metric_names(variables)
        if self.metric not in from_loss | from_scores and task.slow_scores:
            from_scores |= self._scores(variables)[0].keys()
        if self.metric not in from_loss | from_scores:
            names = ", ".join(sorted(from_loss | from_scores))
            raise InputError(f"validation.metric must be one of {names}, not {self.metric!r}")
        self.always_scores = not task.slow_scores or self.metric not in from_loss

    def __call__(self, variables: dict, step: int, micro_batch_size: int | None, *, is_last: bool) -> Report:
        metrics = self._with_derived(self.loss_metrics(variables, step, micro_batch_size, self.sets))
        scores, samples = self._scores(variables) if is_last or self.always_scores else ({}, ())
        named = {f"valid_{name}": value for name, value in (metrics | scores).items()}
        return Report(named, samples, has_scores=is_last or self.always_scores)

    def score(self, report: Report) -> float:
        """Higher is better."""
        return report.metrics[f"valid_{self.metric}"] * (-1 if self.mode == "min" else 1)

    def loss_metrics(
        self, variables: dict, step: int, micro_batch_size: int | None, sets: Mapping[str, list]
    ) -> dict[str, float]:
        """The loss and its metrics, as means over the batches of each set."""

        def means(batches: list) -> dict[str, float]:
            placed = (place_batch(batch, self._mesh, micro_batch_size) for batch in batches)
            results = jax.device_get(
                [self._sums(variables["params"], b, np.int32(step), self._teacher) for b in placed]
            )
            total = max(1, sum(int(size) for _, size in results))
            return {name: sum(float(sums[name]) for sums, _ in results) / total for name in results[0][0]}

        return average_sets({name: means(batches) for name, batches in sets.items()})

    def _compile_sums(self, with_training_loss: bool) -> Any:
        """A jitted function that gives each metric's sum over a batch, and the batch's number of tokens or rows."""
        config, mesh = self._task.config, self._mesh
        model = without_float16(self.model)  # A float16 overflow would make a good checkpoint's loss NaN.
        calls = [(self._task.loss, model, False)]
        if with_training_loss:
            # A training loss always expects a key, so it gets a fixed one and a model without dropout.
            plain = dataclasses.replace(model.config, dropout=0.0, attention_dropout=0.0, token_dropout=0.0)
            calls.insert(0, (registry.look_up("loss", config.training.loss or ""), model.clone(config=plain), True))

        def of_micro_batch(params: dict, batch: Any, step: jax.Array, teacher: Any, index: Any) -> Metrics:
            weights = sharding.all_gather_on_use(model, params, sharding.shardings(params, mesh, self._rules))
            part = micro_batch(batch, index)
            means: Metrics = {}
            teacher = gather_teacher_on_use(teacher, mesh, self._rules)
            settings = {"label_smoothing": 0.0, "balance_weight": 0.0, "step": step, "teacher": teacher}
            for loss, module, needs_key in calls:  # The task's metrics come last, and take precedence.
                key = jax.random.key(0) if needs_key else None
                means |= compute_loss(
                    with_extra(loss, config.extra), module, {"params": weights}, part, key, **settings
                )[1]
            return {name: jnp.where(count(part) > 0, mean * count(part), 0) for name, mean in means.items()}

        @jax.jit
        def validation_step(params: dict, batch: Any, step: jax.Array, teacher: Any) -> tuple[Metrics, jax.Array]:
            with use_auto_mesh(mesh), true_precision(dtypes_of(model)[0]):
                sums_at, parts = (
                    functools.partial(of_micro_batch, params, batch, step, teacher),
                    num_micro_batches(batch),
                )
                sums = sums_at(0) if parts == 1 else jax.tree.map(jnp.sum, jax.lax.map(sums_at, jnp.arange(parts)))
            return sharding.replicate((sums, count(batch)), mesh)

        return validation_step

    def _loss_metric_names(self, variables: dict) -> set[str]:
        batch = place_batch(next(iter(self.sets.values()))[0], self._mesh)
        sums, _ = self._sums.eval_shape(variables["params"], batch, np.int32(0), self._teacher)
        return set(self._with_derived(average_sets(dict.fromkeys(self.sets, dict.fromkeys(sums, 1.0)))))

    def _with_derived(self, metrics: dict[str, float]) -> dict[str, float]:
        return metrics | {name: float(value) for name, value in self._task.derived_metrics(metrics).items()}

    def _scores(self, variables: dict) -> tuple[dict[str, Any], Sequence[tuple[str, str, str]]]:
        scores = dict(self._task.scores(self.model, variables, self._tokenizer))
        samples = scores.pop("samples") if isinstance(scores.get("samples"), list | tuple) else ()
        return {
            name: value if isinstance(value, int | str) else float(value) for name, value in scores.items()
        }, samples
