"""From text files to packed batches, in NumPy."""
