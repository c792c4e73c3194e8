# FORWARD
# ruff: noqa
# fmt: off
from transformer_jax.data.tokenizers.sentencepiece_vocabulary import FILE_NAME as FILE_NAME
from transformer_jax.data.tokenizers.tokenizer import Tokenizer as Tokenizer
__all__ = ['FILE_NAME', 'Tokenizer']
