"""Upgrades configs and checkpoint metadata from earlier releases as they are read. The files are never rewritten."""

import copy
import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping

import numpy as np

from transformer_jax import registry
from transformer_jax.errors import InputError
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.variants.decoder_only import Gpt2

FORMAT_VERSION = 2

# Version 0.1.0 stored one hash of all weights under this key of the safetensors header.
WEIGHTS_SHA256 = "sha256"
# Up to version 0.2.0, these were stored for every task, even for a task that refuses the key when a user sets it.
FORMER_DEFAULTS = {"validation.batch_size": 64}

# The values that earlier releases implied for keys that were added later.
_MISSING_TRAINING_KEYS = {
    "micro_batch_tokens": None,
    "parallel_micro_batches": 1,
    "length_multiple": 4,
    "scan_layers": False,
}
_MISSING_MODEL_KEYS = {field.name: field.default for field in dataclasses.fields(TransformerConfig)} | {"preset": None}
# Up to version 0.2.0, the metric's name decided `validation.mode`.
_MINIMIZED_METRICS = re.compile(r".*(loss|perplexity|error(_rate)?|mse|mae)|(.*[^a-z])?[wct]er")
# Up to version 0.2.0, the class `Gpt2` used these values whatever its config said.
_GPT2_FIELDS = {"scale_embeddings": False, "tie_output": True, "output_bias": False}
_JSON_FILE = re.compile(r".*\.(json|jsonl|ndjson)(\.(gz|bz2|xz|zip))?", re.IGNORECASE)


def check_version(saved: object, origin: str) -> None:
    version = saved.get("format_version") if isinstance(saved, dict) else None
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{origin} has no valid format_version, so transformer-jax did not write it")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{origin} has format_version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade transformer-jax"
        )


def upgrade_description(description: dict) -> dict:
    """A model folder's `config.json`, in the current format."""
    if description.get("format_version") == 1 and _is_gpt2(description.get("family")):
        return description | {"model": description["model"] | _GPT2_FIELDS}
    return description


def upgrade_config(settings: dict) -> dict:
    """The `config.yaml` in a run folder, which must still serve as a config. Only version 0.2.0 wrote `batching`."""
    training, data = settings.get("training"), settings.get("data")
    if isinstance(training, dict) and training.pop("batching", None) and isinstance(data, dict):
        _drop_ignored_table_keys(data)
    return settings


def upgrade_run_record(record: dict) -> dict:
    """A checkpoint's JSON record, with every entry that this release writes.

    In the result, `corpora` is None if the data has no fingerprints to check, and `notice` is a message for the user
    who resumes the run.
    """
    record = copy.deepcopy(record)
    config = record["config"]
    config["training"] = _MISSING_TRAINING_KEYS | config["training"]
    if record["format_version"] > 1:
        return record
    record.setdefault("folder", config["output_dir"])
    record["description"] = upgrade_description(record["description"])
    config.setdefault("task", "translation")
    record["row_lengths"] = []
    config["model"] = _MISSING_MODEL_KEYS | config["model"] | record["description"]["model"]
    is_minimized = _MINIMIZED_METRICS.fullmatch(config["validation"]["metric"])
    config["validation"].setdefault("mode", "min" if is_minimized else "max")
    _drop_ignored_table_keys(config["data"])
    if record["corpora"]["train"]:
        config["data"].setdefault("drop_lossy", False)  # Those releases kept pairs with unknown characters.
        if config["training"].get("batching") != "buckets":
            _migrate_long_rows(record)
        position = dict(zip(("epoch", "window", "batch"), record["progress"]["position"], strict=True))
        record["progress"]["position"] = {"global": {"json": json.dumps(position)}}
    elif not record["corpora"]["valid"] and (config["data"]["train"] or config["data"]["valid"]):
        record["corpora"] = None  # The data files of a user's task had no fingerprints.
    config["training"].pop("batching", None)
    return record


def fails_old_checksum(tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> bool:
    if WEIGHTS_SHA256 not in metadata:
        return False
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(np.ascontiguousarray(tensors[name], "<f4").data)
    return digest.hexdigest() != metadata[WEIGHTS_SHA256]


def _is_gpt2(family: object) -> bool:
    try:
        model_class = registry.look_up("model", str(family))
    except InputError:  # Whoever builds the model reports an unknown name.
        return False
    return isinstance(model_class, type) and issubclass(model_class, Gpt2)


def _drop_ignored_table_keys(data: dict) -> None:
    """Up to version 0.2.0, these settings were ignored with a warning. Now they are refused."""
    entries = (entry if isinstance(entry, list) else [entry] for entry in (data.get("train"), data.get("valid")))
    for files in (files for entry in entries for files in entry if isinstance(files, dict)):
        if _JSON_FILE.fullmatch(str(files.get("path"))):
            files.update(separator=None, header=None, quoted=None)
        if files.get("header") is False and any(isinstance(column, str) for column in files.get("columns") or ()):
            files["header"] = None


def _migrate_long_rows(record: dict) -> None:
    """Moves a run from the removed `long_rows` batching to length buckets, at the start of its shuffle window.

    Both shuffle an epoch in the same windows of pairs, but they batch the pairs of a window differently.

    The run may also have read its files by rules that no longer exist, so its fingerprints cannot be compared.
    """
    epoch, window, _ = record["progress"]["position"]
    record["progress"]["position"], record["corpora"] = [epoch, window, 0], None
    record["notice"] = (
        "This run was saved with long_rows batches, which no longer exist. Its weights, optimizer state and step are "
        f"unchanged. It continues with length buckets from the start of window {window + 1} of epoch {epoch + 1}, so "
        "it sees some pairs again, and it takes a new fingerprint of its corpus without checking the old one"
    )
