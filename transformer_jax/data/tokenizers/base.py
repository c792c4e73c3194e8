# FORWARD
# ruff: noqa
# fmt: off
from transformer_jax.data.tokenizers.tokenizer import Tokenizer as BaseTokenizer
from transformer_jax.data.tokenizers.tokenizer import pad as pad
__all__ = ['BaseTokenizer', 'pad']
