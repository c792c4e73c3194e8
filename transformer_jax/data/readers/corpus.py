# FORWARD
# ruff: noqa: F401
from transformer_jax.data.corpus import Corpus, Direction
from transformer_jax.data.readers.text import Pair, read_aligned
