# FORWARD
# ruff: noqa
# fmt: off
from transformer_jax.inference.sentence_search import TooLong as TooLong
__all__ = ['TooLong']
