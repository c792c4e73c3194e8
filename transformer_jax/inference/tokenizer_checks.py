"""Warnings and errors about text that the tokenizer changes, for calls that bypass the text pipeline."""

import warnings
from collections.abc import Sequence

from transformer_jax.data.tokenizers.sentencepiece_vocabulary import normalize
from transformer_jax.data.tokenizers.spelling import SpellingReport, check_spelling, name_lines
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import InputError


def check_input(texts: Sequence[str], tokenizer: Tokenizer, role: str, lines: Sequence[int] = (1,)) -> None:
    """`role` is "source", "target" or "prompt"."""
    report = check_spelling(texts, tokenizer, target=role != "source")
    if report.absent:
        raise InputError(
            f"{report.absent.lines(lines)}: the {role} has {report.absent}, past the model's vocabulary of "
            f"{tokenizer.vocab_size}; take it out of the text"
        )
    if report.lost and role == "prompt":
        raise InputError(f"{report.lost.lines(lines)}: the tokenizer cannot spell {report.lost}; write it another way")
    if report.lost:
        warnings.warn(
            f"{report.lost.lines(lines)}: the tokenizer cannot spell {report.lost} in the {role}, so the model "
            "does not see it; write it another way, or use another model",
            stacklevel=3,
        )
    if report.controls:
        warnings.warn(
            f"{report.controls.lines(lines)}: {report.controls} in the {role} is read as a control token, "
            "not as text; take it out, or put a space inside it",
            stacklevel=3,
        )


def why_unspellable(report: SpellingReport) -> str | None:
    """Why an output could not have this text."""
    if report.lost:
        return f"the tokenizer cannot spell {report.lost}"
    if report.controls:
        return f"the tokenizer reads {report.controls} as a control token"
    return f"the model's vocabulary lacks {report.absent}" if report.absent else None


def encode_prefixes(
    prefixes: Sequence[str], tokenizer: Tokenizer, lines: Sequence[int], keep_special_tokens: bool
) -> list[list[int]]:
    report = check_spelling(prefixes, tokenizer, target=True)
    if reason := why_unspellable(report):
        named = next(filter(None, report)).lines(lines)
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


def check_special_tokens_to_keep(tokenizer: Tokenizer) -> None:
    writable = {*tokenizer.target.special_ids - tokenizer.control_tokens.keys(), tokenizer.unknown_id}
    if not any(token is not None and token < tokenizer.vocab_size for token in writable - {*tokenizer.unused_ids}):
        warnings.warn("keep_special_tokens has no effect: this model writes no special tokens", stacklevel=3)
