"""The error for mistakes that the caller can fix."""


class InputError(ValueError):
    """A file, setting or argument that cannot be used. The message names the cause and the fix."""
