"""BERT, without its pre-training heads."""

from typing import Any

from transformer_jax.interop.config_mapping import Settings, to_config
from transformer_jax.interop.families.family import UNREAD_BY_ENCODERS, Family, Saved
from transformer_jax.interop.weight_mapping import Tensors, nested, to_tensors
from transformer_jax.model.variants.encoders import Bert

BLOCKS: dict[str, Any] = {"positions": "learned"}
ENCODER_SETTINGS: Settings = {
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "intermediate_size": "d_ff",
    "num_hidden_layers": "num_encoder_layers",
    "hidden_dropout_prob": ("dropout", 0.0),
    "attention_probs_dropout_prob": ("attention_dropout", 0.0),
    "layer_norm_eps": ("norm_epsilon", 1e-12),
    "hidden_act": ("activation", "gelu"),
}
SETTINGS: Settings = {
    **ENCODER_SETTINGS,
    "vocab_size": "src_vocab_size",
    "max_position_embeddings": "max_len",
    "hidden_dropout_prob": ("dropout", 0.1),
    "attention_probs_dropout_prob": ("attention_dropout", 0.1),
}
# Left by Google's original checkpoints; transformers reads none of them.
_OBSOLETE = (
    "directionality", "pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers", "pooler_size_per_head",
    "pooler_type",
)  # fmt: skip
_LAYER = {
    "self_attention/query": "attention.self.query",
    "self_attention/key": "attention.self.key",
    "self_attention/value": "attention.self.value",
    "self_attention/output": "attention.output.dense",
    "self_attention_norm": "attention.output.LayerNorm",
    "feed_forward/hidden": "intermediate.dense",
    "feed_forward/output": "output.dense",
    "feed_forward_norm": "output.LayerNorm",
}
NAMES = {
    "tokens": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "positions": "embeddings.position_embeddings",
    "embedding_norm": "embeddings.LayerNorm",
    **nested("encoder/layers_*", "encoder.layer.*", _LAYER),
    "pooler": "pooler.dense",
}


def _read(saved: Saved) -> tuple[Bert, Tensors]:
    tensors = {
        name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): tensor
        for name, tensor in saved.tensors.items()
    }
    config, types = to_config(saved.settings, SETTINGS, **BLOCKS), saved.settings.get("type_vocab_size", 2)
    return Bert(config, num_token_types=types, has_pooler="pooler.dense.weight" in tensors), tensors


def _write(model: Bert, weights: Tensors) -> tuple[dict, Tensors]:
    return {"architectures": ["BertModel"], "type_vocab_size": model.num_token_types}, to_tensors(weights, NAMES)


FAMILY = Family(
    title="BERT",
    settings=SETTINGS,
    names=NAMES,
    read=_read,
    prefix="bert.",
    skipped=(r"cls\..*", r"embeddings\.position_ids"),
    only={"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False},
    known=("type_vocab_size", *_OBSOLETE),
    models=(Bert,),
    blocks=BLOCKS,
    carried=UNREAD_BY_ENCODERS,
    write=_write,
)
