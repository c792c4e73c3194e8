"""Small models with random weights, one for each group of options."""

import jax
import numpy as np

import transformer_jax as tj

SIZES = {
    "src_vocab_size": 23, "tgt_vocab_size": 23, "d_model": 16, "num_heads": 4, "num_encoder_layers": 1,
    "num_decoder_layers": 2, "d_ff": 24, "max_len": 40,
}  # fmt: skip
VARIANTS = {
    "paper": {"src_vocab_size": 19},
    "pre_norm_tied": {
        "pre_norm": True, "share_embeddings": True, "tie_output": True, "padding_idx": 3,
        "positions": "sines_then_cosines",
    },
    "learned": {
        "positions": "learned", "embedding_norm": True, "activation": "gelu", "final_norm": True,
        "scale_embeddings": False,
    },
    "relative": {
        "positions": "relative", "relative_buckets": 8, "relative_max_distance": 6, "norm": "rms", "pre_norm": True,
        "use_bias": False, "gated": True, "activation": "gelu_tanh", "d_head": 6, "scale_attention": False,
        "scale_output": True, "output_bias": False,
    },
    "rotary": {"positions": "rotary", "rotary_base": 100.0, "num_kv_heads": 2, "gated": True, "activation": "silu"},
    "experts": {"num_experts": 5, "experts_per_token": 2},
}  # fmt: skip


def random_variables(module, *inputs, seed=0):
    """Unlike fresh weights, these have no zero biases or unit scales to hide a mistake behind."""
    random = np.random.RandomState(seed)
    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), *inputs))

    def draw(path, shape):
        return np.asarray(random.randn(*shape.shape) * 0.3 + (path[-1].key == "scale"), np.float32)

    return jax.tree.map_with_path(draw, shapes)


def random_model(seed=0, **options):
    model = tj.Transformer(tj.TransformerConfig(**{**SIZES, **options}))
    ids = np.zeros((1, 1), int)
    return model, random_variables(model, ids, ids, seed=seed)


def random_ids(*shape, seed=0):
    return np.random.RandomState(seed).randint(0, 19, shape).astype(np.int32)


def random_vectors(*shape, seed=0):
    return np.random.RandomState(seed).randn(*shape).astype(np.float32)
