"""Paragraphs, placeholders and HTML, around a model that translates sentences."""
