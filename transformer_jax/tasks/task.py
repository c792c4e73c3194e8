"""`Task`: the model, data, loss and metrics that the trainer needs. It treats the built-in tasks like any other."""

import functools
import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import jax

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.checkpoints.tensor_files import leave_mapped
from transformer_jax.config.schema import Files, Mode, RunConfig
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath
from transformer_jax.findings import Finding
from transformer_jax.inference.load_model import read_bundle
from transformer_jax.model.base import Model
from transformer_jax.model.config import TransformerConfig
from transformer_jax.runtime import hosts
from transformer_jax.tasks.teacher import Teacher

_Function = TypeVar("_Function", bound=Callable)


class Task:
    """Tells the trainer what to learn. Subclass it, define `model`, `batches` and `loss`, and register it as a "task".

    Every other method is optional.

    Attributes:
        config: The run's config, whose keys are attributes, as in `config.training.batch_tokens`. The trainer
            replaces it as more defaults become known. It is complete by the time that `batches` is called.
        pretrained: The `model` and the `tokenizer` of a run with `training.init_from`, without the weights. It is set
            before `data_defaults` gets the tokenizer, and in a restored run.
        reads: The config keys about text and batches that the task uses, such as `("data.train", "tokenizer")`.
            A config that sets any other such key is refused.
        defaults: Values for dotted keys that a config leaves unset.
        slow_scores: If true, `scores` runs only at the end of training, unless `validation.metric` is one of them.
    """

    pretrained: Bundle | None = None
    reads: ClassVar[Sequence[str]] = ()
    defaults: ClassVar[Mapping[str, Any]] = {}
    slow_scores: ClassVar[bool] = False

    def __init__(self, config: RunConfig) -> None:
        self.config = config

    # Training.

    def model(self, config: TransformerConfig) -> Model:
        """An instance of a class that is registered as a "model"."""
        raise InputError(f"the task {self.config.task} has no model method; add one, or set model_type")

    def batches(self, tokenizer: Tokenizer | None, step: int) -> Iterable:
        """The batches for the steps after `step`: pytrees of arrays with a leading batch axis.

        The trainer reads them ahead in another thread, shards them, and splits them into micro-batches if they do not
        fit. On several hosts, each host yields its share of the rows, or all yield the same `GlobalBatch`.

        If the iterator has `get_state` and `set_state`, its position is checkpointed, and you can ignore `step`. It may
        also have `example_batches`, a batch of each shape to compile ahead of time, and `epoch`, which is logged.
        """
        raise InputError(f"the task {self.config.task} has no batches method; add one, or pass batches to train")

    def loss(self, model: Model, variables: dict, batch: Any, key: jax.Array | None) -> Any:
        """As in `make_train_step`. In validation, `key` is None, and each metric is logged as `valid_NAME`.

        Decorate it with `separable_loss`, if it is one, to train faster on a CPU.
        """
        raise InputError(f"the task {self.config.task} has no loss method")

    def teacher(self) -> Any:
        """What the loss receives as its parameter `teacher`. By default, `training.teacher` as a `Teacher`, if set.

        It may be any pytree of fixed weights. They are sharded like the model's weights, and passed to the step as an
        argument. A `Teacher` also gets the run's precision and attention kernel. The run does not save the weights,
        and refuses to resume if they have changed.
        """
        training, bundle = self.config.training, self.teacher_bundle
        return bundle and Teacher(bundle.model, bundle.variables, training.teacher_weight, training.teacher_temperature)

    @functools.cached_property
    def teacher_bundle(self) -> Bundle | None:
        """The `model`, `variables` and `tokenizer` of `training.teacher`. The weights are memory-mapped if possible."""
        if not (name := self.config.training.teacher):
            return None
        try:
            return read_bundle(name, inference_only=True, place=leave_mapped)
        except InputError as error:
            raise InputError(f"training.teacher: {error}") from error

    # Validation.

    def valid_batches(self, tokenizer: Tokenizer | None) -> Iterable | Mapping[str, Iterable] | None:
        """One pass over the validation set; or a dict with the batches of each of several sets, by name."""
        return None

    def scores(self, model: Model, variables: dict, tokenizer: Tokenizer | None) -> Mapping[str, Any]:
        """More validation metrics by name, such as those that need decoding.

        The entry "samples" may hold a few `(input, output, reference)` texts, which become `Run.samples`.
        """
        return {}

    def derived_metrics(self, metrics: Mapping[str, float]) -> Mapping[str, float]:
        """Metrics that are computed from the validation means of the loss's metrics, as perplexity is."""
        return {}

    def metric_modes(self) -> Mapping[str, Mode]:
        """Validation metrics that the task reports, each with "min" or "max" for the direction that is better.

        Listing a metric makes `validation.mode` unnecessary for it, and saves a trial call of `scores` before training.
        """
        return {}

    # Preparing a run.

    def data_defaults(self, tokenizer: Tokenizer | None) -> Mapping[str, Any]:
        """Like `defaults`, for values that follow from the data, such as the number of steps.

        It is first called with None, before the tokenizer and the model exist. A run that has a tokenizer calls it
        again with that tokenizer. Both calls are repeated when the run resumes.
        """
        return {}

    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer of a new run that has no `training.init_from`. It is saved, and sets the vocabulary sizes."""
        return None

    def adapt_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        """Changes the result of `tokenizer`, or the tokenizer that `train` was given, as by adding language tags."""
        return tokenizer

    def adapt_pretrained(self, pretrained: Bundle, may_extend: bool) -> Bundle:
        """Changes what `training.init_from` loaded: a named tuple of `model`, `variables`, `tokenizer` and `decoding`.

        `may_extend` is false if the vocabulary must stay as it is: `train` was given it, or the run has a teacher.
        """
        return pretrained

    def fine_tuned_model(self, pretrained: Model, config: TransformerConfig) -> Model:
        """The model of a run with `training.init_from`. Weights of `pretrained` with matching paths are loaded."""
        return self.model(config)

    def check_model(self, model: Model, variables: dict) -> None:
        """Raises `InputError` before the first step if the model cannot serve this task."""

    def fingerprints(self) -> dict[str, Any]:
        """JSON values that identify the "train" and the "valid" data. A run refuses to resume if they change.

        By default, hashes of the files in `data.train` and `data.valid`. For a folder, its files' names and sizes.
        """
        data = self.config.data

        def hashes(corpora: Sequence[Files]) -> list[str]:
            names = (name for files in corpora for name in (files.path, files.source, files.target) if name)
            return [_hash(data.path(name)) or name for name in names]

        def of_all_hosts(corpora: Sequence[Files]) -> list[str]:
            by_host = hosts.all_gather(hashes(corpora))  # Each host may have its own shard at the same path.
            return by_host[0] if all(other == by_host[0] for other in by_host) else [*itertools.chain(*by_host)]

        return {"train": of_all_hosts(data.corpora), "valid": of_all_hosts(data.validation_sets) or None}

    def files(self) -> Mapping[str, bytes]:
        """Files to write into the run folder, by relative path."""
        return {}

    # The `check` command.

    def report(self, tokenizer: Tokenizer | None) -> Iterable[Finding]:
        """What `check` prints about the data, as `(topic, text, problem or None)` tuples."""
        return ()

    def scoring_sample(self, model: Model, variables: dict, tokenizer: Tokenizer | None) -> float:
        """Runs `scores` on part of the data and returns that fraction, so that `check` can estimate validation time."""
        self.scores(model, variables, tokenizer)
        return 1.0


def separable_loss(loss: _Function) -> _Function:
    """Marks a loss in which each row's terms depend on that row alone, which lets a CPU split each batch among threads.

    The loss must be a mean over the batch's target tokens, or over its rows if it has no `tgt_segments`. A contrastive
    loss is not separable, and neither is one that subtracts the batch's mean reward. The built-in losses are.
    """
    # Not True, which `functools.wraps` would copy to a wrapper that may compare rows.
    loss.separable = loss  # type: ignore[attr-defined]
    return loss


def is_separable_loss(loss: Callable) -> bool:
    return getattr(loss, "separable", None) is getattr(loss, "__func__", loss)


def average_sets(metrics: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Each metric's mean over the named validation sets; with several sets, also each set's value as `SET_METRIC`.

    Counts are summed, and texts are joined.
    """
    combined: dict[str, Any] = {}
    for metric in next(iter(metrics.values())):
        values = [of_set[metric] for of_set in metrics.values()]
        if isinstance(values[0], str):
            combined[metric] = " and ".join(dict.fromkeys(values))
        else:
            combined[metric] = sum(values) if isinstance(values[0], int) else sum(values) / len(values)
    if len(metrics) > 1:
        combined |= {f"{name}_{metric}": value for name, of_set in metrics.items() for metric, value in of_set.items()}
    return combined


def _hash(path: AnyPath) -> str | None:
    """None if `path` is neither a file nor a folder: a task may give the key another meaning, such as a hub name."""
    if path.is_file():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[arg-type]
    return hashlib.sha256(json.dumps(_listing(path)).encode()).hexdigest() if path.is_dir() else None


def _listing(folder: AnyPath) -> list:
    def size(file: AnyPath) -> int:
        stat = file.stat()
        return stat.st_size if isinstance(stat, os.stat_result) else stat.length

    entries = sorted((entry for entry in folder.iterdir() if not entry.name.startswith(".")), key=lambda e: e.name)
    return [(entry.name, _listing(entry) if entry.is_dir() else size(entry)) for entry in entries]
