"""Pegasus: Marian with pre-norm, and with its sinusoids stored among the weights."""

import dataclasses

import numpy as np

from transformer_jax.data.tokenizers.pretrained import T5_MODEL, TOKENIZER_JSON, JsonVocabulary, added_token
from transformer_jax.data.tokenizers.sentencepiece_vocabulary import parse_model
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.interop import tokenizer_json
from transformer_jax.interop.families import bart, marian
from transformer_jax.interop.families.family import Saved
from transformer_jax.interop.tokenizer_files import TokenizerFolder, read_tokenizer
from transformer_jax.interop.weight_mapping import Tensors, reorder_sinusoids
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.embeddings import FIXED_POSITIONS
from transformer_jax.model.transformer import Transformer

# The ids between those of "</s>" and "<unk>". The SentencePiece model lacks them.
_RESERVED = ("<mask_1>", "<mask_2>", *(f"<unk_{number}>" for number in range(2, 103)))


def _tokenizer(folder: TokenizerFolder) -> Tokenizer | None:
    has_usual_ids = folder.settings.get("offset", len(_RESERVED)) == len(_RESERVED)
    if folder.has(TOKENIZER_JSON) or not (folder.has(T5_MODEL) and has_usual_ids):
        return read_tokenizer(folder)
    files = folder.read([T5_MODEL])
    pieces = [entry.piece for entry in parse_model(files[T5_MODEL]).pieces]
    pieces[2:2] = _RESERVED
    files[TOKENIZER_JSON] = tokenizer_json.from_published(files[T5_MODEL], pieces, map(added_token, _RESERVED))
    return folder.tokenizer(JsonVocabulary, files, folder.added_tokens())


def _sinusoids(config: TransformerConfig) -> np.ndarray:
    return FIXED_POSITIONS["sines_then_cosines"](config.max_len, config.d_model)


def _read(saved: Saved) -> tuple[Transformer, Tensors]:
    """transformers uses the stored positions. If those are not the sinusoids, they become learned positions."""
    model, tensors = bart.read_with(saved, positions="sines_then_cosines", pre_norm=True)
    sinusoids = _sinusoids(model.config)
    stored = [tensor for name, tensor in tensors.items() if name.endswith("embed_positions.weight")]
    if all(t.shape == sinusoids.shape and np.allclose(t.astype(np.float32), sinusoids, atol=1e-6) for t in stored):
        return model, tensors
    return Transformer(dataclasses.replace(model.config, positions="learned")), tensors


def _write(model: Transformer, weights: Tensors) -> tuple[dict, Tensors]:
    fixed = {f"{side}_embedding/positions/embedding": _sinusoids(model.config) for side in ("src", "tgt")}
    return bart.write_as("PegasusForConditionalGeneration", model, fixed | reorder_sinusoids(model.config, weights))


FAMILY = dataclasses.replace(
    marian.FAMILY,
    title="Pegasus",
    read=_read,
    read_tokenizer=_tokenizer,
    only={},
    known=(*bart.FAMILY.known, *bart.FAMILY.only),  # transformers reads neither.
    blocks={"positions": ("sinusoidal", "sines_then_cosines", "learned"), "pre_norm": True},
    carried=bart.FAMILY.carried,
    write=_write,
)
