"""Pieces for the characters that a tokenizer lacks.

Every new piece has such a character, so no text that had pieces can match one, and all such text keeps its ids.
"""

import collections
import io
import math
from collections.abc import Iterable, Sequence

import sentencepiece

from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.data.tokenizers.sentencepiece_models import SPACE
from transformer_jax.errors import InputError

_FEWEST_USES = 20  # The vector of a rarer piece would learn too little.
_LONGEST_WORD = 1000


class NotExtensible(InputError):
    """This kind of tokenizer cannot gain characters."""


def with_missing_pieces(
    tokenizer: BaseTokenizer, texts: Iterable[str], sample: Sequence[str], most: int, *, target: bool
) -> BaseTokenizer:
    """With a piece for each character of `texts`, and up to `most` longer ones that are common in `sample`."""
    side = tokenizer.target_side if target else tokenizer.source_side

    def words_of(text: str) -> list[str]:
        return side.normalized(text, target).replace(SPACE, " ").split()

    alphabet: set[str] = set()
    for text in texts:
        alphabet.update(*words_of(text))
    missing = set(filter(side.lacks, alphabet))
    if not missing:
        return tokenizer
    words = [word for text in sample for word in words_of(text)]
    uses = _common_pieces([word[:_LONGEST_WORD] for word in words if not missing.isdisjoint(word)], missing, most)
    characters = collections.Counter("".join(words))
    counts = {character: characters[character] for character in sorted(alphabet)} | uses
    total = max(1, len(words) + sum(characters[character] for character in missing))
    return tokenizer.with_pieces({piece: math.log((count + 1) / total) for piece, count in counts.items()}, target)


def _common_pieces(words: list[str], missing: set[str], most: int) -> dict[str, int]:
    """In the order in which byte-pair encoding makes them, each with how often it stands in `words`."""
    if not (words and most):
        return {}
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(words),
        model_writer=model,
        model_type="bpe",
        vocab_size=len(set("".join(words))) + 4 + 2 * most,  # Some of its pieces will have no missing character.
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    learned = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    text, found = "".join(SPACE + word for word in words), {}
    for piece in map(learned.id_to_piece, range(3, learned.vocab_size())):
        if len(piece) > 1 and not missing.isdisjoint(piece) and (uses := text.count(piece)) >= _FEWEST_USES:
            found[piece] = uses
    return dict(list(found.items())[:most])
