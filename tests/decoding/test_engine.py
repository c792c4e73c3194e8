"""The engine against the plain search, which has one padded batch and reorders its whole cache."""

import functools
from unittest import mock

import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests.models import VARIANTS, random_model
from transformer_jax.data.tokenizers.tokenizer import pad
from transformer_jax.decoding import engine
from transformer_jax.decoding.search_state import Request
from transformer_jax.decoding.steps import _STEPS_PER_CHECK
from transformer_jax.decoding.weights import DecodingWeights
from transformer_jax.model import attention
from transformer_jax.ops import cpu_decoding

START, EOS = 1, 2


def random_sources(lengths):
    random = np.random.RandomState(0)
    return [random.randint(3, 19, length).tolist() for length in lengths]


def slot_search(model, variables, requests, batch_size, static_shapes=False, workers=1, fine=False, **options):
    weights, banned = DecodingWeights(model, variables), np.zeros(23, bool)
    decoder = engine.Engine(weights, EOS, static_shapes=static_shapes)
    decoder._is_warm = fine  # Without compiling every shape.
    with mock.patch.object(engine, "_slots_and_workers", lambda *_: (batch_size, workers)):
        results = {
            request.index: hypotheses
            for request, hypotheses in decoder.run(requests, tj.DecodingOptions(**options), banned)
        }
    return [results[index].tokens[0, : results[index].lengths[0]].tolist() for index in range(len(requests))]


def plain_search(model, variables, sources, cap, **options):
    @jax.jit
    def run(src, mask):
        cache = model.apply(
            variables, model.apply(variables, src, mask, method="encode"), cap, mask, method="init_cache"
        )
        step = functools.partial(model.apply, variables, method="decode_step")
        return tj.beam_search(step, cache, np.full(len(src), START), eos_id=EOS, max_length=cap, **options)

    results = jax.device_get(run(*pad(sources, 0)))
    return [tokens[0, : lengths[0]].tolist() for tokens, lengths in zip(results.tokens, results.lengths, strict=True)]


@pytest.mark.parametrize(("variant", "beam_size"), [("paper", 1), ("relative", 3), ("rotary", 2), ("experts", 2)])
def test_refilled_slots_give_what_the_plain_search_does(variant, beam_size):
    model, variables = random_model(**{**VARIANTS[variant], "output_bias": True, "num_decoder_layers": 1})
    variables["params"]["output"]["bias"][EOS] += 1
    sources = random_sources([*range(1, 20), 7, 7])
    expected = plain_search(model, variables, sources, 20, beam_size=beam_size)
    requests = [Request(index, source, START, 20) for index, source in enumerate(sources)]
    for workers in (1, 2):
        assert slot_search(model, variables, requests, 3, workers=workers, beam_size=beam_size) == expected


@pytest.mark.parametrize(("fields", "beam_size"), [(VARIANTS["relative"], 3), ({"num_kv_heads": 1}, 1)])
def test_skipping_the_unused_entries_of_a_large_cache_changes_nothing(fields, beam_size, monkeypatch):
    monkeypatch.setattr(cpu_decoding, "_MIN_KEYS_IN_A_ROW", 1)
    monkeypatch.setattr(attention, "attend_to_used_entries", spy := mock.Mock(wraps=attention.attend_to_used_entries))
    model, variables = random_model(**fields | {"num_decoder_layers": 1, "max_len": 61})
    sources = random_sources(range(1, 8))
    expected = plain_search(model, variables, sources, 50, beam_size=beam_size)
    assert not spy.called
    requests = [Request(index, source, START, 50) for index, source in enumerate(sources)]
    assert slot_search(model, variables, requests, 3, beam_size=beam_size) == expected
    assert spy.called


@pytest.mark.parametrize(
    ("static_shapes", "fine", "steps"), [(False, False, 1), (True, False, 1), (False, True, 1), (False, False, 3)]
)
def test_growing_shrinking_and_restarting_change_nothing(static_shapes, fine, steps, monkeypatch):
    monkeypatch.setitem(_STEPS_PER_CHECK, "cpu", steps)  # A GPU takes several.
    model, variables = random_model(max_len=300, num_decoder_layers=1)
    variables["params"]["output"]["bias"][EOS] = -20
    sources, caps = random_sources([20, 19, 18, 17, 5, 4, 3, 2]), [140, 135, 40, 131, 3, 20, 70, 9]
    requests = [
        Request(index, source, START, cap) for index, (source, cap) in enumerate(zip(sources, caps, strict=True))
    ]
    expected = [
        tokens[:cap]
        for tokens, cap in zip(plain_search(model, variables, sources, 140, beam_size=1), caps, strict=True)
    ]
    assert slot_search(model, variables, requests, 4, static_shapes, fine=fine, beam_size=1) == expected


def test_required_terms_appear_and_leave_other_sentences_alone():
    model, variables = random_model(num_decoder_layers=1)
    random, sources = np.random.RandomState(1), random_sources(range(1, 25))
    terms = [[random.randint(3, 7, random.randint(1, 4)).tolist() for _ in range(index % 4)] for index in range(24)]
    requests = [Request(index, sources[index], START, 12, terms=terms[index]) for index in range(24)]
    results = slot_search(model, variables, requests, 3, beam_size=2)
    assert all(
        bytes(term) in bytes(tokens) for tokens, required in zip(results, terms, strict=True) for term in required
    )
    assert results[::4] == plain_search(model, variables, sources[::4], 12, beam_size=2)
