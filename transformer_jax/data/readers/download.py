# FORWARD
# ruff: noqa: F401
from transformer_jax.data.download import (
    MULTI30K_SHA256,
    MULTI30K_URL,
    WMT14_CHECKSUMS,
    WMT14_PARTS,
    WMT14_URL,
    download_multi30k,
    download_wmt14,
)
