"""One search over token ids, and two ways to run it: on a fixed batch, or with continuous batching."""
