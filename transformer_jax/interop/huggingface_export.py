"""Writing a folder that transformers loads, as the family that can express the model."""

from transformer_jax.checkpoints.description import Bundle, Model
from transformer_jax.checkpoints.tensor_files import write_json, write_tensors
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, new_folder
from transformer_jax.interop import tokenizer_json
from transformer_jax.interop.conventions import their_settings
from transformer_jax.interop.expressible import faults_of, refuse
from transformer_jax.interop.families import FAMILIES
from transformer_jax.interop.plain_weights import by_path, with_every_head
from transformer_jax.interop.settings import fields_of, from_config
from transformer_jax.model.config import TransformerConfig


def export_huggingface(bundle: Bundle, path: AnyPath) -> None:
    model = bundle.model
    config = getattr(model, "architecture", model.config)
    model_type = _model_type(model, config)
    family, weights = FAMILIES[model_type], by_path(bundle.variables)
    if "num_kv_heads" not in fields_of(family.settings).values():
        weights = with_every_head(config, weights)
    own_settings, tensors = family.write(model, weights)
    settings = {"model_type": model_type, **from_config(config, family.settings), **own_settings}
    files = family.text_files(bundle)
    files.setdefault("config.json", {})
    if bundle.tokenizer and isinstance(of_tokenizer := files.get("tokenizer_config.json"), dict):
        of_tokenizer |= their_settings(bundle.tokenizer, family.conventions, tokenizer_json.NAME in files)
    with new_folder(path, last="config.json") as folder:
        write_tensors(folder / "model.safetensors", tensors, {"format": "pt"})
        for name, content in files.items():
            if isinstance(content, dict):
                write_json(folder / name, settings | content if name == "config.json" else content)
            else:
                (folder / name).write_bytes(content)


def _model_type(model: Model, config: TransformerConfig) -> str:
    """The family that can express the model. If none can, the refusal is that of the nearest."""
    faults = {
        name: faults_of(config, [*fields_of(family.settings).values(), *family.carried, "num_kv_heads"], family.blocks)
        for name, family in FAMILIES.items()
        if type(model) in family.models
    }
    if not faults:
        known = dict.fromkeys(kind.__name__ for family in FAMILIES.values() for kind in family.models)
        raise InputError(
            f"transformers has no model that runs the code of a {type(model).__name__}; "
            f"export takes exactly our classes {', '.join(known)}, and jax.export takes any"
        )
    nearest = min(faults, key=lambda name: ("positions" in faults[name], len(faults[name])))
    refuse(f"transformers' {FAMILIES[nearest].title}", faults[nearest])
    return nearest
