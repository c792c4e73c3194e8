"""Language modeling: the next token of plain text, scored by perplexity."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from transformer_jax.config.ignored import BATCH_KEYS
from transformer_jax.config.schema import RunConfig
from transformer_jax.data.batching.encoded import EncodedCorpus, Trainable
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import InputError
from transformer_jax.model.base import Model
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.variants.decoder_only import LanguageModel
from transformer_jax.registry import register
from transformer_jax.tasks.packed_text import PackedTextTask

_MAX_LOSS = 700  # Above it, the exponential overflows.


@register("task", "language_model")
class LanguageModelTask(PackedTextTask):
    """The task `language_model`. Subclass it to keep its data and change its loss, its teacher or its scores."""

    reads = (*(key for key in BATCH_KEYS if key != "data.max_length_ratio"), "data.valid")
    defaults: ClassVar[Mapping[str, Any]] = {
        "training.label_smoothing": 0.0,
        "decoding.beam_size": 1,
        "model.share_embeddings": False,  # There is no source embedding, whatever the preset.
    }
    single_texts, metrics = True, ("loss", "perplexity")

    def __init__(self, config: RunConfig) -> None:
        if config.tokenizer.is_separate:
            raise InputError("a language model has one side, so tokenizer.shared is true and tokenizer.path one file")
        super().__init__(config)

    def model(self, config: TransformerConfig) -> Model:
        for name in ("num_encoder_layers", "encoder_layer", "share_embeddings"):
            if getattr(config, name) != getattr(TransformerConfig, name):
                raise InputError(f"model.{name} has no effect, because a language model has no encoder; remove it")
        return LanguageModel(config)

    def fine_tuned_model(self, pretrained: Model, config: TransformerConfig) -> Model:
        self.require_model_class(pretrained, LanguageModel, "a decoder-only model")
        # It keeps the value that it was saved with, although only an encoder would use it.
        config = dataclasses.replace(config, share_embeddings=pretrained.config.share_embeddings)
        return pretrained.clone(config=config, start_token=True)

    def select_for_training(
        self, encoded: EncodedCorpus, tokenizer: Tokenizer, max_length: int, lossy: Collection[int]
    ) -> Trainable:
        return encoded.in_windows(max_length, lossy=lossy)

    def select_for_validation(self, encoded: EncodedCorpus) -> EncodedCorpus:
        return encoded.in_windows(min(self.config.data.max_length, self.config.model.max_len)).kept

    def derived_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """With several sets, the overall perplexity is that of their mean loss."""
        prefixes = ["", *(f"{name}_" for name in self.corpora.valid if f"{name}_loss" in metrics)]
        losses = {prefix: metrics[f"{prefix}loss"] for prefix in prefixes}
        return {
            f"{prefix}perplexity": math.inf if loss > _MAX_LOSS else math.exp(loss) for prefix, loss in losses.items()
        }
