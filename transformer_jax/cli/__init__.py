"""The `transformer-jax` command: it parses and prints. JAX is imported inside each command, so `--help` is quick."""
