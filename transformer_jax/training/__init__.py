"""The training step, and the loop that the `train` command runs around it."""
