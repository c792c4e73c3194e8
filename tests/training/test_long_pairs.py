import numpy as np
import pytest

from tests.commands import losses, write_pairs
from transformer_jax.config.loading import validated
from transformer_jax.ops import attention_kernels, block_attention
from transformer_jax.training.setup import prepare_run


def test_the_defaults_keep_pairs_shaped_like_summaries_and_count_both_sides(tmp_path, pairs):
    articles = [(" ".join(pair[0] for pair in pairs[n : n + 62]), " ".join(pairs[n][1:] * 3)) for n in range(40)]
    write_pairs(tmp_path / "train", articles)
    data = {"dir": str(tmp_path), "train": {"source": "train.en", "target": "train.de"}, "max_length": 700}
    setup, _ = prepare_run(validated({"output_dir": str(tmp_path / "run"), "data": data}))
    [(kept, *_)], batch = (
        setup.task.training_corpora(setup.bundle.tokenizer),
        next(setup.task.batches(setup.bundle.tokenizer, 0)),
    )
    sources = batch.take(np.arange(batch.rows)).src
    assert len(kept) == 40 and 512 < kept.source.lengths.max() <= sources.shape[1] <= 700
    assert sources.size <= 2 * setup.config.training.batch_tokens


@pytest.mark.slow
def test_long_rows_train_in_blocks_to_the_losses_of_plain_attention(tiny_config, tmp_path, command, monkeypatch):
    monkeypatch.setattr(block_attention, "_LARGEST_BLOCK", 8)
    monkeypatch.setattr(attention_kernels, "MOST_PLAIN_SCORES", 64)
    settings = ("train", tiny_config, "model.positions=relative", "model.num_kv_heads=2")
    assert "block attention" in command(*settings).ok().err
    command(*settings, "training.attention=plain", f"output_dir={tmp_path / 'plain'}").ok()
    np.testing.assert_allclose(losses(tmp_path / "run"), losses(tmp_path / "plain"), atol=1e-4)
