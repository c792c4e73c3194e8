# FORWARD
# ruff: noqa: F401
from transformer_jax.runtime.sharding import all_gather_on_use as gathered_on_use
from transformer_jax.runtime.sharding import needs_all_gather as is_gathered
from transformer_jax.runtime.sharding import remat_all_gathers as gathering_again
