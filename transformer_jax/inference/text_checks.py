"""What a caller is told: of flagged translations, and of texts that the bare model's tokenizer changes."""

import warnings
from collections.abc import Sequence

from transformer_jax.data.tokenizers.sentencepiece_vocabulary import normalize
from transformer_jax.data.tokenizers.spelling import SpellingReport, check_spelling, name_lines
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import InputError
from transformer_jax.inference.translation import Translation

_FLAGS = {
    "length_cap": "hit the length cap",
    "repetition": "repeat a phrase",
    "numbers": "lack a number of their source",
    "untranslated": "have text that the model could not translate, which stays as it was",
}


def check_input(texts: Sequence[str], tokenizer: Tokenizer, role: str, lines: Sequence[int] = (1,)) -> None:
    """`role` is "source", "target" or "prompt"."""
    found = check_spelling(texts, tokenizer, target=role != "source")
    if found.absent:
        raise InputError(
            f"{found.absent.lines(lines)}: the {role} has {found.absent}, past the model's vocabulary of "
            f"{tokenizer.vocab_size}; take it out of the text"
        )
    if found.lost and role == "prompt":
        raise InputError(f"{found.lost.lines(lines)}: the tokenizer cannot spell {found.lost}; write it another way")
    if found.lost:
        warnings.warn(
            f"{found.lost.lines(lines)}: the tokenizer cannot spell {found.lost} in the {role}, so the model "
            "does not see it; write it another way, or use another model",
            stacklevel=3,
        )
    if found.controls:
        warnings.warn(
            f"{found.controls.lines(lines)}: {found.controls} in the {role} is read as a control token, "
            "not as text; take it out, or put a space inside it",
            stacklevel=3,
        )


def why_unspellable(found: SpellingReport) -> str | None:
    """Why an output could not have this text."""
    if found.lost:
        return f"the tokenizer cannot spell {found.lost}"
    if found.controls:
        return f"the tokenizer reads {found.controls} as a control token"
    return f"the model's vocabulary lacks {found.absent}" if found.absent else None


def encode_prefixes(
    prefixes: Sequence[str], tokenizer: Tokenizer, lines: Sequence[int], keep_special_tokens: bool
) -> list[list[int]]:
    found = check_spelling(prefixes, tokenizer, target=True)
    if reason := why_unspellable(found):
        named = next(filter(None, found)).lines(lines)
        raise InputError(f"{named}: {reason} in the prefix; write it another way, or use another model")
    rows = tokenizer.encode_plain(prefixes)
    written = [tokenizer.decode(ids, keep_special_tokens=keep_special_tokens) for ids in rows]
    if changed := [index for index, text in enumerate(written) if normalize(text) != normalize(prefixes[index])]:
        example = f"{prefixes[changed[0]]!r:.60} as {written[changed[0]]!r:.60}"
        named = name_lines([lines[index] for index in changed])
        warnings.warn(f"{named}: the tokenizer writes the prefix another way, such as {example}", stacklevel=3)
    return rows


def check_output(rows: Sequence[Sequence[int]], tokenizer: Tokenizer, lines: Sequence[int]) -> None:
    """The unknown token decodes to nothing, so a word would lose letters unnoticed."""
    if flawed := [line for line, ids in zip(lines, rows, strict=True) if tokenizer.unknown_id in ids]:
        warnings.warn(
            f"{name_lines(flawed)}: the output lacks characters where the model wrote the unknown token; "
            "keep_special_tokens shows the places",
            stacklevel=3,
        )


def report_flags(results: Sequence[Sequence[Translation]], lines: Sequence[int]) -> None:
    for flag, problem in _FLAGS.items():
        if flagged := [line for line, found in zip(lines, results, strict=True) if flag in found[0].flags]:
            warnings.warn(
                f"{len(flagged)} of {len(results)} translations {problem} ({name_lines(flagged)})", stacklevel=3
            )


def check_special_tokens_to_keep(tokenizer: Tokenizer) -> None:
    writable = {*tokenizer.target.special_ids - tokenizer.control_tokens.keys(), tokenizer.unknown_id}
    if not any(token is not None and token < tokenizer.vocab_size for token in writable - {*tokenizer.unused_ids}):
        warnings.warn("keep_special_tokens has no effect: this model writes no special tokens", stacklevel=3)
