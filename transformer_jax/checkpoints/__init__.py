"""Saving and restoring: Orbax checkpoints (`store`), run folders, and self-contained model folders."""
