# FORWARD
from transformer_jax.ops.layer_stack import *  # noqa: F403
