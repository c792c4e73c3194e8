"""Word alignments between a source and its translation, read from the cross-attention."""

import concurrent.futures
import dataclasses
import difflib
import functools
import threading
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.decoding.steps import Program
from transformer_jax.decoding.weights import DecodingWeights
from transformer_jax.inference.scoring import forced_batches
from transformer_jax.inference.sentence_search import Translation
from transformer_jax.inference.text.words import Span, word_spans
from transformer_jax.runtime import sharding

_BATCH_TOKENS = {"cpu": 128}
_ACCELERATOR_BATCH_TOKENS = 2048
_SHARPNESS = 4
_WEIGHT_OF_ORDER = 1e-3


class Pair(NamedTuple):
    """A source and the model's output for it, with the words of each."""

    tokenizer: Tokenizer
    source: str
    source_words: Sequence[Span]
    target: str
    target_words: Sequence[Span]
    target_ids: list[int]


@dataclasses.dataclass(frozen=True)
class Aligner:
    weights: DecodingWeights
    max_len: int
    max_source_tokens: int
    cancel: threading.Event | None = None

    def __call__(self, pairs: Sequence[Pair]) -> list[Float[np.ndarray, "target_words source_words"]]:
        """For each pair, how strongly each target word is linked to each source word. Each row sums to 1."""
        sources = [
            pair.tokenizer.truncate(pair.tokenizer.encode(pair.source), self.max_source_tokens) for pair in pairs
        ]
        links = self.token_links(
            sources, [pair.tokenizer.start_id for pair in pairs], [pair.target_ids for pair in pairs]
        )
        if not all(map(len, links)):
            warnings.warn("the model's cross-attention shows no weights, so words are aligned by order", stacklevel=2)
        return list(map(_word_links, pairs, sources, links))

    def aligned(
        self, texts: list[str], tokenizers: list[Tokenizer], results: list[list[Translation]]
    ) -> list[list[Translation]]:
        """Fills in the `alignment` of raw translations."""
        pairs = [
            Pair(tokenizer, text, word_spans(text), output.text, word_spans(output.text), output.ids)
            for text, tokenizer, outputs in zip(texts, tokenizers, results, strict=True)
            for output in outputs
        ]
        alignments = (
            [(pair.source_words[row.argmax()], word) for word, row in zip(pair.target_words, links, strict=True)]
            for pair, links in zip(pairs, self(pairs), strict=True)
        )
        return [[dataclasses.replace(output, alignment=next(alignments)) for output in outputs] for outputs in results]

    def token_links(self, sources: list[list[int]], starts: list[int], targets: list[list[int]]) -> list[np.ndarray]:
        by_index, tokens = {}, _BATCH_TOKENS.get(jax.default_backend(), _ACCELERATOR_BATCH_TOKENS)
        for indices, (src, src_mask, tgt, _) in forced_batches(sources, starts, targets, self.max_len, tokens):
            if self.cancel and self.cancel.is_set():
                raise concurrent.futures.CancelledError
            weights = self.weights.full_pass(_attention, src, src_mask, tgt)
            for index, heads in zip(indices, weights, strict=False):
                by_index[index] = heads[..., : len(targets[index]), : len(sources[index])]
        return [by_index[index] for index in range(len(sources))]


@functools.partial(jax.jit, static_argnums=0)
def _attention(
    program: Program, variables: tuple, src: Array, src_mask: Array, tgt: Array
) -> Float[Array, "batch heads target source"]:
    """The cross-attention weights of all layers' heads. A custom attention that sows no weights adds no head."""
    variables = sharding.all_gather_weights(variables, program.mesh)
    sown = program.apply(variables, lambda model: model(src, tgt, src_mask), mutable="attention")
    heads = [jnp.zeros((len(src), 0, tgt.shape[1], src.shape[1]))] + [
        weights
        for path, weights in jax.tree.leaves_with_path([collections for _, collections in sown])
        if "cross_attention" in jax.tree_util.keystr(path)
    ]
    return sharding.replicate(jnp.concatenate(heads, axis=1), program.mesh)


def _word_links(pair: Pair, source_ids: list[int], heads: np.ndarray) -> np.ndarray:
    if not (pair.source_words and pair.target_words):
        return np.ones((len(pair.target_words), len(pair.source_words)))
    of_source = _overlaps(pair.source_words, _token_spans(pair.tokenizer.source_side, source_ids, pair.source))
    of_target = _overlaps(pair.target_words, _token_spans(pair.tokenizer, pair.target_ids, pair.target))
    of_target /= np.maximum(of_target.sum(axis=1, keepdims=True), 1)
    # A head attends to a word's source either when the model predicts the word, or a step later, when it is input.
    later = np.concatenate([heads[:, 1:], 0 * heads[:, :1]], axis=1)
    views = of_target.astype(np.float32) @ np.stack([heads, later]) @ of_source.T.astype(np.float32)
    # Without any attention, words keep their order.
    positions = [(np.arange(count) + 0.5) / count for count in views.shape[2:]]
    is_read = [end > start for start, end in pair.source_words]
    in_order = _WEIGHT_OF_ORDER * np.exp(-8 * abs(positions[0][:, None] - positions[1])) * is_read + 1e-12
    # Each head is weighted by its agreement with the mean of all heads, so heads that align nothing drop out.
    mean = _balanced(views[0].sum(axis=0) + in_order) * is_read
    agreement = (views * (mean - mean.mean(axis=0))).sum(axis=(2, 3))
    weights = np.maximum(agreement.max(axis=0), 0) ** 2
    chosen = views[agreement.argmax(axis=0), np.arange(len(heads))]
    links = _balanced(np.tensordot(weights / max(weights.sum(), 1e-9), chosen, 1) + in_order) ** _SHARPNESS
    return links / links.sum(axis=1, keepdims=True)


def _balanced(links: np.ndarray) -> np.ndarray:
    """Each row sums to 1. A source word that all rows attend to, such as a full stop, counts for less."""
    links = links / links.sum(axis=0) ** 0.75
    return links / links.sum(axis=1, keepdims=True)


def _token_spans(tokenizer: Tokenizer, ids: list[int], text: str) -> np.ndarray:
    """Each token's span in `text`. The decoded ids may have a prefix, and other forms of some characters."""
    decoded = tokenizer.decode(ids)
    sizes = [len(tokenizer.decode(ids[:count]).rstrip("\ufffd")) for count in range(len(ids) + 1)]
    ends = np.minimum(np.maximum.accumulate(sizes), len(decoded))
    if decoded.endswith(text):
        positions = ends - (len(decoded) - len(text))
    else:  # From the end, so that a prefix is not taken for the text.
        blocks = difflib.SequenceMatcher(None, decoded[::-1], text[::-1], autojunk=False).get_matching_blocks()
        corners = [(0, 0), *((a + step, b + step) for a, b, size in blocks for step in (0, size))]
        positions = len(text) - np.interp(len(decoded) - ends, *np.transpose(corners))
    return np.stack([positions[:-1], positions[1:]], axis=-1)


def _overlaps(words: Sequence[Span], tokens: np.ndarray) -> Float[np.ndarray, "words tokens"]:
    """The share of each token that belongs to each word."""
    spans = np.reshape(words, (-1, 1, 2))
    shared = np.maximum(0, np.minimum(spans[..., 1], tokens[:, 1]) - np.maximum(spans[..., 0], tokens[:, 0]))
    return shared / np.maximum(shared.sum(axis=0), 1e-9)
