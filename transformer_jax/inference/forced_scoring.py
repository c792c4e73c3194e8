"""The probability that a model gives to each token of a given target."""

import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from transformer_jax.data.tokenizers.tokenizer import pad
from transformer_jax.decoding.buckets import bucket
from transformer_jax.decoding.program import Program, mean_probability
from transformer_jax.decoding.weights import DecodingWeights
from transformer_jax.errors import InputError
from transformer_jax.runtime import sharding

_BATCH_TOKENS = 1024


def token_scores(
    weights: DecodingWeights, max_len: int, sources: list[list[int]], starts: list[int], targets: list[list[int]]
) -> list[list[float]]:
    for number, target in enumerate(targets, start=1):
        if len(target) > max_len:
            raise InputError(f"target {number} has {len(target)} tokens, more than the model's max_len ({max_len})")

    scores: list[list[float]] = [[] for _ in sources]
    for indices, arrays in forced_batches(sources, starts, targets, max_len, _BATCH_TOKENS):
        for index, row in zip(indices, weights.full_pass(_score, *arrays), strict=False):
            scores[index] = row[: len(targets[index])].tolist()
    return scores


def forced_batches(
    sources: list[list[int]], starts: list[int], targets: list[list[int]], max_len: int, batch_tokens: int
) -> Iterator[tuple[list[int], tuple[np.ndarray, ...]]]:
    """The places of some pairs, and their sources, source masks, decoder inputs and labels, in a few shapes."""

    def padded_length(index: int) -> int:
        return min(max_len, bucket(max(len(sources[index]), len(targets[index]))))

    for length, group in itertools.groupby(sorted(range(len(sources)), key=padded_length), padded_length):
        rows = max(1, batch_tokens // length)
        while indices := list(itertools.islice(group, rows)):
            spare: list[list[int]] = [[]] * (rows - len(indices))
            src, src_mask = pad([sources[index] for index in indices] + spare, 0, length)
            labels, _ = pad([targets[index] for index in indices] + spare, 0, length)
            tgt, _ = pad([[starts[index], *targets[index][:-1]] for index in indices] + spare, 0, length)
            yield indices, (src, src_mask, tgt, labels)


@functools.partial(jax.jit, static_argnums=0)
def _score(
    program: Program, variables: tuple, src: jax.Array, src_mask: jax.Array, tgt: jax.Array, labels: jax.Array
) -> jax.Array:
    logits = program.apply(sharding.gathered(variables, program.mesh), lambda model: model(src, tgt, src_mask))
    chosen = jnp.take_along_axis(mean_probability(logits), labels[..., None], axis=-1)[..., 0]
    return sharding.replicate(chosen, program.mesh)
