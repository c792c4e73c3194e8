# FORWARD
# ruff: noqa
# fmt: off
from transformer_jax.data.tokenizers.languages import format_codes as listed
__all__ = ['listed']
