"""Warning of the text in a run's corpora that its tokenizer does not pass on as it is written."""

from collections.abc import Iterable

from transformer_jax.data.readers.corpus import Corpus
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.data.tokenizers.spelling import OTHER_MODEL, training_warnings
from transformer_jax.progress import log
from transformer_jax.tasks.corpora import Corpora


def check_spelling(
    checked: Iterable[Corpus], corpora: Corpora, tokenizer: BaseTokenizer, decoder_only: bool, is_extended: bool
) -> None:
    if tokenizer.spells_everything:
        return
    mend = "it drops them whatever pieces it has" if is_extended else f"set tokenizer.extend=true, or {OTHER_MODEL}"
    for corpus in checked:
        # Once pairs have been taken out, the others' places are no longer those in the file.
        is_whole = not (corpora.held_out or corpora.duplicates)
        for side, role in [(1, "text")] if decoder_only else [(0, "source"), (1, "target")]:
            _check_side(corpus, side, role, tokenizer, is_whole, mend)


def _check_side(corpus: Corpus, side: int, role: str, tokenizer: BaseTokenizer, is_whole: bool, mend: str) -> None:
    def name(place: int) -> str:
        unit = "line" if role == "text" else "pair"
        return f"{unit} {place + 1} of {corpus.name}" if is_whole else corpus.name

    for message in training_warnings((pair[side] for pair in corpus), corpus.size, tokenizer, role, name, mend):
        log.warning("%s", message)
