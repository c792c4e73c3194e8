"""Text in, text out: loading, translating, scoring and pictures."""
