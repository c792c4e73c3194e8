# FORWARD
# ruff: noqa
# fmt: off
from transformer_jax.data.tokenizers.languages import CODE as CODE
from transformer_jax.data.tokenizers.languages import matching_codes as fitting
from transformer_jax.data.tokenizers.languages import is_same_language as is_same_language
from transformer_jax.data.tokenizers.languages import format_codes as listed
from transformer_jax.data.tokenizers.languages import shortest_code as shortest
__all__ = ['CODE', 'fitting', 'is_same_language', 'listed', 'shortest']
