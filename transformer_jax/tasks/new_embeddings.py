"""Initial embeddings for the tokens added to a pretrained model: the mean embedding of related tokens."""

import collections
import dataclasses
import unicodedata
from collections.abc import Sequence

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.data.readers.text import Pair
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.data.tokenizers.vocabulary import SPACE
from transformer_jax.model.variants.lora import vocabulary_paths

Related = dict[int, list[int]]  # The old ids that are related to each new id.

_COMPANIONS = 3
_NOISE = 0.3  # In standard deviations. Two tokens with the same relatives must not start out equal.
_SAMPLED_ROWS = 4096


def with_embeddings_for(tokenizer: Tokenizer, bundle: Bundle, sample: Sequence[Pair], seed: int) -> Bundle:
    """`bundle` with `tokenizer`, an extension of its tokenizer, and a row in each embedding matrix for every new id."""
    old, config = bundle.tokenizer, bundle.model.config
    assert old
    target = _related(old, tokenizer, sample if tokenizer.is_shared else ())
    source = target if tokenizer.is_shared else _related(old.source_side, tokenizer.source_side, ())
    weights, random = flatten_dict(bundle.variables["params"], sep="/"), np.random.RandomState(seed)
    for path in vocabulary_paths(weights):
        orient = np.transpose if path.endswith("kernel") else np.asarray
        grown = _grown(orient(weights[path]), source if path.startswith("src_") else target, random)
        weights[path] = orient(grown)
    sizes = {
        "src_vocab_size": max(config.src_vocab_size, tokenizer.source_side.vocab_size),
        "tgt_vocab_size": max(config.tgt_vocab_size, tokenizer.vocab_size),
    }
    model = bundle.model.clone(config=dataclasses.replace(config, **sizes))
    return bundle._replace(model=model, variables={"params": unflatten_dict(weights, sep="/")}, tokenizer=tokenizer)


def _grown(matrix: np.ndarray, related: Related, random: np.random.RandomState) -> np.ndarray:
    """An embedding matrix may have spare rows, which the first new ids take over."""
    if not related:
        return matrix
    sampled = matrix[: min(related) : max(1, min(related) // _SAMPLED_ROWS)]
    mean, spread = sampled.mean(axis=0), sampled.std(axis=0) if matrix.ndim > 1 else 0
    grown = np.zeros((max(len(matrix), max(related) + 1), *matrix.shape[1:]), np.float32)
    grown[: len(matrix)] = matrix
    for token, others in related.items():
        noise = _NOISE * spread * random.standard_normal(matrix.shape[1:])
        grown[token] = (matrix[others].mean(axis=0) if others else mean) + noise
    return grown


def _related(old: Tokenizer, new: Tokenizer, sample: Sequence[Pair]) -> Related:
    """A language tag is related to the other tags; a piece, to its unaccented letters and its likely translations."""
    new_ids = range(old.vocab_size, new.vocab_size)
    tags = {tag: token for tag in new.languages.tags if (token := new.target.id_of(tag)) is not None}
    old_tags = {tag: token for tag, token in tags.items() if token < old.vocab_size}
    companions = _companions(new, sample, old.vocab_size) if new_ids else {}

    def relatives(token: int, piece: str) -> list[int]:
        if piece in tags:
            same_script = [
                old_id for tag, old_id in old_tags.items() if tag.partition("_")[2] == piece.partition("_")[2]
            ]
            return same_script or list(old_tags.values())
        return _unaccented_ids(piece, old) + companions.get(token, [])

    return {token: relatives(token, piece) for token, piece in zip(new_ids, new.pieces(new_ids), strict=True)}


def _unaccented_ids(piece: str, old: Tokenizer) -> list[int]:
    letters = (letter for letter in unicodedata.normalize("NFKD", piece) if not unicodedata.combining(letter))
    known = "".join(letter for letter in letters if letter != SPACE and not old.target.lacks(letter))
    [ids] = old.target.encode([known])
    return [token for token in ids if token < old.vocab_size and token not in (old.unknown_id, old.target.id_of(SPACE))]


def _companions(tokenizer: Tokenizer, sample: Sequence[Pair], first_new: int) -> Related:
    """The old ids that most often occur on the other side of a pair from each new id, by Dice's coefficient."""
    sources = tokenizer.source.encode([source for source, _ in sample])
    targets = tokenizer.target.encode([target for _, target in sample])
    counts: collections.Counter[int] = collections.Counter()
    together: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for source, target in zip(sources, targets, strict=True):
        for ids, other in ((source, target), (target, source)) if source != target else ():
            counts.update(set(ids))
            known = [token for token in set(other) if token < first_new]
            for token in {token for token in ids if token >= first_new}:
                together[token].update(known)

    def nearest(token: int) -> list[int]:
        dice = {other: both / (counts[token] + counts[other]) for other, both in together[token].items()}
        best = sorted(dice, key=lambda other: (-dice[other], other))[:_COMPANIONS]
        return [other for other in best if dice[other] >= dice[best[0]] / 2]

    return {token: nearest(token) for token in together}
