"""Telling a damaged file from a read that failed. Only damage may be set aside or rebuilt."""

import re
import sys

import safetensors

_OF_BAD_CONTENT = (FileNotFoundError, ValueError, LookupError, TypeError, safetensors.SafetensorError)
# TensorStore raises a ValueError for everything, with the status in its text. OS error 2 is "no such file".
_OF_THE_SYSTEM = re.compile(
    r"\b(ABORTED|CANCELLED|DEADLINE_EXCEEDED|INTERNAL|PERMISSION_DENIED|RESOURCE_EXHAUSTED|UNAUTHENTICATED|UNAVAILABLE"
    r"|UNIMPLEMENTED|CURL error|OS error (?!2\b))|HTTP response code: (?!404|416)|^[45]\d\d\b"
)


def is_damage(error: BaseException) -> bool:
    """Whether a file is missing or has the wrong content. Other OS errors, and errors of unknown types, are not."""
    *wrappers, cause = _chain(error)
    errors = [cause, *(wrapper for wrapper in wrappers if type(wrapper) is not Exception)]
    return all(isinstance(one, _OF_BAD_CONTENT) and not _OF_THE_SYSTEM.search(str(one)) for one in errors)


def describe_error(error: BaseException) -> str:
    cause = _chain(error)[-1]
    return str(cause).partition("\n")[0].partition(" [")[0][:300] or type(cause).__name__


def _chain(error: BaseException) -> list[BaseException]:
    """`error` and its causes, for Orbax wraps an error up to twice. One that our caller is handling is no cause."""
    if isinstance(error, BaseExceptionGroup):
        return _chain(error.exceptions[0])
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return [error, *(_chain(cause) if cause and cause is not sys.exception() else ())]
