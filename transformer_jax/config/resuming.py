"""Whether a config and its text still describe the run that wrote a checkpoint."""

from typing import Any

from flax.traverse_util import flatten_dict

from transformer_jax.config.defaults import DEVICE_KEYS
from transformer_jax.errors import InputError

# Changing one of these would make the saved state, data position or best score mean something else.
_FIXED_KEYS = (
    "seed",
    "model.",
    "tokenizer.",
    "data.max_length",
    "data.max_length_ratio",
    "data.drop_duplicates",
    "data.split.",
    "data.source_prefix",
    "training.batch_tokens",
    "training.length_multiple",
    "training.optimizer",
    "training.init_from",
    "training.freeze",
    "training.lora",
    "validation.metric",
    "validation.tokenize",
)
_FREE_KEYS = ("model.dropout", "model.attention_dropout", "model.token_dropout")


def require_same_run(record: dict, settings: dict, corpora: dict) -> None:
    """`settings` is the resolved config, and `corpora` has the text's fingerprints."""
    then, now = _identity(record["config"], record["corpora"]), _identity(settings, corpora)
    # Causes come before effects: keys, then the training text, then the validation set that may be split off it.
    for key in sorted(then.keys() | now.keys(), key=lambda key: (key.startswith("the "), key)):
        if then.get(key) != now.get(key):
            change = "has changed" if key.startswith("the ") else f"was {then.get(key)}, not {now.get(key)}"
            raise InputError(
                f"cannot resume {settings['output_dir']}: {key} {change}; undo that, or choose a new output_dir "
                "(training.init_from can take the weights along)"
            )


def _identity(settings: dict, corpora: dict) -> dict[str, Any]:
    flat = DEVICE_KEYS | flatten_dict(settings, sep=".")
    identity = {key: value for key, value in flat.items() if key.startswith(_FIXED_KEYS) and key not in _FREE_KEYS}
    train = settings["data"]["train"]
    return identity | {
        "the use of training.average_decay": settings["training"]["average_decay"] is None,
        "the corpus in data.train": corpora["train"],
        "the corpus in data.valid": corpora["valid"],
        "the weights in data.train": [files["weight"] for files in train] if len(corpora["train"]) > 1 else None,
    }
