"""From text files to batches, in NumPy and without JAX."""
