"""Scoring weights on the validation set: every pair, however long or empty."""

import dataclasses
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.config.schema import Validation
from transformer_jax.data.batching.batches import Batch, Batcher
from transformer_jax.data.batching.encoded import EncodedCorpus
from transformer_jax.data.readers.corpus import Pair
from transformer_jax.inference.evaluation import choose_bleu_tokenizer, evaluate
from transformer_jax.inference.translator import SteadyTranslator
from transformer_jax.model.transformer import Transformer
from transformer_jax.ops.products import true_precision
from transformer_jax.runtime import sharding
from transformer_jax.runtime.gathering import gathered_on_use
from transformer_jax.runtime.mesh import traced_on
from transformer_jax.runtime.precision import with_precision
from transformer_jax.tasks.feeds import Feed
from transformer_jax.tasks.loss import batch_loss


@dataclasses.dataclass(frozen=True)
class Report:
    """`record` goes to the log; `samples` are a few sources, each with its translation and its reference."""

    record: dict[str, Any]
    samples: list[tuple[str, str, str]]


class Validator:
    """Works with the precision and the decoding defaults that `evaluate` takes, so its BLEU is the same."""

    def __init__(self, pairs: list[Pair], bundle: Bundle, training_feed: Feed, settings: Validation) -> None:
        self._bundle, self._mesh = bundle, training_feed.mesh
        self._model = with_precision(bundle.model, settings.precision, jax.local_devices()[0])
        self._sources, self._references = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        self._tokenize = choose_bleu_tokenizer(self._references, settings.tokenize)
        self._batch_size = settings.batch_size
        assert bundle.tokenizer is not None
        self._tokenizer = bundle.tokenizer
        limit = min(bundle.decoding.max_source_tokens, bundle.model.config.max_len)
        encoded = EncodedCorpus.from_text(pairs, self._tokenizer).cut(limit)
        batch_tokens = max(training_feed.slots_in_a_micro_batch, int(encoded.target.lengths.max()))
        batcher = Batcher([encoded], batch_tokens, self._tokenizer.start_id)
        feed, self._batches = Feed(batcher, self._mesh), []
        for plan in batcher.plan():
            self._batches.append(feed.place(plan))
            if plan.after.epoch:
                break

    def __call__(self, variables: dict, *, translate: bool) -> Report:
        params = variables["params"]
        totals = jax.device_get([_loss(self._model, self._mesh, params, batch) for batch in self._batches])
        record = {"valid_loss": sum(float(loss) for loss, _ in totals) / sum(int(tokens) for _, tokens in totals)}
        if not translate:
            return Report(record, [])
        translator = SteadyTranslator(self._model, variables, self._tokenizer, self._bundle.decoding)
        with warnings.catch_warnings(action="ignore"):  # A young model often hits the cap; it is counted below.
            translations = translator.search(self._sources, batch_size=self._batch_size)
            outputs = [translation.text for translation in translations]
            scores = evaluate(outputs, self._references, tokenize=self._tokenize)
        record |= {f"valid_{name}": value for name, value in scores.items()}
        record["valid_hit_cap"] = sum(translation.hit_cap for translation in translations)
        return Report(record, list(zip(self._sources, outputs, self._references, strict=True))[:3])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _loss(model: Transformer, mesh: Mesh, params: dict, micro_batches: Batch) -> tuple[jax.Array, jax.Array]:
    """The sum over the real tokens, and their number."""
    batch = jax.tree.map(lambda array: array[0], micro_batches)
    with traced_on(mesh), true_precision(model.dtype):
        loss, _ = batch_loss(model, gathered_on_use(model, params, sharding.shardings(params, mesh)), batch)
    tokens = jnp.count_nonzero(batch.tgt_segments)
    return sharding.replicate((loss * tokens, tokens), mesh)
