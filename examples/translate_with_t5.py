"""T5 and Flan-T5 are told their task by a source prefix."""

import transformer_jax as tj

for name in ("google-t5/t5-small", "google/flan-t5-small"):
    translator = tj.Translator.load(name, source_prefix="translate English to German:")
    print(name, translator.translate(["The house is wonderful."], beam_size=4))
