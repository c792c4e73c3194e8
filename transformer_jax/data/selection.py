# FORWARD
# ruff: noqa: F401
from transformer_jax.data.corpus import even_sample, split_by_source, without_duplicates
