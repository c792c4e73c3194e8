# FORWARD
# ruff: noqa: F401
from transformer_jax.cli.options import Plugins, load_plugin, with_plugins
