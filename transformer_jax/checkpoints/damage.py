# FORWARD
# ruff: noqa: F401
from transformer_jax.checkpoints.checksums import describe_error, is_damage
