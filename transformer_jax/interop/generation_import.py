# FORWARD
# ruff: noqa
# fmt: off
from transformer_jax.interop.generation_settings import not_followed as not_followed
__all__ = ['not_followed']
