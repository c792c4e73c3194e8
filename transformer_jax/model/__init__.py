"""The Transformer as pure Flax modules.

The paper is in five files. Read them in this order: embeddings, attention, feed_forward, layers, transformer.
"""
