"""Telling a damaged file from a read that failed. Only damage may be set aside or rebuilt."""

import re

import safetensors

_OF_BAD_CONTENT = (FileNotFoundError, ValueError, LookupError, TypeError, safetensors.SafetensorError)
# TensorStore raises a ValueError for everything, with the status in its text. OS error 2 is "no such file".
_OF_THE_SYSTEM = re.compile(
    r"\b(ABORTED|CANCELLED|DEADLINE_EXCEEDED|INTERNAL|PERMISSION_DENIED|RESOURCE_EXHAUSTED|UNAUTHENTICATED|UNAVAILABLE"
    r"|UNIMPLEMENTED|CURL error|OS error (?!2\b))|HTTP response code: (?!404|416)|^[45]\d\d\b"
)


def root_cause(error: BaseException) -> BaseException:
    """Orbax wraps an error up to twice."""
    if isinstance(error, BaseExceptionGroup):
        return root_cause(error.exceptions[0])
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return root_cause(cause) if cause else error


def is_damage(error: BaseException) -> bool:
    """Whether a file is missing or has the wrong content. Other OS errors, and errors of unknown types, are not."""
    cause = root_cause(error)
    return isinstance(cause, _OF_BAD_CONTENT) and not _OF_THE_SYSTEM.search(str(cause))


def one_line(error: BaseException) -> str:
    cause = root_cause(error)
    return str(cause).partition("\n")[0].partition(" [")[0][:300] or type(cause).__name__
