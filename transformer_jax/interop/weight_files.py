"""The files in which transformers keeps weights: safetensors or PyTorch's pickles, in one file or in shards."""

import re
import zipfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np

from transformer_jax.checkpoints.tensor_files import map_file, read_json, read_tensors_and_metadata
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, local_file
from transformer_jax.interop.weight_mapping import Tensors

_SAFE, _PICKLED = "model.safetensors", "pytorch_model.bin"
# A model has one of these, each a file of weights or an index of shards.
USUAL_FILES = (_SAFE, "model.safetensors.index.json")
_PREFERRED = (
    *USUAL_FILES, _PICKLED, "pytorch_model.bin.index.json",
    # A diffusion pipeline may have only a 16-bit variant.
    "model.bf16.safetensors", "model.safetensors.index.bf16.json",
    "model.fp16.safetensors", "model.safetensors.index.fp16.json",
)  # fmt: skip
_SAFE_TORCH = "2.6"  # Before it, a file could run code in spite of `weights_only` (CVE-2025-32434).
_CPU_WHEELS = "https://download.pytorch.org/whl/cpu"
_CONVERT = "with transformers: call from_pretrained on the model and its tokenizer, then save_pretrained on both"


def preferred_file(file_names: Collection[str]) -> str | None:
    """The file of weights, or the index of shards, to read."""
    return next((file for file in _PREFERRED if file in file_names), None)


def weight_files(folder: AnyPath, encoder_only: bool = False) -> list[AnyPath]:
    """The files to read, of which a shard may be missing. Empty if the folder has no weights."""
    first = next((folder / name for name in _PREFERRED if (folder / name).exists()), None)
    if first is None or first.suffix != ".json":
        return [first] if first else []
    weight_map = read_json(first).get("weight_map", {})
    for shard in weight_map.values() if isinstance(weight_map, dict) else [weight_map]:
        if not (isinstance(weight_map, dict) and isinstance(shard, str) and re.fullmatch(r"[^/\0]+\.\w+", shard)):
            raise InputError(f"{first}: weight_map must name files in the same folder, not {shard!r:.80}")
    names = _needed_by_encoder(weight_map) if encoder_only else weight_map
    return [folder / shard for shard in sorted({weight_map[name] for name in names})]


def require_weights(file_names: Collection[str], name: str) -> str:
    """`preferred_file`. Refuses a model whose files, going by their names, hold no weights that we can read."""
    if not (first := preferred_file(file_names)):
        raise InputError(f"{name} has neither {_SAFE} nor {_PICKLED}; if it has other weights, convert them {_CONVERT}")
    if first.startswith(_PICKLED):
        _torch(name)
    return first


def read_weights(folder: AnyPath, name: str, encoder_only: bool = False) -> Tensors:
    require_weights([path.name for path in folder.iterdir()], name)
    tensors: Tensors = {}
    for path in weight_files(folder, encoder_only):
        tensors |= read_file(path, name, is_encoder_tensor if encoder_only else None)
    return {key: tensors[key] for key in _needed_by_encoder(tensors)} if encoder_only else tensors


def read_file(path: AnyPath, name: str, is_needed: Callable[[str], bool] | None = None) -> Tensors:
    return _read_pickled(path, name) if path.suffix == ".bin" else read_tensors_and_metadata(path, is_needed)[0]


def is_encoder_tensor(name: str) -> bool:
    return not re.match(r"(model\.)?decoder\.|lm_head\.|final_logits_bias", name)


def _needed_by_encoder(names: Collection[str]) -> list[str]:
    """A file may store a shared embedding matrix under the decoder's name alone."""
    needed = [name for name in names if is_encoder_tensor(name)]
    if any(name.endswith(("shared.weight", "embed_tokens.weight")) for name in needed):
        return needed
    return needed + [name for name in names if name.endswith("decoder.embed_tokens.weight")]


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
