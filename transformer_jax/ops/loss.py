# FORWARD
from transformer_jax.ops.cross_entropy import *  # noqa: F403
