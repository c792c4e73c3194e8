"""The text in a run's corpora that its tokenizer does not pass on as it is written."""

from collections.abc import Iterable

from transformer_jax.data.readers.corpus import Corpus
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.data.tokenizers.spelling import Losses, find_losses, survey
from transformer_jax.tasks.corpora import Corpora

_MOST_WITHOUT_PIECES = 0.001  # Up to this share of a corpus, leaving the pairs out costs less than new ids.


def needs_characters(tokenizer: BaseTokenizer, corpora: Iterable[Corpus], decoder_only: bool) -> bool:
    """Whether so many pairs of any corpus would lose characters that the tokenizer should be extended."""

    def lossy(corpus: Corpus) -> set[int]:
        sides = (1,) if decoder_only else (0, 1)
        found = (survey((pair[side] for pair in corpus), tokenizer, target=bool(side)) for side in sides)
        return {place for side in found for place in side.lost.places}

    return not tokenizer.spells_everything and any(
        len(lossy(corpus)) > _MOST_WITHOUT_PIECES * corpus.size for corpus in corpora
    )


def losses_in(corpus: Corpus, corpora: Corpora, tokenizer: BaseTokenizer, decoder_only: bool) -> Losses:
    def name(place: int) -> str:
        # Once pairs have been taken out, the others' places are no longer those in the file.
        if corpora.held_out or corpora.duplicates:
            return corpus.name
        return f"{'line' if decoder_only else 'pair'} {place + 1} of {corpus.name}"

    def of_side(side: int, role: str) -> Losses:
        return find_losses((pair[side] for pair in corpus), corpus.size, tokenizer, role, name)

    return of_side(1, "text") if decoder_only else of_side(0, "source") | of_side(1, "target")
