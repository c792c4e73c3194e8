"""A model's languages, and how it is told them."""

import dataclasses
import re
from typing import Literal

from transformer_jax.data.tokenizers import language_codes
from transformer_jax.data.tokenizers.arguments import as_text
from transformer_jax.errors import InputError

Side = Literal["source", "target"]

OWN_TAG = ">>{}<<"  # Marian's, so that transformers reads ours too.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Languages:
    """
    Attributes:
        tag: The token for a language, with `{}` for its code. Empty if the model is not told them.
        source_tag: Where the source language's tag stands: "first" in the source, or "last", after its end token.
        target_tag: Where the target language's stands: "forced" as the output's first token, as the decoder's "start",
            first in the "source", or in the source's "text", where a user may write it too.
        sources, targets: The codes of each side. With none, that side takes any.
        source, target: The chosen ones; in a saved model, the defaults.
        directions: Those that it was trained on, if they are known.
        prefixes: The source, the target and the source prefix of each direction that the model is told in words.
    """

    tag: str = ""
    source_tag: Literal["first", "last"] | None = None
    target_tag: Literal["forced", "start", "source", "text"] | None = None
    sources: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    source: str | None = None
    target: str | None = None
    directions: tuple[tuple[str, str], ...] = ()
    prefixes: tuple[tuple[str, str, str], ...] = ()

    @property
    def tags(self) -> list[str]:
        codes = (*(self.sources if self.source_tag else ()), *(self.targets if self.target_tag else ()))
        return [self.tag.format(code) for code in dict.fromkeys(codes)]

    @property
    def convention(self) -> tuple:
        return self.tag, self.source_tag, self.target_tag

    def known(self, side: Side) -> tuple[str, ...]:
        return self.sources if side == "source" else self.targets

    def default(self, side: Side) -> str | None:
        known = self.known(side)
        return getattr(self, side) or (known[0] if len(known) == 1 else None)

    def find(self, side: Side, code: str | None) -> str | None:
        """The model's own code for a user's, or for None its default. None if the side takes any language."""
        if not (known := self.known(side)):
            return None
        if code is None:
            if default := self.default(side):
                return default
            raise InputError(
                f"the model has several {side} languages, so set {side}_lang (--{side}-lang) to one: "
                f"{language_codes.listed(known)}"
            )
        found = language_codes.fitting(as_text(code, f"{side}_lang").strip(), known)
        if not found:
            raise InputError(f"the model has no {side} language {code!r:.40}; {language_codes.near(code, known)}")
        if len(found) > 1:
            raise InputError(f"{side}_lang {code!r} fits {' and '.join(found)}; choose one")
        return found[0]

    def chosen(self, source_lang: str | None, target_lang: str | None) -> "Languages":
        source, target = self.find("source", source_lang), self.find("target", target_lang)
        return dataclasses.replace(self, source=source, target=target)

    def chosen_tag(self, side: Side) -> str:
        return self.tag.format(self.find(side, None))

    def written_tag(self, text: str) -> str | None:
        """The tag that a user has put at the start of a source."""
        pattern = re.escape(self.tag).replace(re.escape("{}"), f"({language_codes.CODE})")
        match = re.match(pattern, text) if self.target_tag == "text" else None
        return match[0] if match and match[1] in self.targets else None

    def why_unreliable(self, target_lang: str | None) -> str | None:
        """On the result of `chosen`: why the output may be in another language than was asked for."""
        if target_lang is not None and self.target is None:
            return "the model has no stored target language, so target_lang cannot choose one; leave it out"
        if self.directions and (self.source, self.target) not in self.directions:
            trained = language_codes.listed([f"{source} to {target}" for source, target in self.directions])
            return f"the model was not trained on {self.source} to {self.target}, only on {trained}"
        return None
