import itertools

from hypothesis import given
from hypothesis import strategies as st

from transformer_jax.data.corpus import Corpus, even_sample, split_by_source, without_duplicates

pairs = st.lists(st.tuples(st.text("aAbc", min_size=1, max_size=3), st.text("xy", max_size=2)), min_size=1, max_size=40)


def corpus(pairs):
    return Corpus.of("pairs", lambda: pairs)


@given(pairs, pairs, st.integers(0, 9), st.integers(0, 9))
def test_a_split_loses_no_pair_shares_no_source_and_ignores_the_order(first, second, test_size, valid_size):
    *held, rest = split_by_source([corpus(first), corpus(second)], [test_size, valid_size])
    parts = [[*rest[0], *rest[1]], *([*itertools.chain(*part)] for part in held)]
    assert sorted(pair for part in parts for pair in part) == sorted(first + second)
    sources = [{source.lower() for source, _ in part} for part in parts]
    assert sum(map(len, sources)) == len(set.union(*sources))
    assert len(parts[1]) >= min(test_size, len(first + second)) and len(sources[1]) <= test_size
    *again, _ = split_by_source([corpus((first + second)[::-1])], [test_size, valid_size])
    assert [sorted(itertools.chain(*part)) for part in again] == [sorted(part) for part in parts[1:]]


@given(pairs)
def test_the_first_of_equal_pairs_is_kept(pairs):
    spaced = [(f" {source}", target) for source, target in pairs]
    assert list(without_duplicates(corpus(pairs + spaced))) == list(dict.fromkeys(pairs))


def test_a_sample_of_long_documents_is_bounded_in_characters():
    books = Corpus.of("books", lambda: [("a" * 900_000, "")] * 150)
    assert len(even_sample([books])) == 50 and len(even_sample([books], 10)) == 10
