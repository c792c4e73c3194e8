# FORWARD
# ruff: noqa
# fmt: off
from transformer_jax.inference.evaluation import Rouge as Rouge
__all__ = ['Rouge']
