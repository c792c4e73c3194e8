"""What a family states about itself."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from transformer_jax.checkpoints.description import Bundle, Model
from transformer_jax.checkpoints.mapped_arrays import are_equal
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.interop.conventions import Convention
from transformer_jax.interop.names import Names, Tensors
from transformer_jax.interop.settings import Settings
from transformer_jax.interop.tokenizer_export import Files
from transformer_jax.interop.tokenizer_import import TokenizerFolder, usual_tokenizer

TIED_COPIES = (r"(en|de)coder\.embed_tokens\.weight", r"lm_head\.weight", r"shared\.weight")
# One config serves every model, so each kind of model leaves some options unread.
UNREAD_BY_DECODERS = ("src_vocab_size", "num_encoder_layers", "share_embeddings")
UNREAD_BY_ENCODERS = (
    "src_vocab_size", "tgt_vocab_size", "num_decoder_layers", "scale_embeddings", "padding_idx", "share_embeddings",
    "embedding_norm", "tie_output", "output_bias", "scale_output",
)  # fmt: skip


class Saved(NamedTuple):
    """A folder of transformers: its `config.json`, its tensors without the family's prefix, and its tokenizer."""

    settings: dict
    tensors: Tensors
    tokenizer: BaseTokenizer | None

    def is_copy(self, name: str, original: str) -> bool:
        tensors = self.tensors
        return name not in tensors or original not in tensors or are_equal(tensors[name], tensors[original])

    def with_shared_table(self) -> "Saved":
        """Of a tied table's names, a file may keep any one."""
        copies = [tensor for name, tensor in self.tensors.items() if name.endswith("embed_tokens.weight")]
        return self._replace(tensors={"shared.weight": copies[0]} | self.tensors) if copies else self


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """
    Attributes:
        title: Its name in messages.
        settings, names: Its maps of settings and of weights, for both directions.
        read: Gives our module, and the tensors in the form that `names` expects. Unset, there is no import.
        read_tokenizer: Gives its tokenizer, if the folder has one.
        conventions: The ways in which its models may be told their languages.
        prefix: What a tensor's name has before it in a model with a head, and lacks in a bare one.
        skipped: Patterns for the only tensors that may go unused: copies of tied tables, buffers, pre-training heads.
        only: Their settings that we support only at this value.
        known: Their other settings that are read, or that change nothing in the model. Any more get a warning.
        unlike_in_training: Of their settings, those that our training does not follow, each with how it differs.
        models: The classes that can be exported as it. A subclass may compute anything, so it does not count.
        blocks: Our options that must have this value, or one of a tuple of them.
        carried: Our options, beside those in `settings`, that `write` expresses or that the model does not read.
            Any other must be at its default.
        write: From our module and its weights, the settings that the map does not give, and the tensors.
        text_files: Gives the tokenizer's files and the generation settings.
    """

    title: str
    settings: Settings
    names: Names
    read: Callable[[Saved], tuple[Model, Tensors]] | None = None
    read_tokenizer: Callable[[TokenizerFolder], BaseTokenizer | None] = usual_tokenizer
    conventions: tuple[Convention, ...] = ()
    prefix: str = ""
    skipped: tuple[str, ...] = ()
    only: dict[str, Any] = dataclasses.field(default_factory=dict)
    known: tuple[str, ...] = ()
    unlike_in_training: Callable[[dict], dict[str, str]] = lambda settings: {}
    models: tuple[type, ...]
    blocks: dict[str, Any]
    carried: tuple[str, ...]
    write: Callable[[Model, Tensors], tuple[dict, Tensors]]
    text_files: Callable[[Bundle], Files] = lambda bundle: {}
