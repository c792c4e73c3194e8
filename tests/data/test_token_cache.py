import pytest

from tests import damage
from transformer_jax.data.batching.encoded import encode_cached
from transformer_jax.data.corpus import Corpus
from transformer_jax.data.tokenizers.tokenizer import Tokenizer


@pytest.mark.parametrize("harm", damage.KINDS)
def test_a_cache_with_any_damaged_file_is_rebuilt_once(tmp_path, pairs, tokenizer, harm):
    corpus, builds = Corpus.of("pairs", lambda: pairs[:40]), []
    expected = [[tokenizer.encode(source) for source, _ in corpus], [tokenizer.encode_target(t) for _, t in corpus]]
    encode_cached(corpus, tokenizer, tmp_path)
    files = list(tmp_path.glob("*/*"))
    for path in files:
        harm(path)
        for _ in range(2):
            encoded = encode_cached(corpus, tokenizer, tmp_path, builds.append)
            assert expected == [
                [
                    side.ids[start : start + length].tolist()
                    for start, length in zip(side.starts, side.lengths, strict=True)
                ]
                for side in (encoded.source, encoded.target)
            ]
    assert len(builds) == len(files) == 5


def test_a_source_vocabulary_that_is_far_larger_than_the_targets_keeps_its_ids(tmp_path, tokenizer):
    source = tokenizer.target.with_pieces({f"{number}": -1.0 for number in range(70_000)} | {"龘": -1.0})
    both = Tokenizer(tokenizer.target, source_model=source)
    encoded = encode_cached(Corpus.of("pairs", lambda: [("龘", "Hund")]), both, tmp_path)
    assert encoded.source.ids.tolist() == both.encode("龘") and max(both.encode("龘")) > 2**16
