"""The files in which transformers keeps weights: safetensors or PyTorch's pickles, in one file or in shards."""

import re
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from transformer_jax.checkpoints.tensor_files import map_file, read_json, read_tensors_and_metadata
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, local_file
from transformer_jax.interop.weight_mapping import Tensors

ADAPTER = "adapter_config.json"
_SAFE, _PICKLED, _INDEX = "model.safetensors", "pytorch_model.bin", ".index.json"
_PREFERRED = (_SAFE, _SAFE + _INDEX, _PICKLED, _PICKLED + _INDEX)
SAFE_PATTERNS = ["model*.safetensors", _SAFE + _INDEX]
PICKLED_PATTERNS = ["pytorch_model*.bin", _PICKLED + _INDEX]
_SAFE_TORCH = "2.6"  # Before it, a file could run code in spite of `weights_only` (CVE-2025-32434).
_CPU_WHEELS = "https://download.pytorch.org/whl/cpu"
_CONVERT = "with transformers: call from_pretrained on the model and its tokenizer, then save_pretrained on both"


def weight_files(folder: AnyPath) -> list[AnyPath]:
    """The files to read, of which a shard may be missing. Empty if the folder has no weights."""
    first = next((folder / name for name in _PREFERRED if (folder / name).exists()), None)
    if first is None or not first.name.endswith(_INDEX):
        return [first] if first else []
    weight_map = read_json(first).get("weight_map", {})
    for shard in weight_map.values() if isinstance(weight_map, dict) else [weight_map]:
        if not (isinstance(weight_map, dict) and isinstance(shard, str) and re.fullmatch(r"[^/\0]+\.\w+", shard)):
            raise InputError(f"{first}: weight_map must name files in the same folder, not {shard!r:.80}")
    return [folder / shard for shard in sorted(set(weight_map.values()))]


def require_weights(file_names: Collection[str], name: str) -> None:
    """Refuses a model whose files, going by their names, hold no weights that we can read."""
    first = next((file for file in _PREFERRED if file in file_names), None)
    if first is None:
        raise InputError(f"{name} has neither {_SAFE} nor {_PICKLED}; if it has other weights, convert them {_CONVERT}")
    if first.startswith(_PICKLED):
        _torch(name)


def read_weights(folder: AnyPath, name: str) -> Tensors:
    require_weights([path.name for path in folder.iterdir()], name)
    tensors: Tensors = {}
    for path in weight_files(folder):
        tensors |= _read_pickled(path, name) if path.suffix == ".bin" else read_tensors_and_metadata(path)[0]
    return tensors


def refuse_adapter(folder: AnyPath, name: str) -> None:
    if (folder / ADAPTER).exists():
        base = read_json(folder / ADAPTER).get("base_model_name_or_path") or "its base model"
        raise InputError(
            f"{name} holds a PEFT adapter for {base}, which must be merged first; load it with peft, call "
            "merge_and_unload, then save_pretrained on the result and on its tokenizer, into a new folder"
        )


def _torch(name: str) -> Any:
    try:
        import torch
    except ImportError:
        torch = None  # type: ignore[assignment]
    if torch is None or torch.__version__ < _SAFE_TORCH:  # Its version compares as a version, not as text.
        raise InputError(
            f"{name} has only pickled weights ({_PICKLED}), which need PyTorch: "
            f"pip install 'torch>={_SAFE_TORCH}' --index-url {_CPU_WHEELS} (the CUDA build can replace JAX's cuDNN), "
            f"or convert them elsewhere {_CONVERT}"
        )
    return torch


def _is_plain_zip(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())


def _view_in_file(tensor: Any, content: Any) -> np.ndarray:
    """With `torch.load(mmap=True)`, the pages that were read would stay in memory, which doubles the peak."""
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    start = tensor.untyped_storage()._checkpoint_offset + tensor.storage_offset() * dtype.itemsize
    return np.ndarray(tuple(tensor.shape), dtype, content, start, [step * dtype.itemsize for step in tensor.stride()])


def _read_pickled(path: AnyPath, name: str) -> Tensors:
    torch = _torch(name)
    try:
        with local_file(path) as file:
            if _is_plain_zip(file):
                state, content = torch.load(file, map_location="meta", weights_only=True), map_file(file)
                if all(getattr(tensor.untyped_storage(), "_checkpoint_offset", None) for tensor in state.values()):
                    return {key: _view_in_file(tensor, content) for key, tensor in state.items()}
            # An old file, or an old PyTorch, does not give the tensors' offsets.
            state = torch.load(file, map_location="cpu", weights_only=True)
        return {key: tensor.detach().float().numpy() for key, tensor in state.items()}
    except Exception as error:  # Unpickling can raise anything, and PyTorch's message advises the unsafe way.
        raise InputError(
            f"cannot read {path}: it is missing, cut off or damaged, or has other pickled objects than tensors; "
            f"fetch it again, or if you trust it, convert it {_CONVERT}"
        ) from error
