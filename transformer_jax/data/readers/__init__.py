"""From files to texts and pairs of texts."""
