"""BART was pretrained to restore text with gaps."""

import transformer_jax as tj

print(tj.Translator.load("facebook/bart-base").translate(["The children are <mask> in the garden."]))
