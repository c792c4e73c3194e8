# FORWARD
from transformer_jax.ops.matmul import *  # noqa: F403
