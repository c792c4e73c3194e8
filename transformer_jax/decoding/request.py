# FORWARD
from transformer_jax.decoding.state import *  # noqa: F403
