# FORWARD
# ruff: noqa
# fmt: off
from transformer_jax.interop.generation_settings import for_ctranslate2 as for_ctranslate2
from transformer_jax.interop.generation_settings import how_to_choose_languages as how_to_choose_languages
__all__ = ['for_ctranslate2', 'how_to_choose_languages']
