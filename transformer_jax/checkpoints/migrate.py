"""The one place that upgrades stored records as they are read. The files themselves are never rewritten."""

import dataclasses
import re

from transformer_jax.errors import InputError
from transformer_jax.model.config import TransformerConfig

FORMAT_VERSION = 1

# An earlier release stored these for every task, even one that refuses the key when a user sets it.
FORMER_DEFAULTS = {"validation.batch_size": 64}
# What a run had in place of the keys that its release did not know.
_TRAINING = {"batching": "long_rows", "micro_batch_tokens": None, "length_multiple": 4, "scan_layers": False}
_MODEL = {field.name: field.default for field in dataclasses.fields(TransformerConfig)}
# Up to version 0.2.0, the metric's name decided `validation.mode`.
_MINIMIZED = re.compile(r".*(loss|perplexity|error(_rate)?|mse|mae)|(.*[^a-z])?[wct]er")


def check_version(saved: object, origin: str) -> None:
    version = saved.get("format_version") if isinstance(saved, dict) else None
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{origin} has no valid format_version, so transformer-jax did not write it")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{origin} has format_version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade transformer-jax"
        )


def upgrade_run_record(record: dict) -> dict:
    """A checkpoint's JSON record, with every entry that this release writes."""
    config = {"task": "translation"} | record["config"]
    validation = {"mode": "min" if _MINIMIZED.fullmatch(config["validation"]["metric"]) else "max"}
    for section, missing in (("model", _MODEL), ("training", _TRAINING), ("validation", validation)):
        config[section] = missing | config[section]
    if record["corpora"]["train"]:  # Up to version 0.2.0, a run trained on pairs of which its tokenizer lost text.
        config["data"] = {"drop_lossy": False} | config["data"]
    # Up to version 0.2.0, a run did not record its absolute folder.
    return {"folder": config["output_dir"]} | record | {"config": config}
