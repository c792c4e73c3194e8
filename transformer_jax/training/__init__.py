"""The optimiser, the step, and the loop that the `train` command runs around them."""
