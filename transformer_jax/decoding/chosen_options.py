# FORWARD
from transformer_jax.decoding.options import *  # noqa: F403
