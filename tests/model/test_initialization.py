import jax
import numpy as np
import pytest

import transformer_jax as tj
from transformer_jax.interop.families import t5
from transformer_jax.interop.weight_mapping import flat_weights, to_tensors

SIZES = {
    "src_vocab_size": 200, "tgt_vocab_size": 200, "d_model": 96, "num_heads": 8, "d_head": 32, "d_ff": 320,
    "num_encoder_layers": 1, "num_decoder_layers": 1, "relative_buckets": 128,
}  # fmt: skip
IDS = np.random.default_rng(0).integers(200, size=(4, 16))


@pytest.mark.parity
def test_t5_starts_with_the_standard_deviations_of_transformers():
    import torch
    import transformers

    model = tj.Transformer(tj.TransformerConfig(**SIZES, **t5.BLOCKS, gated=True, activation="gelu_tanh"))
    ours = to_tensors(flat_weights(jax.jit(model.init)(jax.random.key(0), IDS, IDS)), t5.NAMES)
    torch.manual_seed(0)
    sizes = {"vocab_size": 200, "d_model": 96, "num_heads": 8, "d_kv": 32, "d_ff": 320, "num_layers": 1}
    config = transformers.T5Config(**sizes, relative_attention_num_buckets=128, feed_forward_proj="gated-gelu")
    theirs = transformers.T5ForConditionalGeneration(config).state_dict()
    # transformers draws the output layer with a deviation of 1, which saturates the softmax. This is t5x's value.
    assert ours.pop("lm_head.weight").std() == pytest.approx(96**-0.5, rel=0.05)
    for name, weight in ours.items():
        assert weight.std() == pytest.approx(theirs[name.replace(".wi.", ".wi_1.")].std().item(), rel=0.1), name


@pytest.mark.parametrize("fields", [t5.BLOCKS | {"tie_output": True}, {"scale_attention": False}])
def test_unscaled_attention_starts_unsaturated(fields):
    model = tj.Transformer(tj.TransformerConfig(**SIZES | fields))

    @jax.jit
    def first_pass(key):
        logits, recorded = model.apply(model.init(key, IDS, IDS), IDS, IDS, mutable="attention")
        return tj.cross_entropy(logits, IDS[:, ::-1]), recorded["attention"]["encoder"]

    loss, recorded = first_pass(jax.random.key(0))
    [weights] = jax.tree.leaves(recorded)
    assert weights.max(axis=-1).mean() < 0.4  # It is above 0.7 with Xavier's queries.
    assert loss < np.log(200) + 1.5
