"""The description that each pretrained family fills in."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.checkpoints.tensor_files import arrays_equal
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.interop.config_mapping import Settings
from transformer_jax.interop.tokenizer_files import Convention, Files, TokenizerFolder, read_tokenizer, write_tokenizer
from transformer_jax.interop.weight_mapping import Names, Tensors
from transformer_jax.model.base import Model
from transformer_jax.model.config import TransformerConfig

TIED_COPIES = (r"(en|de)coder\.embed_tokens\.weight", r"lm_head\.weight", r"shared\.weight")
# One config serves every model, so each kind of model leaves some options unread.
UNREAD_BY_DECODERS = ("src_vocab_size", "num_encoder_layers", "share_embeddings")
UNREAD_BY_ENCODERS = (
    "src_vocab_size", "tgt_vocab_size", "num_decoder_layers", "scale_embeddings", "padding_idx", "share_embeddings",
    "embedding_norm", "tie_output", "output_bias", "scale_output",
)  # fmt: skip


class Saved(NamedTuple):
    """A folder of transformers: `config.json`, the tensors without the family's prefix, and the other files."""

    settings: dict
    tensors: Tensors
    tokenizer: Tokenizer | None
    generation: dict

    def is_copy(self, name: str, original: str) -> bool:
        tensors = self.tensors
        return name not in tensors or original not in tensors or arrays_equal(tensors[name], tensors[original])

    @property
    def adds_start_token(self) -> bool:
        """Whether the tokenizer puts the start token before a text."""
        if (tokenizer := self.tokenizer) is None:
            return False
        return tokenizer.encode("a") == [tokenizer.start_id, *tokenizer.encode_plain(["a"])[0]]

    def with_shared_embedding(self) -> "Saved":
        """A file may store a tied embedding matrix under any one of its names."""
        copies = [tensor for name, tensor in self.tensors.items() if name.endswith("embed_tokens.weight")]
        return self._replace(tensors={"shared.weight": copies[0]} | self.tensors) if copies else self


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """How to import and export one of transformers' architectures.

    Attributes:
        title: Its name in messages.
        settings, names: The settings map (see `config_mapping`) and the name map (see `weight_mapping`).
        read: Returns our module, and the tensors in the form that `names` expects.
        read_tokenizer: Returns the folder's tokenizer, if it has one.
        conventions: The ways in which the family's models may mark languages.
        prefix: What tensor names start with in a model that has a head, and lack in a base model.
        skipped: Patterns for the only tensors that may go unused: copies of tied weights, buffers, pre-training heads.
        only: The keys of `config.json` that we support at just one value.
        known: Other keys that `read` uses, or that change nothing in the model. Any further key gets a warning.
        followed_generation_keys: Given the generation settings and the tokenizer, returns the keys that the family
            follows by itself.
        unlike_in_training: Returns the keys that our training does not follow, each with how it differs.
        models: The classes that can be exported as this family. A subclass may compute anything, so it does not count.
        blocks: Our options that must have this value, or one of the values in a tuple.
        carried: Our options, beside those in `settings`, that `write` expresses or that the model does not read.
            Every other option must have its default.
        write: Given our module and its weights, returns the settings that the map does not cover, and the tensors.
        write_tokenizer: Returns an encoder-decoder's tokenizer files, and the settings that name their class.
        with_special_ids: Adds the special ids to the settings of an exported `config.json`.
        more_files: Returns other files of an export, or more entries for its JSON files.
        check_export: Refuses a tokenizer that the family cannot work with.
    """

    title: str
    settings: Settings
    names: Names
    read: Callable[[Saved], tuple[Model, Tensors]]
    read_tokenizer: Callable[[TokenizerFolder], Tokenizer | None] = read_tokenizer
    conventions: tuple[Convention, ...] = ()
    prefix: str = ""
    skipped: tuple[str, ...] = ()
    only: dict[str, Any] = dataclasses.field(default_factory=dict)
    known: tuple[str, ...] = ()
    followed_generation_keys: Callable[[dict, Tokenizer | None], list[str]] = lambda settings, tokenizer: []
    unlike_in_training: Callable[[dict], dict[str, str]] = lambda settings: {}
    models: tuple[type, ...]
    blocks: dict[str, Any]
    carried: tuple[str, ...]
    write: Callable[[Any, Tensors], tuple[dict, Tensors]]  # It takes an instance of one of `models`.
    write_tokenizer: Callable[[Tokenizer, TransformerConfig], tuple[Files, dict]] = write_tokenizer
    with_special_ids: Callable[[dict, dict], dict] = operator.or_
    more_files: Callable[[Bundle], dict[str, dict]] = lambda bundle: {}
    check_export: Callable[[Tokenizer], None] = lambda tokenizer: None
