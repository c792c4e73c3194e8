# FORWARD
# ruff: noqa: F401
from transformer_jax.data.readers.compression import (
    COMPRESSIONS,
    as_plain_file,
    format_of,
    open_bytes,
    require_bounded_size,
    require_bounded_zip,
)
