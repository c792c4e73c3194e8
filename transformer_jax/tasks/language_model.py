"""The next token of plain text, scored by perplexity."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.config.schema import RunConfig
from transformer_jax.data.batching.encoded import EncodedCorpus, Trainable
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.errors import InputError
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.variants.decoder_only import LanguageModel
from transformer_jax.registry import register
from transformer_jax.tasks.task import Report
from transformer_jax.tasks.text import BATCH_KEYS, TextTask

_LARGEST_LOSS = 700  # Above it, the exponential overflows.


@register("task", "language_model")
class LanguageModelTask(TextTask):
    reads = (*(key for key in BATCH_KEYS if key != "data.max_length_ratio"), "data.valid")
    defaults: ClassVar[Mapping[str, Any]] = {"training.label_smoothing": 0.0, "decoding.beam_size": 1}
    decoder_only = True

    def __init__(self, config: RunConfig) -> None:
        if config.tokenizer.is_separate:
            raise InputError("a language model has one side, so tokenizer.shared is true and tokenizer.path one file")
        super().__init__(config)

    def model(self, config: TransformerConfig) -> LanguageModel:
        for name in ("num_encoder_layers", "encoder_layer", "share_embeddings"):
            if getattr(config, name, None) != getattr(TransformerConfig, name, None):
                raise InputError(f"model.{name} has no effect, for a language model has no encoder; remove it")
        return LanguageModel(config)

    def model_to_fine_tune(self, pretrained: Any, config: TransformerConfig) -> Any:
        self._require_kind(pretrained, LanguageModel, "a decoder-only model")
        return pretrained.clone(config=config, start_token=True)

    def count_layers(self, config: TransformerConfig) -> int:
        return config.num_decoder_layers

    def trainable(
        self, encoded: EncodedCorpus, tokenizer: BaseTokenizer, max_length: int, lossy: Collection[int]
    ) -> Trainable:
        return encoded.in_windows(max_length, lossy=lossy)

    def to_validate(self, encoded: EncodedCorpus, bundle: Bundle) -> EncodedCorpus:
        return encoded.in_windows(min(self.config.data.max_length, bundle.model.config.max_len)).kept

    def score_names(self, bundle: Bundle) -> Iterable[str]:
        return {"perplexity", *self.names_of("perplexity")}

    def validation_report(self, bundle: Bundle, losses: dict[str, float], slow: bool) -> Report:
        """Of several sets, the perplexity is that of their mean loss."""
        starts = ["valid_", *(f"valid_{name}_" for name in self.text_corpora.valid if f"valid_{name}_loss" in losses)]
        return Report(losses | {f"{start}perplexity": _perplexity(losses[f"{start}loss"]) for start in starts})


def _perplexity(loss: float) -> float:
    return math.inf if loss > _LARGEST_LOSS else math.exp(loss)
