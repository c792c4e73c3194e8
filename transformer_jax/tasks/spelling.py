# FORWARD
# ruff: noqa
# fmt: off
from transformer_jax.tasks.run_tokenizer import losses_in as losses_in
__all__ = ['losses_in']
