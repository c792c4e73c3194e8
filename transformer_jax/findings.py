"""A line of a report from `check`."""

from typing import NamedTuple


class Finding(NamedTuple):
    """`problem`, if there is one, says what is wrong and how to fix it."""

    topic: str
    text: str
    problem: str | None = None
