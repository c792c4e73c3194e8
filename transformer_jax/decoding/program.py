# FORWARD
from transformer_jax.decoding.steps import *  # noqa: F403
