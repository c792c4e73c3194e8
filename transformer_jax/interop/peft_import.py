"""Reading a LoRA adapter that the `peft` library saved, and merging it into the tensors of its base model."""

import dataclasses
import re
from collections.abc import Callable

import numpy as np

from transformer_jax.checkpoints.tensor_files import copy_to_host, read_json
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, local_or_remote
from transformer_jax.interop.families.family import Family
from transformer_jax.interop.weight_files import read_file
from transformer_jax.interop.weight_mapping import Tensors

CONFIG, SAFE_WEIGHTS, PICKLED_WEIGHTS = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
PREFIX = "base_model.model."  # Of every tensor's name.

_FOLLOWED = (
    "peft_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "rank_pattern", "alpha_pattern",
    "use_rslora", "init_lora_weights", "ensure_weight_tying",
)  # fmt: skip
# These say which tensors the file holds, describe the adapter's origin, or matter only in training.
_HARMLESS = (
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias",
    "lora_bias", "task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "eva_config",
    "runtime_config", "megatron_core", "qalora_group_size",
    "fan_in_fan_out",  # peft overrules it with the type of each layer.
)  # fmt: skip
# Others, such as PiSSA, OLoRA and LoftQ, also change the base model's weights.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
_MERGE_IN_PEFT = "if peft can merge it, call merge_and_unload, then save_pretrained on the result and on its tokenizer"
# The tensor that a tied output layer shares is the first of these that the model has.
_TOKEN_EMBEDDINGS = ("decoder.embed_tokens", "shared", "encoder.embed_tokens", "embed_tokens", "wte")
_TENSOR_NAME = re.compile(r"(?P<module>.+?)\.(?P<part>lora_.+|(base_layer\.)?\w+)")


