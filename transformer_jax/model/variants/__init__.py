"""Variants from later papers: decoder-only and encoder-only models, mixtures of experts, LoRA and position schemes."""
