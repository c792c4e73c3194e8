# FORWARD
# ruff: noqa
# fmt: off
from transformer_jax.inference.scoring import best_pairs as best_pairs
from transformer_jax.inference.scoring import mean_scores as mean_scores
__all__ = ['best_pairs', 'mean_scores']
