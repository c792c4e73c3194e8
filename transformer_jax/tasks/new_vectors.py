"""First vectors for the ids that a pretrained model's tokenizer has gained: the mean of related ones."""

import collections
import dataclasses
import unicodedata
from collections.abc import Sequence

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.data.readers.corpus import Pair
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.data.tokenizers.sentencepiece_models import SPACE
from transformer_jax.model.variants.lora import table_paths

Related = dict[int, list[int]]  # For each new id, old ones.

_COMPANIONS = 3
_NOISE = 0.3  # Of the table's spread. Two tokens with the same relatives must not start alike.
_SAMPLED_ROWS = 4096


def with_vectors_for(tokenizer: BaseTokenizer, bundle: Bundle, sample: Sequence[Pair], seed: int) -> Bundle:
    """`bundle` with `tokenizer`, which has all ids of its own, and with a row in each table for every new one."""
    old, config = bundle.tokenizer, bundle.model.config
    assert old
    is_shared = tokenizer.source_side is tokenizer.target_side
    target = _related(old.target_side, tokenizer.target_side, sample if is_shared else ())
    source = target if is_shared else _related(old.source_side, tokenizer.source_side, ())
    weights, random = flatten_dict(bundle.variables["params"], sep="/"), np.random.RandomState(seed)
    for path in table_paths(weights):
        turn = np.transpose if path.endswith("kernel") else np.asarray
        grown = _grown(turn(weights[path]), source if path.startswith("src_") else target, random)
        weights[path] = turn(grown)
    sizes = {
        "src_vocab_size": max(config.src_vocab_size, tokenizer.source_side.vocab_size),
        "tgt_vocab_size": max(config.tgt_vocab_size, tokenizer.vocab_size),
    }
    model = bundle.model.clone(config=dataclasses.replace(config, **sizes))
    return bundle._replace(model=model, variables={"params": unflatten_dict(weights, sep="/")}, tokenizer=tokenizer)


def _grown(table: np.ndarray, related: Related, random: np.random.RandomState) -> np.ndarray:
    """A table may have spare rows, which the first new ids take over."""
    if not related:
        return table
    usual = table[: min(related) : max(1, min(related) // _SAMPLED_ROWS)]
    mean, spread = usual.mean(axis=0), usual.std(axis=0) if table.ndim > 1 else 0
    grown = np.zeros((max(len(table), max(related) + 1), *table.shape[1:]), np.float32)
    grown[: len(table)] = table
    for token, others in related.items():
        noise = _NOISE * spread * random.standard_normal(table.shape[1:])
        grown[token] = (table[others].mean(axis=0) if others else mean) + noise
    return grown


def _related(old: BaseTokenizer, new: BaseTokenizer, sample: Sequence[Pair]) -> Related:
    """A tag's are the other tags; a piece's, those of its letters without accents, and its likely translations."""
    new_ids = range(old.vocab_size, new.vocab_size)
    tags = {tag: token for tag in new.languages.tags if (token := new.id_of(tag)) is not None}
    old_tags = {tag: token for tag, token in tags.items() if token < old.vocab_size}
    companions = _companions(new, sample, old.vocab_size) if new_ids else {}

    def relatives(token: int, piece: str) -> list[int]:
        if piece in tags:
            same_script = [own for tag, own in old_tags.items() if tag.partition("_")[2] == piece.partition("_")[2]]
            return same_script or list(old_tags.values())
        return _spelling(piece, old) + companions.get(token, [])

    return {token: relatives(token, piece) for token, piece in zip(new_ids, new.pieces(new_ids), strict=True)}


def _spelling(piece: str, old: BaseTokenizer) -> list[int]:
    letters = (letter for letter in unicodedata.normalize("NFKD", piece) if not unicodedata.combining(letter))
    known = "".join(letter for letter in letters if letter != SPACE and not old.lacks(letter))
    ids = old._split([known], target=True, add_special_tokens=False)[0]
    return [token for token in ids if token < old.vocab_size and token not in (old.unknown_id, old.id_of(SPACE))]


def _companions(tokenizer: BaseTokenizer, sample: Sequence[Pair], first_new: int) -> Related:
    """The old ids that most often stand on the other side of a pair from a new one, by Dice's coefficient."""
    sides = [
        tokenizer._split([pair[side] for pair in sample], target=bool(side), add_special_tokens=False)
        for side in (0, 1)
    ]
    counts: collections.Counter[int] = collections.Counter()
    together: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for source, target in zip(*sides, strict=True):
        for own, other in ((source, target), (target, source)) if source != target else ():
            counts.update(set(own))
            known = [token for token in set(other) if token < first_new]
            for token in {token for token in own if token >= first_new}:
                together[token].update(known)

    def nearest(token: int) -> list[int]:
        dice = {other: both / (counts[token] + counts[other]) for other, both in together[token].items()}
        best = sorted(dice, key=lambda other: (-dice[other], other))[:_COMPANIONS]
        return [other for other in best if dice[other] >= dice[best[0]] / 2]

    return {token: nearest(token) for token in together}
