"""What a translator returns."""

import dataclasses

Span = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Translation:
    """One output. A blank source gives one with no text and no ids.

    For a text that was translated in parts, `ids` and `token_scores` are those of the parts in turn, as the model wrote
    them, and `score` is the sum of theirs.

    Attributes:
        text: With the source's line breaks if it was split into sentences, and otherwise a single line.
        ids: Its tokens, with the end token unless it hit the cap.
        score: What it was ranked by: the log-probability with all penalties, or with `mbr` the mean chrF.
        token_scores: The model's log-probability of each of `ids`.
        hit_cap: Whether it was cut off at the maximum length.
        alignment: If asked for, a pair for each word of `text`: the `(start, end)` of the source's word that it stands
            for, and its own. They count characters.
        flags: What may be wrong with it, even after another search: "length_cap", "repetition", "numbers",
            "untranslated" or "truncated".
    """

    text: str
    ids: list[int]
    score: float
    token_scores: list[float]
    hit_cap: bool = False
    alignment: list[tuple[Span, Span]] | None = None
    flags: tuple[str, ...] = ()

    @property
    def log_probability(self) -> float:
        """The model's score of the whole output, with no penalty."""
        return sum(self.token_scores)
