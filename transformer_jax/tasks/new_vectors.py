# FORWARD
# ruff: noqa
# fmt: off
from transformer_jax.tasks.new_embeddings import with_embeddings_for as with_vectors_for
__all__ = ['with_vectors_for']
