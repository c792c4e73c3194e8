"""From ids to packed batches."""
