"""The interface between a `Tokenizer` and the library that cuts text into pieces."""

import abc
from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

from transformer_jax.errors import InputError

SPACE = "▁"  # How a piece writes a space.


class NotExtensible(InputError):
    """This kind of vocabulary cannot gain characters."""


class Vocabulary(abc.ABC):
    """Maps plain text to ids and back. It never changes, and knows nothing of languages or prefixes.

    Attributes:
        kind: The back end's name in a saved model.
        file_names: Every name that `files` may have.
        size: How many ids there are.
        pad_id, start_id, eos_id: Padding, the decoder's first input, and the end of a sequence.
        unknown_id: Stands for characters that have no piece.
        unused_ids: Ids that a search must not choose.
        forced_ids: Ids that every output starts with.
        special_ids: Ids such as `<extra_id_0>`, which `decode` skips unless it is told to keep them.
        is_lossless: Whether every text is sure to survive encoding and decoding, so that none needs checking.
        files: The contents of its files, by name.
        settings: JSON values. The constructor takes `files` and `settings`, which define the vocabulary completely.
    """

    kind: ClassVar[str]
    file_names: ClassVar[tuple[str, ...]]
    size: int
    pad_id: int
    start_id: int
    eos_id: int
    unknown_id: int | None = None
    unused_ids: tuple[int, ...] = ()
    forced_ids: tuple[int, ...] = ()
    special_ids: frozenset[int] = frozenset()
    is_lossless: bool = False

    def __init__(self, files: dict[str, bytes], settings: dict) -> None:
        self.files, self.settings = files, settings

    @abc.abstractmethod
    def encode(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        """Each text's ids. The special tokens are those around a text, such as the end token."""

    @abc.abstractmethod
    def decode(self, ids: list[int], keep_special_tokens: bool = False) -> str: ...

    @abc.abstractmethod
    def piece(self, token: int) -> str: ...

    @abc.abstractmethod
    def id_of(self, piece: str) -> int | None: ...

    @property
    def for_sources(self) -> Self:
        """The vocabulary that encodes sources, if both sides share the ids. Only Marian's segments them differently."""
        return self

    # The rest serves `tokenizer.extend`. Existing pieces always keep their ids.

    def normalize(self, text: str) -> str:
        """The text as it is just before it is cut into pieces."""
        return text

    def lacks(self, character: str) -> bool:
        return self.id_of(character) is None

    @abc.abstractmethod
    def with_tokens(self, reserved: Sequence[str], special: Sequence[str]) -> Self:
        """A copy in which each string is one token. Decoding keeps the `reserved` tokens, and skips the `special`."""

    def with_pieces(self, scores: Mapping[str, float]) -> Self:
        """A copy with more ordinary pieces. A score is a log-probability."""
        raise NotExtensible(f"tokenizer.extend cannot add characters to a {self.kind} tokenizer")
