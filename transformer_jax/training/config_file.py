"""`tests/released`, which is never edited, imports this name from here."""

from transformer_jax.config.loading import config_keys

__all__ = ["config_keys"]
