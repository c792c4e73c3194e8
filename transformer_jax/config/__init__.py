"""A run's config: its keys, its file, its defaults, and what may change when the run resumes."""
