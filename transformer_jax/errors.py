"""The one error that is the caller's to mend."""


class InputError(ValueError):
    """A file, setting or argument that cannot be used. The message names it and says what to do."""
