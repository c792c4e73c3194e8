# FORWARD
# ruff: noqa
# fmt: off
from transformer_jax.tasks.run_tokenizer import tokenizer_for as tokenizer_for
from transformer_jax.tasks.run_tokenizer import with_languages_of as with_languages_of
from transformer_jax.tasks.run_tokenizer import with_only_its_prefix as with_only_its_prefix
__all__ = ['tokenizer_for', 'with_languages_of', 'with_only_its_prefix']
