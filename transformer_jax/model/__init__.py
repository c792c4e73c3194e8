"""The Transformer as pure Flax modules.

Read in this order: embeddings, attention, feed_forward, layers, stacks, transformer.
"""
