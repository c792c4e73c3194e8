"""An OPUS-MT model, by name or as a folder: python translate_with_marian.py MODEL "A sentence."

Many of them have only pickled weights on the Hub; the error then says how to convert them.
"""

import sys

import transformer_jax as tj

print(tj.Translator.load(sys.argv[1]).translate(sys.argv[2:]))
