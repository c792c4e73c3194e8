# FORWARD
from transformer_jax.data.tokenizers.pretrained import JsonVocabulary
from transformer_jax.data.tokenizers.tokenizer import Tokenizer


def JsonTokenizer(files: dict[str, bytes], settings: dict) -> Tokenizer:
    return Tokenizer(JsonVocabulary(files, settings))
