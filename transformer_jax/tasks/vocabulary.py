# FORWARD
# ruff: noqa
# fmt: off
from transformer_jax.tasks.run_tokenizer import extended_if_needed as extended_if_needed
from transformer_jax.tasks.run_tokenizer import new_tokenizer as new_tokenizer
from transformer_jax.tasks.run_tokenizer import with_reserved as with_reserved
__all__ = ['extended_if_needed', 'new_tokenizer', 'with_reserved']
