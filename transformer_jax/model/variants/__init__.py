"""Variants from later papers: decoder-only and encoder-only models, experts, LoRA, positions and Gemma's layers."""
