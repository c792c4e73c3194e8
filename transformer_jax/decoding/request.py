"""One sentence to search for, and the arrays that several of them become."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from transformer_jax.decoding.state import FREE, Constraints, Sampling


@dataclasses.dataclass(frozen=True)
class Request:
    """`index` is the caller's name for it, and the rest is as in `Constraints`.

    A language model's `source` is its prompt without the last token, which is the `start`.
    """

    index: int
    source: Sequence[int]
    start: int
    max_length: int
    prefix: Sequence[int] = ()
    key: tuple[int, int] = (0, 0)
    terms: Sequence[Sequence[int]] = ()
    candidates: int = 1
    sampling: Sampling = Sampling()  # noqa: RUF009  It is immutable.


def terms_shape(requests: Sequence[Request]) -> tuple[int, int]:
    count = max((len(request.terms) for request in requests), default=0)
    longest = max((len(term) for request in requests for term in request.terms), default=1)
    return -(-count // 4) * 4, -(-longest // 8) * 8


def constraints_of(requests: Sequence[Request], count: int, length: int, terms_shape: tuple[int, int]) -> Constraints:
    """With `count` rows, of which the first are those of `requests`."""
    start, max_length, candidates, top_k = np.ones((4, count), np.int32)
    (temperature, top_p), keys = np.ones((2, count), np.float32), np.zeros((count, 2), np.uint32)
    prefix, terms = (np.full((count, *shape), FREE, np.int32) for shape in ((length,), terms_shape))
    for row, request in enumerate(requests):
        start[row], max_length[row], candidates[row] = request.start, request.max_length, request.candidates
        keys[row], (temperature[row], top_k[row], top_p[row]) = request.key, request.sampling
        prefix[row, : len(request.prefix)] = request.prefix
        for number, term in enumerate(request.terms):
            terms[row, number, : len(term)] = term
    sampling = Sampling(temperature, top_k, top_p)
    return Constraints(start, max_length, prefix, keys, terms, candidates, sampling)  # type: ignore[arg-type]
