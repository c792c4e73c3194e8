# FORWARD
# ruff: noqa
# fmt: off
from transformer_jax.data.arguments import as_ids as as_ids
from transformer_jax.data.arguments import as_bool as as_switch
from transformer_jax.data.arguments import as_texts as as_texts
from transformer_jax.data.arguments import as_int as as_whole_number
from transformer_jax.data.arguments import as_iterable as each
from transformer_jax.data.arguments import item_name as item_name
__all__ = ['as_ids', 'as_switch', 'as_texts', 'as_whole_number', 'each', 'item_name']
