"""The report of `check MODEL`: whether a saved model is whole, and behaves as a Transformer must."""

import functools
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from transformer_jax.checkpoints.description import Bundle, Model
from transformer_jax.checkpoints.model_folder import CHECKSUM, WEIGHTS
from transformer_jax.checkpoints.shapes import count_weights
from transformer_jax.checkpoints.tensor_files import checksum, read_metadata
from transformer_jax.findings import Finding
from transformer_jax.inference import probes
from transformer_jax.inference.loading import read_bundle


def verify(path: str) -> Iterator[Finding]:
    """Loading itself refuses a missing file or tensor, and a tokenizer other than the saved one."""
    bundle = read_bundle(path)
    yield _weights(bundle, Path(path).expanduser())
    yield _tokenizer(bundle)
    model, variables = bundle.model, jax.device_put(bundle.variables)
    outputs = jax.tree.leaves(jax.jit(model.apply)(variables, *model.example_inputs()))
    problem = "the model gives NaN" if any(np.isnan(output).any() for output in outputs) else None
    yield Finding("Output", "computed for the model's example inputs", problem)
    topics = probes.topics_for(model)
    for topic in topics:
        yield _behaviour(model, variables, topic)
    if not topics:
        reason = "the model is neither a Transformer nor a LanguageModel"
        yield Finding("Behaviour", f"padding, causality and the cache are not checked, because {reason}")


def _behaviour(model: Model, variables: dict, topic: str) -> Finding:
    what = probes.TOPICS[topic]
    try:
        change, is_rounding = probes.measure(jax.jit(functools.partial(probes.change, model, topic, None)), variables)
    except probes.MISFITS as error:
        return Finding(topic, f"not checked, because the model does not take the probe: {probes.summary(error)}")
    text = f"{what} changes the logits by {change:.1e} of the largest"
    return Finding(topic, text, None if is_rounding else f"{what} changes the logits")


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
