"""The arithmetic that training does."""

from transformer_jax.model.config import TransformerConfig


def training_flops(config: TransformerConfig, source_tokens: int, target_tokens: int) -> float:
    """Six operations for each weight that a real token meets. Attention's own products are left out."""
    d_model, width = config.d_model, config.head_width
    query_and_output = 2 * d_model * width * config.num_heads
    key_and_value = 2 * d_model * width * (config.num_kv_heads or config.num_heads)
    experts = config.experts_per_token if config.num_experts > 1 else 1
    layer = query_and_output + key_and_value + experts * (2 + config.gated) * d_model * config.d_ff
    source = config.num_encoder_layers * layer + config.num_decoder_layers * key_and_value
    cross = query_and_output if source_tokens else 0  # A language model has no source.
    target = config.num_decoder_layers * (layer + cross) + d_model * config.tgt_vocab_size
    return 6.0 * (source * source_tokens + target * target_tokens)
