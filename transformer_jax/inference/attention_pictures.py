# FORWARD
# ruff: noqa
# fmt: off
from transformer_jax.inference.attention_maps import FORMATS as FORMATS
from transformer_jax.inference.attention_maps import render as render
__all__ = ['FORMATS', 'render']
