"""BERT's hidden states, and one vector for a sentence."""

import transformer_jax as tj

model, variables, tokenizer = tj.load("google-bert/bert-base-uncased")
ids, is_real = tokenizer.encode_batch(["Attention Is All You Need"])
hidden = model.apply(variables, ids, is_real)
print(ids.tolist(), hidden.shape, model.apply(variables, hidden, method="pool").shape)
