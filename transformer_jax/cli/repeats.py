"""A flag that takes one value and is given twice."""

import collections
from typing import Any

from typer.core import TyperCommand

from transformer_jax.progress import log


class WarnsOfRepeats(TyperCommand):
    """The parser keeps the last value without a word."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(args=list(args))
        for option, count in collections.Counter(given).items():
            if count > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                log.warning("%s is given %d times, and only the last counts", option.opts[0], count)
        return super().parse_args(ctx, args)
