"""Translators behind HTTP, as LibreTranslate speaks it."""
