# FORWARD
# ruff: noqa: F401
from transformer_jax.checkpoints.store import RUN_PARTS, saved_steps
