"""Whether a config and its text still describe the run that wrote a checkpoint."""

import json
from typing import Any

from flax.traverse_util import flatten_dict

from transformer_jax.config.schema import TokenizerSection
from transformer_jax.errors import InputError

# Changing one of these would make the saved state, data position or best score mean something else.
_FIXED_KEYS = (
    "model_type",
    "seed",
    "model.",
    "tokenizer.",
    "data.max_length",
    "data.max_length_ratio",
    "data.drop_duplicates",
    "data.drop_lossy",
    "data.split.",
    "data.source_prefix",
    "data.sampling_temperature",
    "training.batch_tokens",
    "training.length_multiple",
    "training.optimizer",
    "training.init_from",
    "training.freeze",
    "training.lora",
    "training.first_new_ids",
    "validation.metric",
    "validation.tokenize",
)
_FREE_KEYS = ("model.dropout", "model.attention_dropout", "model.token_dropout")
# A record holds only those keys of the tokenizer that took effect.
_UNSET = {f"tokenizer.{name}": value for name, value in TokenizerSection()}


def require_same_task(record: dict, task: str, output_dir: str) -> None:
    """Apart from the rest, because another task would first complain of the config and the text."""
    _require_equal({"task": record["config"]["task"]}, {"task": task}, output_dir)


def require_same_run(record: dict, new_record: dict) -> None:
    """Both are a checkpoint's: the stored one, and the one that the run would write now."""
    if record["corpora"] is None:  # It has no fingerprints that today's could be compared with.
        record = record | {"corpora": new_record["corpora"]}
    then, now = _identity(record), _identity(new_record)
    if "tokenizer" not in new_record["config"]:  # Release 1 stored these keys even where they did nothing.
        then |= {key: value for key, value in now.items() if key.startswith("tokenizer.")}
    _require_equal(then, now, new_record["config"]["output_dir"])


def _require_equal(then: dict, now: dict, output_dir: str) -> None:
    # Causes come before effects: keys, then the training text, then the validation set that may be split off it.
    for key in sorted(then.keys() | now.keys(), key=lambda key: (key.startswith("the "), key)):
        if then.get(key) != now.get(key):
            change = "has changed" if key.startswith("the ") else f"was {then.get(key)}, not {now.get(key)}"
            raise InputError(
                f"cannot resume {output_dir}: {key} {change}; undo that, or choose a new output_dir "
                "(training.init_from can take the weights along)"
            )


def _identity(record: dict) -> dict[str, Any]:
    settings, corpora, description = record["config"], record["corpora"], record["description"]
    flat = _UNSET | flatten_dict(settings, sep=".")
    flat["tokenizer.extend"] = bool(flat["tokenizer.extend"])  # It is recorded as true wherever it took effect.
    identity = {key: value for key, value in flat.items() if key.startswith(_FIXED_KEYS) and key not in _FREE_KEYS}
    train, valid = (own if isinstance(own, list) else [own] for own in map(settings["data"].get, ("train", "valid")))
    return identity | {
        "the model's class or its fields": json.dumps(
            [description["family"], description["front_end"]], sort_keys=True
        ),
        "the tokenizer": description["tokenizer"] and description["tokenizer"]["sha256"],
        "the use of training.average_decay": settings["training"]["average_decay"] is None,
        "the choice of languages in data.train": _languages(train),
        "the choice of languages in data.valid": _languages(valid),
        "the corpus in data.train": corpora["train"],
        "the corpus in data.valid": corpora["valid"],
        "the weights in data.train": [files["weight"] for files in train] if len(train) > 1 else None,
    }


def _languages(corpora: list[dict | None]) -> list[list]:
    return [[(files or {}).get(key) for key in ("source_lang", "target_lang")] for files in corpora]
