"""The reports of `check`: on a config before a run, and on a model."""
