"""The report of `check MODEL`: whether a saved model is intact, and behaves as a Transformer must."""

import functools
from collections.abc import Iterator

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.checkpoints.model_folder import has_checksums, is_model_folder
from transformer_jax.checkpoints.run_folder import read_record
from transformer_jax.checkpoints.run_layout import MODEL, RECORD, checkpoint_dir_of
from transformer_jax.checkpoints.shapes import count_weights
from transformer_jax.checkpoints.store import Checkpoint, DamagedCheckpoint, saved_steps
from transformer_jax.data.tokenizers.languages import format_codes
from transformer_jax.files import AnyPath, local_or_remote
from transformer_jax.findings import Finding
from transformer_jax.inference import probes
from transformer_jax.inference.load_model import is_a_model, read_bundle
from transformer_jax.model.base import Model


def verify(path: str) -> Iterator[Finding]:
    """Loading itself refuses a missing file or tensor, a wrong checksum, and a tokenizer other than the saved one."""
    bundle = read_bundle(path)
    folder = local_or_remote(path)
    saved = folder if is_a_model(folder) else folder / MODEL
    yield _weights(bundle, saved if is_model_folder(saved) else None)
    if saved != folder:
        yield from _checkpoints(checkpoint_dir_of(folder))
    yield _tokenizer(bundle)
    model, variables = bundle.model, jax.device_put(bundle.variables)
    outputs = jax.tree.leaves(jax.jit(model.apply)(variables, *model.example_inputs()))
    problem = "the model gives NaN" if any(np.isnan(output).any() for output in outputs) else None
    yield Finding("Output", "computed for the model's example inputs", problem)
    topics = probes.topics_for(model)
    for topic in topics:
        yield _behavior(model, variables, topic)
    if not topics:
        reason = "the model is neither a Transformer nor a LanguageModel"
        yield Finding("Behavior", f"padding, causality and the cache are not checked, because {reason}")


def _behavior(model: Model, variables: dict, topic: str) -> Finding:
    what = probes.TOPICS[topic]
    try:
        change, is_rounding = probes.measure(jax.jit(functools.partial(probes.change, model, topic, None)), variables)
    except probes.USER_CODE_ERRORS as error:
        return Finding(topic, f"not checked, because the model does not take the probe: {probes.summary(error)}")
    text = f"{what} changes the logits by {change:.1e} of the largest"
    return Finding(topic, text, None if is_rounding else f"{what} changes the logits")


def _weights(bundle: Bundle, folder: AnyPath | None) -> Finding:
    tensors = flatten_dict(bundle.variables["params"], sep="/")
    broken = [name for name, tensor in tensors.items() if not np.isfinite(tensor).all()]
    text = f"{count_weights(bundle.model):,} in {len(tensors)} tensors, each of the config's shape"
    if folder:
        text += "; checksum compared" if has_checksums(folder) else "; no checksum is stored"
    return Finding("Parameters", text, f"tensor {broken[0]} holds NaN or infinite values" if broken else None)


def _checkpoints(directory: str) -> Iterator[Finding]:
    for step in saved_steps(directory):
        try:
            checkpoint = Checkpoint(directory, step)
            read_record(checkpoint)
            for part in set(checkpoint.parts) - {RECORD}:
                checkpoint.read_to_host([part])
        except DamagedCheckpoint as error:
            yield Finding(f"Step {step}", "damaged", str(error))
        else:
            yield Finding(f"Step {step}", "checksums compared" if checkpoint.checksums else "no checksum is stored")


def _tokenizer(bundle: Bundle) -> Finding:
    tokenizer, rows = bundle.tokenizer, bundle.model.config.tgt_vocab_size
    if tokenizer is None:
        return Finding("Tokenizer", "none")
    special = (tokenizer.pad_id, tokenizer.start_id, tokenizer.eos_id, *tokenizer.forced_ids)
    problem = None if all(0 <= token < rows for token in special) else "a special id is outside the vocabulary"
    sides = {"from": tokenizer.source_languages, "into": tokenizer.target_languages}
    languages = "".join(f"; {word} {format_codes(codes)}" for word, codes in sides.items() if codes)
    return Finding("Tokenizer", f"{tokenizer.vocab_size:,} ids, for a vocabulary of {rows:,}{languages}", problem)
