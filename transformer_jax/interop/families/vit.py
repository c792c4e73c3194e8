"""ViT, with or without its classifier."""

from typing import Any

import numpy as np

from transformer_jax.errors import InputError
from transformer_jax.interop.config_mapping import to_config
from transformer_jax.interop.families import bert
from transformer_jax.interop.families.family import UNREAD_BY_ENCODERS, Family, Saved
from transformer_jax.interop.weight_mapping import Tensors, nested, to_tensors
from transformer_jax.model.variants.encoders import Vit

BLOCKS: dict[str, Any] = {"positions": "learned", "pre_norm": True}
SETTINGS = bert.ENCODER_SETTINGS
_LAYER = {
    "self_attention_norm": "layernorm_before",
    "self_attention/query": "attention.attention.query",
    "self_attention/key": "attention.attention.key",
    "self_attention/value": "attention.attention.value",
    "self_attention/output": "attention.output.dense",
    "feed_forward_norm": "layernorm_after",
    "feed_forward/hidden": "intermediate.dense",
    "feed_forward/output": "output.dense",
}
NAMES = {
    "patches": "vit.embeddings.patch_embeddings.projection",
    "class_token": "vit.embeddings.cls_token",
    "positions/embedding": "vit.embeddings.position_embeddings",
    **nested("encoder/layers_*", "vit.encoder.layer.*", _LAYER),
    "encoder/final_norm": "vit.layernorm",
    "classifier": "classifier",
}


def _read(saved: Saved) -> tuple[Vit, Tensors]:
    settings, tensors = saved.settings, dict(saved.tensors)
    size, patch = settings["image_size"], settings["patch_size"]
    if not (isinstance(size, int) and isinstance(patch, int)):
        raise InputError("an image_size or patch_size that is not one number is not supported")
    config = to_config(settings, SETTINGS, **BLOCKS, max_len=(size // patch) ** 2 + 1)
    for name, tensor in tensors.items():
        if name == "embeddings.patch_embeddings.projection.weight":
            tensors[name] = np.moveaxis(tensor, 1, -1).reshape(len(tensor), -1)
        elif name in ("embeddings.cls_token", "embeddings.position_embeddings"):
            tensors[name] = tensor.squeeze()
    names = settings.get("id2label", {})
    labels = tuple(names.get(str(index), f"LABEL_{index}") for index in range(len(tensors.get("classifier.bias", ()))))
    model = Vit(config, image_size=size, patch_size=patch, channels=settings.get("num_channels", 3), labels=labels)
    return model, tensors


def _write(model: Vit, weights: Tensors) -> tuple[dict, Tensors]:
    size, patch, tensors = model.image_size, model.patch_size, to_tensors(weights, NAMES)
    for name, tensor in tensors.items():
        if name == "vit.embeddings.patch_embeddings.projection.weight":
            tensors[name] = np.moveaxis(tensor.reshape(len(tensor), patch, patch, -1), -1, 1)
        elif name == "vit.embeddings.cls_token":
            tensors[name] = tensor[None, None]
        elif name == "vit.embeddings.position_embeddings":
            tensors[name] = tensor[None, : (size // patch) ** 2 + 1]
    settings = {"image_size": size, "patch_size": patch, "num_channels": model.channels}
    if not model.labels:
        bare = {name.removeprefix("vit."): tensor for name, tensor in tensors.items()}
        return {"architectures": ["ViTModel"], **settings}, bare
    labels = {"id2label": dict(enumerate(model.labels)), "label2id": {name: i for i, name in enumerate(model.labels)}}
    return {"architectures": ["ViTForImageClassification"], **settings, **labels}, tensors


FAMILY = Family(
    title="ViT",
    settings=SETTINGS,
    names=NAMES,
    read=_read,
    prefix="vit.",
    skipped=(r"pooler\..*",),
    only={"qkv_bias": True},
    known=("image_size", "patch_size", "num_channels", "encoder_stride", "pooler_act", "pooler_output_size"),
    models=(Vit,),
    blocks=BLOCKS,
    carried=("max_len", *UNREAD_BY_ENCODERS),
    write=_write,
)
