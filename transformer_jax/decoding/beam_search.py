# FORWARD
from transformer_jax.decoding.traceable import *  # noqa: F403
