# FORWARD
# ruff: noqa
# fmt: off
from transformer_jax.data.tokenizers.sentencepiece_vocabulary import Algorithm as Algorithm
from transformer_jax.data.tokenizers.sentencepiece_vocabulary import FILE_NAME as FILE_NAME
from transformer_jax.data.tokenizers.sentencepiece_vocabulary import MIN_VOCAB_SIZE as MIN_VOCAB_SIZE
from transformer_jax.data.tokenizers.tokenizer import Tokenizer as Tokenizer
__all__ = ['Algorithm', 'FILE_NAME', 'MIN_VOCAB_SIZE', 'Tokenizer']
