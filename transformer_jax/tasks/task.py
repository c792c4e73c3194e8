"""What the trainer asks of a task."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
from jax.sharding import Mesh

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.config.defaults import completed
from transformer_jax.config.schema import RunConfig
from transformer_jax.errors import InputError
from transformer_jax.model.config import TransformerConfig
from transformer_jax.tasks.corpora import Corpora
from transformer_jax.tasks.feed import Feed, IteratorFeed

_TITLES = {"bleu": "BLEU", "chrf": "chrF"}


@dataclasses.dataclass(frozen=True)
class Report:
    """A validation. `samples` are a few sources, each with its translation and its reference."""

    record: dict[str, Any]
    samples: Sequence[tuple[str, str, str]] = ()
    lacks_slow_scores: bool = False

    def describe(self) -> str:
        """As in "loss 1.561, BLEU 39.75"."""
        scores = {name.removeprefix("valid_"): value for name, value in self.record.items() if isinstance(value, float)}
        return ", ".join(itertools.starmap(_described, scores.items()))


def _described(name: str, value: float) -> str:
    own_set, _, score = name.rpartition("_")
    return f"{own_set} {_TITLES[score]} {value:.2f}".lstrip() if score in _TITLES else f"{name} {value:.3f}"


class NamedSets(dict[str, Iterable]):
    """The batches of each of several validation sets."""


def with_means(scores: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The record of validation sets' scores: each one's mean over the sets, and with several, each set's own."""
    record: dict[str, Any] = {}
    for score in next(iter(scores.values())):
        values = [own[score] for own in scores.values()]
        if isinstance(values[0], str):
            record[f"valid_{score}"] = " and ".join(dict.fromkeys(values))
        else:  # Counts are added up.
            record[f"valid_{score}"] = sum(values) if isinstance(values[0], int) else sum(values) / len(values)
    if len(scores) > 1:
        record |= {f"valid_{name}_{score}": value for name, own in scores.items() for score, value in own.items()}
    return record


class Task:
    """What is learnt. Subclass it with a `model`, `batches` and a `loss`, and register it as a "task".

    Attributes:
        config: The run's config, whose keys are attributes, as in `config.training.batch_tokens`.
        reads: Those of the keys about text and batches that the task follows, such as `("data.train", "tokenizer")`.
            A config that sets another is refused.
        defaults: Values for dotted keys that a config leaves unset.
    """

    reads: ClassVar[Sequence[str]] = ()
    defaults: ClassVar[Mapping[str, Any]] = {}

    # This and the methods with no docstring are for our own tasks.
    text_corpora = Corpora([], {}, {}, 0)

    def __init__(self, config: RunConfig) -> None:
        # Named, the optimiser is checked against its settings now, and not first when the run resumes.
        self.config = completed(config, {"validation.metric": "loss", "training.optimizer": config.training.optimizer})

    def tokenizer(self) -> Any:
        """The tokenizer of a new run that has no `training.init_from`. It is saved, and sets the vocabulary sizes."""
        return None

    def model(self, config: TransformerConfig) -> Any:
        """An instance of a class that is registered as a "model"."""
        raise InputError(f"the task {self.config.task} has no model method; add one, or set model_type")

    def batches(self, tokenizer: Any, step: int) -> Iterable:
        """Trees of arrays for the steps after `step`, which an iterator with `get_state` and `set_state` may ignore."""
        raise InputError(f"the task {self.config.task} has no batches method; add one, or pass batches to train")

    def valid_batches(self, tokenizer: Any) -> Iterable | None:
        """The validation set, once through."""
        return None

    def loss(self, model: Any, variables: dict, batch: Any, key: jax.Array | None) -> Any:
        """As in `make_train_step`. In validation, `key` is None, and each metric is logged as `valid_NAME`."""
        raise InputError(f"the task {self.config.task} has no loss method")

    def scores(self, model: Any, variables: dict, tokenizer: Any) -> Mapping[str, float]:
        """More validation scores by name, such as those that need a search."""
        return {}

    def model_to_fine_tune(self, pretrained: Any, config: TransformerConfig) -> Any:
        return self.model(config)

    def with_languages(self, tokenizer: Any) -> Any:
        return tokenizer

    def adapt_pretrained(self, pretrained: Bundle, may_extend: bool) -> Bundle:
        return pretrained

    def fit_lengths(self, bundle: Bundle) -> Bundle:
        return bundle

    def count_layers(self, config: TransformerConfig) -> int:
        return config.num_encoder_layers + config.num_decoder_layers

    def open_feed(self, bundle: Bundle, mesh: Mesh, step: int, cache_dir: Path) -> Feed:
        return IteratorFeed(self.batches(bundle.tokenizer, step), mesh, starts_at_the_step=True)

    def validation_set(self, bundle: Bundle, mesh: Mesh, slots: int) -> Iterable | None:
        return self.valid_batches(bundle.tokenizer)

    def score_names(self, bundle: Bundle) -> Iterable[str]:
        return self.scores(*bundle[:3])

    def validation_report(self, bundle: Bundle, losses: dict[str, float], slow: bool) -> Report:
        scores = self.scores(*bundle[:3])
        return Report(losses | {f"valid_{name}": float(value) for name, value in scores.items()})

    def require_usable(self, bundle: Bundle) -> None:
        pass

    def files(self) -> dict[str, bytes]:
        return {}
