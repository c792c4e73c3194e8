"""What may change when a run resumes, and what may not."""

import json
from collections.abc import Mapping
from typing import Any

from transformer_jax.config.resolve import flatten
from transformer_jax.config.schema import RunConfig
from transformer_jax.errors import InputError

# Changing one of these would make the saved state, data position or best score mean something else.
_FIXED_KEYS = (
    "task", "model_type", "seed", "model.", "tokenizer.", "data.max_length", "data.max_length_ratio",
    "data.drop_duplicates", "data.drop_lossy", "data.split.", "data.source_prefix", "data.sampling_temperature",
    "training.batch_tokens", "training.length_multiple", "training.optimizer", "training.init_from", "training.freeze",
    "training.lora", "training.first_new_ids", "validation.metric", "validation.tokenize", "denoising.",
)  # fmt: skip
_DROPOUT_KEYS = ("model.dropout", "model.attention_dropout", "model.token_dropout")
# A stored config lacks the tokenizer keys that had no effect, and the keys that were added after it was written.
_DEFAULTS = flatten(RunConfig().model_dump(mode="json"))


def require_same_task(stored: Mapping[str, Any], task: str, output_dir: str) -> None:
    """Checked before the rest, because another task would first complain about the config and the data."""
    _require_equal({"task": stored["task"]}, {"task": task}, output_dir)


def require_same_settings(stored: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """Both are configs as a checkpoint stores them."""
    before, now = _fixed_settings(stored), _fixed_settings(current)
    if "tokenizer" not in current:  # The run did not make its tokenizer.
        before |= {key: value for key, value in now.items() if key.startswith("tokenizer.")}
    if before["model.preset"] is None:  # The fields of the model are compared in any case.
        now["model.preset"] = None
    _require_equal(before, now, current["output_dir"])


def require_same_model(stored: Mapping[str, Any], current: Mapping[str, Any], output_dir: str) -> None:
    """Both are descriptions of a model, as in a model folder's `config.json`."""

    def identity(description: Mapping[str, Any]) -> dict[str, Any]:
        model = json.dumps([description["family"], description["front_end"]], sort_keys=True)
        tokenizer = description["tokenizer"] and description["tokenizer"]["sha256"]
        return {"the model's class or its fields": model, "the tokenizer": tokenizer}

    _require_equal(identity(stored), identity(current), output_dir)


def require_same_data(stored: Mapping[str, Any] | None, current: Mapping[str, Any], output_dir: str) -> None:
    """Compares two results of `Task.fingerprints`. `stored` is None for an old run that has none."""
    if stored is not None:
        before, now = ({f"the corpus in data.{name}": value for name, value in d.items()} for d in (stored, current))
        _require_equal(before, now, output_dir)


def changed_settings(stored: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each changed key that affects training, validation or decoding."""
    before, now = flatten(stored), flatten(current)
    keys = [key for key in now if key in before and key.startswith(("model.", "training.", "validation.", "decoding."))]
    keys += [key for key in before | now if key.startswith("extra.")]
    return {key: (before.get(key), now.get(key)) for key in keys if before.get(key) != now.get(key)}


def _require_equal(before: dict, now: dict, output_dir: str) -> None:
    """Raises at the first difference. A config key is shown with both values; a name that starts with "the" is not."""
    for name in sorted(before.keys() | now.keys(), key=lambda name: (name.startswith("the "), name)):
        if before.get(name) != now.get(name):
            change = "has changed" if name.startswith("the ") else f"was {before.get(name)}, not {now.get(name)}"
            raise InputError(
                f"cannot resume {output_dir}: {name} {change}; undo that, or choose a new output_dir "
                "(training.init_from starts a new run from these weights)"
            )


def _fixed_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    flat = _DEFAULTS | flatten(settings)
    flat["tokenizer.extend"] = bool(flat["tokenizer.extend"])  # It is stored as true wherever it took effect.
    fixed = {key: value for key, value in flat.items() if key.startswith(_FIXED_KEYS) and key not in _DROPOUT_KEYS}
    entries = (settings["data"]["train"], settings["data"]["valid"])
    train, valid = (entry if isinstance(entry, list) else [entry] for entry in entries)
    return fixed | {
        "the use of training.average_decay": settings["training"]["average_decay"] is None,
        "the choice of languages in data.train (source_lang and target_lang)": _languages(train),
        "the choice of languages in data.valid (source_lang and target_lang)": _languages(valid),
        "the weights in data.train": [files["weight"] for files in train] if len(train) > 1 else None,
    }


def _languages(corpora: list[dict | None]) -> list[list]:
    return [[(files or {}).get(key) for key in ("source_lang", "target_lang")] for files in corpora]
