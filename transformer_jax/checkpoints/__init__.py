"""Saving and restoring: any tree through Orbax, a run's checkpoints, and the self-contained model folder."""
