"""An HTTP server for translators, compatible with LibreTranslate's API."""
