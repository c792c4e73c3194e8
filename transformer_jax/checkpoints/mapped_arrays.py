# FORWARD
# ruff: noqa: F401
from transformer_jax.checkpoints.tensor_files import PlaceWeight as Place
from transformer_jax.checkpoints.tensor_files import arrays_equal as are_equal
from transformer_jax.checkpoints.tensor_files import copy_to_host as on_the_host
from transformer_jax.checkpoints.tensor_files import load_all, map_file