@dataclasses.dataclass(frozen=True)
class Adapter:
    """The contents of an adapter's two files. The tensors' names are without `PREFIX`."""

    settings: dict
    tensors: Tensors

    @property
    def base(self) -> str:
        """The folder or the name on the Hub of the model that it adapts."""
        name, revision = self.settings.get("base_model_name_or_path"), self.settings.get("revision")
        if not (name and isinstance(name, str)):
            raise InputError(f"{CONFIG} names no base model; set base_model_name_or_path in it")
        return f"{name}@{revision}" if revision and not local_or_remote(name).exists() else name

    def only(self, is_needed: Callable[[str], bool]) -> "Adapter":
        return Adapter(self.settings, {name: tensor for name, tensor in self.tensors.items() if is_needed(name)})

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        def setting(key: str, patterns: str) -> float:
            by_pattern = self.settings.get(patterns) or {}
            matches = (value for pattern, value in by_pattern.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
            return next(matches, self.settings.get(key, 8))

        try:
            rank, alpha = int(setting("r", "rank_pattern")), float(setting("lora_alpha", "alpha_pattern"))
            return rank, alpha / (rank**0.5 if self.settings.get("use_rslora") else rank)
        except (AttributeError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
            raise InputError(f"{CONFIG} has an invalid r, lora_alpha, rank_pattern or alpha_pattern") from error


def read_adapter_settings(folder: AnyPath, name: str) -> dict:
    """Refuses every kind of adapter but LoRA, and every option that is set and that merging does not follow."""
    settings = read_json(folder / CONFIG)
    if (kind := settings.get("peft_type")) != "LORA":
        raise InputError(f"{name}: PEFT adapters of peft_type {kind} are not supported, only LORA; {_MERGE_IN_PEFT}")
    unsupported = [key for key, value in settings.items() if value and key not in (*_FOLLOWED, *_HARMLESS)]
    if settings.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
        unsupported.append("init_lora_weights")
    if unsupported:
        named = ", ".join(f"{key}={settings[key]!r:.40}" + " (DoRA)" * (key == "use_dora") for key in unsupported)
        raise InputError(f"{name}: PEFT adapters with {named} are not supported; {_MERGE_IN_PEFT}")
    return settings


def read_adapter(folder: AnyPath, name: str) -> Adapter:
    settings = read_adapter_settings(folder, name)
    file = next((folder / file for file in (SAFE_WEIGHTS, PICKLED_WEIGHTS) if (folder / file).exists()), None)
    if not (tensors := file and read_file(file, name)):
        raise InputError(f"{name} has {CONFIG}, but no tensors in {SAFE_WEIGHTS} or {PICKLED_WEIGHTS}")
    return Adapter(settings, {key.removeprefix(PREFIX): tensor for key, tensor in tensors.items()})


def merge(adapter: Adapter, base: Tensors, family: Family, has_tied_output: bool) -> Tensors:
    """The tensors of a model that computes what the adapted model does. As in `base`, names lack the family's prefix.

    peft adapts modules and not weights, so changing the output layer or the embedding matrix unties the two.
    """
    output = family.names.get("output", "lm_head").removeprefix(family.prefix) + ".weight"
    embedding = next((f"{name}.weight" for name in _TOKEN_EMBEDDINGS if f"{name}.weight" in base), None)
    tied = {output: base[embedding]} if embedding and has_tied_output else {}
    modules: dict[str, Tensors] = {}
    for key, tensor in adapter.tensors.items():
        if not (match := _TENSOR_NAME.fullmatch(key)):
            raise InputError(f"the adapter's tensor {key} is not supported")
        modules.setdefault(match["module"], {})[match["part"]] = tensor
    changed: Tensors = {}
    for module, parts in modules.items():
        name = module.removeprefix(family.prefix)
        stored = {kind: (tied | base).get(f"{name}.{kind}") for kind in ("weight", "bias")}
        if name in _TOKEN_EMBEDDINGS and embedding and stored["weight"] is None:
            stored["weight"] = base[embedding]  # A file holds a shared matrix under just one of its names.
        original = {kind: tensor for kind, tensor in stored.items() if tensor is not None}
        changed |= {f"{name}.{kind}": new for kind, new in _merge_module(adapter, module, parts, original).items()}
    for key in changed.keys() - {output}:
        if any(re.fullmatch(pattern, key) for pattern in family.skipped):
            raise InputError(
                f"the adapter changes {key}, which {family.title} shares between modules or does not import; "
                + _MERGE_IN_PEFT
            )
    if embedding in changed and adapter.settings.get("ensure_weight_tying") and tied:
        return base | {output: changed[embedding]} | changed
    return (tied if embedding in changed else {}) | base | changed


def _merge_module(adapter: Adapter, module: str, parts: Tensors, original: Tensors) -> Tensors:
    """The module's `weight` and `bias`, of which only those that the adapter's tensors `parts` change."""

    def require(kind: str, shape: tuple[int, ...]) -> np.ndarray:
        if kind not in original:
            raise InputError(f"the adapter changes {module}.{kind}, which the base model lacks")
        if original[kind].shape != shape:
            raise InputError(
                f"the adapter needs {module}.{kind} to have shape {list(shape)}, "
                f"but the base model's has {list(original[kind].shape)}"
            )
        return original[kind]

    parts, changed = dict(parts), {}
    # Whole tensors come from `modules_to_save` and `bias`. peft also saves copies of embedding matrices.
    for part in [part for part in parts if not part.startswith("lora_")]:
        kind, tensor = part.removeprefix("base_layer."), parts.pop(part)
        if not np.array_equal(require(kind, tensor.shape).astype(tensor.dtype), tensor):
            if part == "base_layer.weight":
                raise InputError(f"the adapter was trained with another {module}.weight than the base model's")
            changed[kind] = tensor
    if not parts:
        return changed

    is_embedding = "lora_embedding_A" in parts and not module.endswith("embed_positions")  # BART's takes no indices.
    factors = ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A.weight", "lora_B.weight")
    if unknown := parts.keys() - {*factors, "lora_B.bias"}:
        raise InputError(f"the adapter's tensor {module}.{min(unknown)} is not supported")
    if missing := {*factors} - parts.keys():
        raise InputError(f"the adapter's tensor {module}.{min(missing)} is missing")
    (rank, scale), (down, up) = adapter.rank_and_scale(module), (parts[name].astype(np.float32) for name in factors)
    if down.shape[:-1] != (rank,) or up.shape[1:] != (rank,):
        raise InputError(f"{CONFIG} gives {module} rank {rank}, but its factors have shapes {down.shape}, {up.shape}")
    update = (scale * up) @ down
    # Embedding matrices and GPT-2's kernels are stored as `[in, out]`.
    updates = {"weight": update.T if is_embedding or re.search(r"\.c_\w+$", module) else update}
    if "lora_B.bias" in parts:
        updates["bias"] = scale * parts["lora_B.bias"].astype(np.float32)
    for kind, update in updates.items():
        changed[kind] = copy_to_host(module, changed.get(kind, require(kind, update.shape))) + update
    return changed
