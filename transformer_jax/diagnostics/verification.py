"""The report of `check MODEL`: whether a saved model is whole, and behaves as a Transformer must."""

import functools
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.checkpoints.model_folder import CHECKSUM, WEIGHTS
from transformer_jax.checkpoints.shapes import count_weights
from transformer_jax.checkpoints.tensor_files import checksum, read_metadata
from transformer_jax.findings import Finding
from transformer_jax.inference.loading import read_bundle
from transformer_jax.model.transformer import Transformer

_LENGTH = 12
_TOLERANCE = 1e-3  # Of the largest logit. Rounding in float32 stays a hundred times below it.


def verify(path: str) -> Iterator[Finding]:
    """Loading itself refuses a missing file or tensor, and a tokenizer other than the saved one."""
    bundle = read_bundle(path)
    yield _weights(bundle, Path(path).expanduser())
    yield _tokenizer(bundle)
    if not isinstance(bundle.model, Transformer):
        yield Finding("Behaviour", "not checked, because the model is not an encoder-decoder")
        return
    with jax.default_matmul_precision("highest"):
        changes = _changes(bundle.model, jax.device_put(bundle.variables))
    for (topic, what), change in changes.items():
        text = f"{what} changes the logits by {change:.1e} of the largest"
        yield Finding(topic, text, None if change <= _TOLERANCE else f"{what} changes the logits")


def _weights(bundle: Bundle, folder: Path) -> Finding:
    tensors = flatten_dict(bundle.variables["params"], sep="/")
    file = next((path for path in (folder / WEIGHTS, folder / "model" / WEIGHTS) if path.exists()), None)
    stored, problem = file and read_metadata(file).get(CHECKSUM), None
    if broken := [name for name, tensor in tensors.items() if not np.isfinite(tensor).all()]:
        problem = f"tensor {broken[0]} holds NaN or infinite values"
    elif stored and stored != checksum(tensors):
        problem = f"{file} is damaged: its values differ from those that were saved"
    text = f"{count_weights(bundle.model):,} in {len(tensors)} tensors, each of the config's shape"
    return Finding("Parameters", text + ("; checksum compared" if stored else "; no checksum is stored"), problem)


def _tokenizer(bundle: Bundle) -> Finding:
    tokenizer, rows = bundle.tokenizer, bundle.model.config.tgt_vocab_size
    if tokenizer is None:
        return Finding("Tokenizer", "none")
    special = (tokenizer.pad_id, tokenizer.start_id, tokenizer.eos_id, *tokenizer.forced_ids)
    problem = None if all(0 <= token < rows for token in special) else "a special id is outside the vocabulary"
    return Finding("Tokenizer", f"{tokenizer.vocab_size:,} ids, for a vocabulary of {rows:,}", problem)


def _changes(model: Transformer, variables: dict) -> dict[tuple[str, str], float]:
    """How far each thing that must not matter moves the logits of the first half of a random target."""
    config, random = model.config, np.random.RandomState(0)
    length = min(_LENGTH, config.max_len)
    half = max(1, length // 2)
    src, tgt = (random.randint(size, size=(2, length)) for size in (config.src_vocab_size, config.tgt_vocab_size))
    is_real = np.broadcast_to(np.arange(length) < half, src.shape)
    apply = jax.jit(model.apply)
    expected = apply(variables, src[:, :half], tgt[:, :half])
    found = {
        ("Padding", "padding"): apply(variables, src, tgt, is_real, is_real),
        ("Causality", "a later token"): apply(variables, src[:, :half], tgt),
        ("Cache", "decoding step by step"): jax.jit(functools.partial(_stepwise, model))(variables, src[:, :half], tgt),
    }
    scale = max(float(abs(expected).max()), 1e-9)
    return {name: float(abs(logits[:, :half] - expected).max()) / scale for name, logits in found.items()}


def _stepwise(model: Transformer, variables: dict, src: jax.Array, tgt: jax.Array) -> jax.Array:
    bound = functools.partial(model.apply, variables)
    cache = bound(bound(src, method="encode"), tgt.shape[1], method="init_cache")
    _, logits = jax.lax.scan(lambda cache, tokens: bound(tokens, cache, method="decode_step")[::-1], cache, tgt.T)
    return jnp.moveaxis(logits, 0, 1)
