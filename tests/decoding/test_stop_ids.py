import jax
import jax.numpy as jnp
import numpy as np
import pytest

import transformer_jax as tj

END, STOP, WORD = 0, 1, 2


def search(probabilities, rows=1, **options):
    def step(tokens, cache):
        return jnp.tile(jnp.log(jnp.array(probabilities)), (len(tokens), 1)), cache

    return tj.beam_search(step, jnp.zeros(rows), jnp.full(rows, WORD), eos_id=END, max_length=3, **options)


def test_greedy_search_ends_only_where_one_stop_id_is_the_likeliest_token():
    assert search([0.1, 0.5, 0.4], beam_size=1, stop_ids=[STOP]).tokens[0, 0, :2].tolist() == [WORD, END]
    assert search([0.3, 0.3, 0.4], beam_size=1, stop_ids=[STOP]).tokens[0, 0].tolist() == [WORD] * 3


def test_a_stop_id_in_a_prefix_is_written():
    result = search([0.1, 0.2, 0.7], beam_size=1, stop_ids=[STOP], prefix=jnp.array([[STOP, WORD]]))
    assert result.tokens[0, 0].tolist() == [STOP, WORD, WORD]


def test_a_sample_ends_with_the_probability_of_all_stop_ids():
    result = search([0.2, 0.3, 0.5], rows=2000, key=jax.random.key(0), min_length=0, stop_ids=[STOP])
    assert np.mean(result.lengths == 1) == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("stop_ids", [1, ["</s>"], [-1], [3]])
def test_what_is_no_list_of_ids_is_refused(stop_ids):
    with pytest.raises(tj.InputError, match="stop_ids"):
        search([0.2, 0.3, 0.5], stop_ids=stop_ids)
