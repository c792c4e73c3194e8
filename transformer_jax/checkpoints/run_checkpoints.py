# FORWARD
# ruff: noqa: F401
from transformer_jax.checkpoints.run_folder import (
    Result,
    average_checkpoints,
    bundle_of,
    new_record,
    read_model,
    read_record,
)
from transformer_jax.checkpoints.run_folder import from_latest_intact_step as from_newest_sound
from transformer_jax.checkpoints.run_folder import latest_intact_record as newest_sound_record
from transformer_jax.checkpoints.run_layout import checkpoint_dir_of as checkpoints_of
