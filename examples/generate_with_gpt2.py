"""GPT-2 continues a text, greedily or by sampling."""

import transformer_jax as tj

gpt2 = tj.load("openai-community/gpt2")
print(tj.generate(*gpt2, ["A translator's job is"], max_length=20))
print(tj.generate(*gpt2, ["A translator's job is"], max_length=20, top_k=40, seed=1))
