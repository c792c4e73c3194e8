"""The tokens that transformers adds to a tokenizer from files beside it."""

from typing import Any

from transformer_jax.checkpoints.tensor_files import read_json
from transformer_jax.files import AnyPath

_CONFIG, _LIST, _ROLES = FILE_NAMES = ("tokenizer_config.json", "added_tokens.json", "special_tokens_map.json")
_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def read_added_tokens(folder: AnyPath) -> dict[str, dict]:
    """Each token's fields by its id. As in transformers, the two older files count only if the config lists none."""

    def read(name: str) -> dict:
        return read_json(folder / name) if (folder / name).exists() else {}

    config = read(_CONFIG)
    if "added_tokens_decoder" in config:
        listed = config["added_tokens_decoder"].items()
        return {token: {name: fields[name] for name in _FIELDS if name in fields} for token, fields in listed}
    roles = [value for name, value in (config | read(_ROLES)).items() if name.endswith(("_token", "special_tokens"))]
    special = {_content(entry) for role in roles for entry in (role if isinstance(role, list) else [role])}
    return {
        str(token): {"content": content, "special": content in special, "normalized": content not in special}
        for content, token in read(_LIST).items()
    }


def _content(entry: Any) -> Any:
    return entry.get("content") if isinstance(entry, dict) else entry
