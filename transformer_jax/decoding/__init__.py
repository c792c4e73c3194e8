"""One search over token ids, its controls, and two ways to drive it: a fixed batch, or refilled slots."""
