"""Adding tokens to a tokenizer, and pieces for the characters that it lacks. Existing ids never change."""

import collections
import io
import math
from collections.abc import Iterable, Sequence

import sentencepiece

from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.data.tokenizers.vocabulary import SPACE, Vocabulary

_MIN_OCCURRENCES = 20  # The embedding of a rarer piece would learn too little.
_LONGEST_WORD = 1000


def with_tokens(tokenizer: Tokenizer, reserved: Sequence[str] = (), special: Sequence[str] = ()) -> Tokenizer:
    """Makes each string one token. With a vocabulary for each side, only the source's gets the `special` tokens."""
    tokenizer = _with_vocabulary(tokenizer, tokenizer.source.with_tokens(reserved, special), target=False)
    if tokenizer.is_shared:
        return tokenizer
    return _with_vocabulary(tokenizer, tokenizer.target.with_tokens(reserved, ()), target=True)


def with_missing_pieces(
    tokenizer: Tokenizer, texts: Iterable[str], sample: Sequence[str], max_pieces: int, *, target: bool
) -> Tokenizer:
    """Adds a piece for each character of `texts`, and up to `max_pieces` longer pieces that are common in `sample`.

    Every new piece contains a character that was missing, so text without such characters is encoded as before.
    """
    vocabulary = tokenizer.target if target else tokenizer.source

    def words_of(text: str) -> list[str]:
        return vocabulary.normalize(text).replace(SPACE, " ").split()

    alphabet: set[str] = set()
    for text in texts:
        alphabet.update(*words_of(text))
    missing = set(filter(vocabulary.lacks, alphabet))
    if not missing:
        return tokenizer
    words = [word for text in sample for word in words_of(text)]
    affected = [word[:_LONGEST_WORD] for word in words if not missing.isdisjoint(word)]
    characters = collections.Counter("".join(words))
    counts = {character: characters[character] for character in sorted(alphabet)}
    counts |= _common_pieces(affected, missing, max_pieces)
    total = max(1, len(words) + sum(characters[character] for character in missing))
    scores = {piece: math.log((count + 1) / total) for piece, count in counts.items()}
    return _with_vocabulary(tokenizer, vocabulary.with_pieces(scores), target)


def _with_vocabulary(tokenizer: Tokenizer, vocabulary: Vocabulary, target: bool) -> Tokenizer:
    if tokenizer.is_shared:
        return tokenizer.replace(source=vocabulary.for_sources, target=vocabulary, vocab_size=vocabulary.size)
    if target:
        return tokenizer.replace(target=vocabulary, vocab_size=vocabulary.size)
    return tokenizer.replace(source=vocabulary)


def _common_pieces(words: list[str], missing: set[str], max_pieces: int) -> dict[str, int]:
    """How often each piece occurs in `words`, in the order in which byte-pair encoding makes the pieces."""
    if not (words and max_pieces):
        return {}
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(words),
        model_writer=model,
        model_type="bpe",
        vocab_size=len(set("".join(words))) + 4 + 2 * max_pieces,  # Not every piece has a missing character.
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    learned = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    text, counts = "".join(SPACE + word for word in words), {}
    for piece in map(learned.id_to_piece, range(3, learned.vocab_size())):
        if len(piece) > 1 and not missing.isdisjoint(piece) and (count := text.count(piece)) >= _MIN_OCCURRENCES:
            counts[piece] = count
    return dict(list(counts.items())[:max_pieces])
