# FORWARD
from transformer_jax.model.variants.encoders import *  # noqa: F403
