# FORWARD
from transformer_jax.data.tokenizers.tokenizer import Tokenizer


def SeparateTokenizers(source: Tokenizer, target: Tokenizer) -> Tokenizer:
    return Tokenizer(target.target, source_model=source.target)
