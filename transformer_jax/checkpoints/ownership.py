# FORWARD
# ruff: noqa: F401
from transformer_jax.checkpoints.run_folder import OWNER_FILE, refuse_another_runs_checkpoints
from transformer_jax.checkpoints.run_folder import claim_checkpoints as claim
