"""The search on scripted models, whose logits are a table of the step and the last two tokens."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import transformer_jax as tj
from tests import formulas
from transformer_jax.decoding.options import chosen_options
from transformer_jax.decoding.sampling import top_k
from transformer_jax.decoding.steps import mean_probability

EOS, A, B, C = range(4)


@functools.cache
def compiled_search(max_length, rows, options):
    def search(table, prefix):
        def step(tokens, cache):
            position, before = cache
            return table[position, before, tokens], (position + 1, tokens)

        zeros = jnp.zeros(rows, jnp.int32)
        return tj.beam_search(
            step, (zeros, zeros), zeros, eos_id=EOS, max_length=max_length, prefix=prefix, **dict(options)
        )

    return jax.jit(search)


def search(table, rows=1, prefix=None, **options):
    """The tokens, raw score, ranking score and cap flag of every hypothesis."""
    outputs = jax.device_get(compiled_search(len(table), rows, tuple(options.items()))(table, prefix))
    hypotheses = zip(*(array.reshape(-1, *array.shape[2:]) for array in outputs), strict=True)
    return [
        (tokens[:n].tolist(), raw.sum(), score, cap) for tokens, raw, n, score, cap in hypotheses if score != -np.inf
    ]


def random_table(seed, length=4):
    return np.log(formulas.softmax(2 * np.random.RandomState(seed).randn(length, 4, 4, 4))).astype(np.float32)


def constant_table(probabilities, length):
    return np.broadcast_to(np.log(np.array(probabilities, np.float32) + 1e-30), (length, 4, 4, 4)).copy()


def token_scores(table, tokens):
    padded = [0, 0, *tokens]
    return [table[index, padded[index], padded[index + 1], token] for index, token in enumerate(tokens)]


def every_output(length):
    ended = [[*words, EOS] for count in range(1, length) for words in itertools.product((A, B, C), repeat=count)]
    return ended + [list(words) for words in itertools.product((A, B, C), repeat=length)]


def repeats(tokens, n):
    grams = [tuple(tokens[start : start + n]) for start in range(len(tokens) - n + 1)]
    return len(set(grams)) < len(grams)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"length_penalty": 1.0, "length_offset": 0},
        {"length_penalty": -0.5},
        {"no_repeat_ngram": 2},
        {"repetition_penalty": 2.0},
        {"min_length": 3},
    ],
    ids=str,
)
@given(seed=st.integers(0, 10_000))
def test_a_wide_beam_with_exact_stopping_is_exhaustive_search(options, seed):
    table, settings = random_table(seed), tj.DecodingOptions(**options)

    def ranking_score(tokens):
        factors = [settings.repetition_penalty if token in tokens[:index] else 1 for index, token in enumerate(tokens)]
        penalty = ((settings.length_offset + len(tokens)) / (settings.length_offset + 1)) ** settings.length_penalty
        return np.dot(token_scores(table, tokens), factors) / penalty

    allowed = [tokens for tokens in every_output(4) if len(tokens) > settings.min_length]
    allowed = [
        tokens for tokens in allowed if not (settings.no_repeat_ngram and repeats(tokens, settings.no_repeat_ngram))
    ]
    outputs = search(table, beam_size=108, n_best=3, exact_stopping=True, **options)
    assert [tokens for tokens, *_ in outputs] == sorted(allowed, key=ranking_score, reverse=True)[:3]
    for tokens, raw, score, hit_cap in outputs:
        assert (raw, score) == pytest.approx((sum(token_scores(table, tokens)), ranking_score(tokens)), abs=1e-4)
        assert hit_cap == (EOS not in tokens)


@given(seed=st.integers(0, 10_000))
def test_a_beam_of_one_is_greedy(seed):
    table, tokens = random_table(seed, 8), [0, 0]
    while len(tokens) < 10 and EOS not in tokens[2:]:
        tokens.append(int(table[len(tokens) - 2, tokens[-2], tokens[-1]].argmax()))
    assert search(table, beam_size=1, min_length=0)[0][0] == tokens[2:]


@pytest.mark.parametrize("exact", [False, True])
def test_the_length_penalty_decides_between_short_and_long(exact):
    table = constant_table([0, 0, 1, 0], 10)
    table[0], table[1, :, A], table[4:] = (
        constant_table([0, 0.55, 0.45, 0], 1),
        np.log([1, 1e-30, 1e-30, 1e-30]),
        constant_table([1, 0, 0, 0], 1),
    )
    assert search(table, beam_size=2, length_penalty=1.0, length_offset=0, exact_stopping=exact)[0][0] == [
        B,
        B,
        B,
        B,
        EOS,
    ]
    assert search(table, beam_size=2, length_penalty=0.0, exact_stopping=exact)[0][0] == [A, EOS]


@given(seed=st.integers(0, 10_000))
def test_exact_stopping_equals_running_to_the_cap(seed):
    table, live, finished = random_table(seed, 8), [[]], []
    for length in range(1, 9):
        options = [[*tokens, token] for tokens in live for token in range(length == 1, 4)]
        options.sort(key=lambda tokens: -sum(token_scores(table, tokens)))
        finished += [tokens for tokens in options[:2] if tokens[-1] == EOS or length == 8]
        live = [tokens for tokens in options if tokens[-1] != EOS][:2]
    best = max(finished, key=lambda tokens: sum(token_scores(table, tokens)) / ((5 + len(tokens)) / 6) ** 0.6)
    assert search(table, beam_size=2, exact_stopping=True)[0][0] == best


@pytest.mark.parametrize("options", [{"beam_size": 1}, {"beam_size": 3}, {"top_k": 1}], ids=str)
def test_an_output_is_not_empty_and_ends_cleanly_when_every_token_is_banned(options):
    table = constant_table([0.9, 0.05, 0.03, 0.02], 8)
    assert search(table, **options)[0][0] == [A, EOS]
    [(tokens, raw, _, hit_cap)] = search(table, no_repeat_ngram=1, min_length=6, banned_ids=(C,), **options)
    assert sorted(tokens) == [EOS, A, B] and tokens[-1] == EOS and not hit_cap
    assert raw == pytest.approx(np.log(0.05 * 0.03 * 0.9), abs=1e-5)


def test_each_row_starts_with_its_own_prefix():
    table = random_table(3, 6)
    outputs = search(table, rows=3, prefix=np.array([[C, C, A], [B, -1, -1], [-1, -1, -1]]), beam_size=2)
    assert (
        outputs[0][0][:3] == [C, C, A] and outputs[1][0][0] == B and outputs[2][0] == search(table, beam_size=2)[0][0]
    )
    assert outputs[0][1] == pytest.approx(sum(token_scores(table, outputs[0][0])), abs=1e-5)


@pytest.mark.parametrize("options", [{"beam_size": 1}, {"beam_size": 3}, {"top_k": 1}], ids=str)
def test_a_forced_end_takes_the_last_place_unless_the_prefix_needs_it(options):
    table, prefix = constant_table([0.01, 0.9, 0.05, 0.04], 3), np.array([[C, -1, -1], [C, C, C]])
    changes = {"force_end": True, "score_forced": False, "min_length": 3, "length_penalty": 0}
    ended, cut = search(table, rows=2, prefix=prefix, **changes, **options)
    assert (ended[0], cut[0]) == ([C, A, EOS], [C, C, C]) and ended[3] and cut[3]
    assert ended[1:3] == pytest.approx(np.log([0.04 * 0.9 * 0.01, 0.9]), abs=1e-5)


def test_renormalised_scores_leave_forbidden_tokens_out():
    table, options = constant_table([0.4, 0.1, 0.2, 0.3], 8), {"renormalize": True, "length_penalty": 0}
    [(tokens, raw, score, _)] = search(table, banned_ids=(C,), **options)
    assert tokens == [B, EOS] and (raw, score) == pytest.approx(np.log([0.2 * 0.4, 2 / 3 * 4 / 7]), abs=1e-5)
    [(tokens, _, score, _)] = search(table, banned_ids=(C,), no_repeat_ngram=1, min_length=6, **options)
    assert tokens == [B, A, EOS] and np.isfinite(score)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1.0}, [0.1, 0.2, 0.4, 0.3]),
        ({"temperature": 0.5}, [0.01, 0.04, 0.16, 0.09]),
        ({"top_k": 2}, [0, 0, 0.4, 0.3]),
        ({"top_p": 0.75}, [0, 0.2, 0.4, 0.3]),
        ({"top_k": 3, "top_p": 0.75}, [0, 0, 0.4, 0.3]),
    ],
    ids=str,
)
def test_samples_follow_the_distribution_that_was_asked_for(options, weights):
    table, expected = constant_table([0.1, 0.2, 0.4, 0.3], 2), np.array(weights) / sum(weights)
    outputs = search(table, rows=500, n_best=8, min_length=0, **options)
    for place in (0, 1):
        drawn = [tokens[place] for tokens, *_ in outputs if len(tokens) > place]
        shares = np.bincount(drawn, minlength=4) / len(drawn)
        assert abs(shares - expected).max() < 0.03 and not shares[expected == 0].any()
    assert len(outputs) == 4000 and all(
        raw == pytest.approx(sum(token_scores(table, t)), abs=1e-5) for t, raw, *_ in outputs
    )


@pytest.mark.parametrize("size", [100, 4096, 5001])
def test_top_k_in_two_stages_equals_a_sort(size):
    scores = np.random.RandomState(size).randn(3, size).astype(np.float32)
    scores[0, 10:14] += 9
    values, places = jax.jit(top_k, static_argnums=1)(scores, 4)
    assert (places == np.argsort(-scores)[:, :4]).all() and (values == -np.sort(-scores)[:, :4]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam_size": 0}, "beam_size"),
        ({"beam_size": 10**6}, "beam_size .* to 1024"),
        ({"beam_size": 2.5}, "whole number"),
        ({"beam_size": 2, "n_best": 3}, "n_best .* beam_size"),
        ({"beam_size": 2, "top_k": 5}, "beam_size cannot be combined with sampling"),
        ({"exact_stopping": True, "temperature": 1}, "exact_stopping cannot be combined"),
        ({"min_length": 9, "max_length": 5}, "min_length .* max_length"),
        ({"temperature": float("nan")}, "temperature"),
        ({"force_end": "no"}, "force_end must be true or false"),
        ({"beams": 2}, "unknown decoding option beams"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises(tj.InputError, match=message):
        tj.DecodingOptions().changed(**options)


def test_a_stored_search_setting_gives_way_to_what_is_asked():
    stored = tj.DecodingOptions(beam_size=2, exact_stopping=True)
    assert stored.changed(temperature=0.5).samples
    assert not stored.changed(early_stopping=False).exact_stopping
    assert stored.changed(n_best=3) == tj.DecodingOptions(beam_size=3, n_best=3, exact_stopping=True)


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 3},
        {"length_penalty": 2.0, "beam_size": 1},
        {"length_offset": 1, "length_penalty": 0},
        {"early_stopping": False, "top_k": 5},
        {"renormalize": True, "beam_size": 1},
    ],
    ids=str,
)
def test_an_option_that_the_others_leave_idle_is_named(options):
    with pytest.warns(UserWarning, match=f"{next(iter(options))} has no effect") as caught:
        stored = chosen_options(tj.DecodingOptions(), options)
        chosen_options(stored, {"max_length": 9})
    assert len(caught) == 1


@pytest.mark.parametrize("vocab_size", [400, 401])
@pytest.mark.parametrize("in_columns", [False, True])
def test_the_way_that_scores_lie_changes_no_result(vocab_size, in_columns):
    logits = np.random.RandomState(0).randn(5, 4, vocab_size).astype(np.float32)
    log_probs = np.asarray(mean_probability([logits], in_columns))
    np.testing.assert_allclose(np.exp(log_probs), formulas.softmax(logits), rtol=1e-5)
    _, places = top_k(joined := log_probs.reshape(5, -1), 4, 4, in_columns)
    assert places.tolist() == np.argsort(-joined)[:, :4].tolist()
