"""`generate`."""

import dataclasses
import sys
from collections.abc import Iterable
from typing import Annotated

from typer import Option

from transformer_jax.cli.lines import input_format, input_lines, line_writer
from transformer_jax.cli.options import (
    CommonSearchOptions,
    Input,
    KeepSpecialTokens,
    ModelPath,
    Output,
    Precision,
    Step,
    with_option_groups,
)
from transformer_jax.errors import InputError
from transformer_jax.inference.stream import chunks_as_they_come
from transformer_jax.progress import progress_bar

_CHUNK_LINES = 256


@dataclasses.dataclass(frozen=True)
class ContinuationOptions(CommonSearchOptions):
    """Of a language model, for which only the new tokens count."""

    min_length: Annotated[int | None, Option(help="The fewest new tokens before the end token.")] = None
    max_length: Annotated[int | None, Option(help="The most new tokens. Unset, the model's own limit or 50.")] = None
    repetition_penalty: Annotated[float | None, Option(help="Above 1, discourages new tokens already used.")] = None
    no_repeat_ngram: Annotated[int | None, Option(help="No sequence of this many new tokens occurs twice.")] = None
    seed: Annotated[int | None, Option(help="With a prompt's line number, decides its sample.")] = None


@with_option_groups
def generate(
    model: ModelPath,
    search: ContinuationOptions,
    prompt: Annotated[list[str] | None, Option(help="A prompt, in place of the input; may be repeated.")] = None,
    input: Input = None,
    output: Output = None,
    batch_size: Annotated[
        int | None, Option(help="The most prompts in progress at once on each device. Unset, 32.")
    ] = None,
    keep_special_tokens: KeepSpecialTokens = False,
    step: Step = None,
    precision: Precision = "auto",
) -> None:
    """Write a language model's continuation of each line of standard input or a file."""
    from transformer_jax.decoding.chosen_options import chosen_options
    from transformer_jax.inference.generation import Generator, check_language_model
    from transformer_jax.inference.loading import load_bundle

    if prompt and input:
        raise InputError("give either --prompt or --input")
    input_format(input, {}, "save the prompts alone, or pipe the file in")
    lines: Iterable[str]
    lines, total = (prompt, len(prompt)) if prompt else input_lines(input)
    with line_writer(output, input) as write:
        module, variables, tokenizer, defaults = load_bundle(model, step, precision=precision)
        check_language_model(module)
        options = chosen_options(defaults, vars(search))
        generator = Generator(module, variables, tokenizer, options, batch_size, keep_special_tokens)  # type: ignore[arg-type]
        chunks = chunks_as_they_come(lines, max(_CHUNK_LINES, batch_size or 0), 0.05 if total is None else None)
        shown, done = bool(output) or not sys.stdout.isatty(), 0
        with progress_bar("Generating", total, shown=shown) as update:
            for chunk in chunks:
                # A line break in a continuation would shift every later line.
                write(" ".join(text.splitlines()) for text in generator(chunk, done + 1))
                done += len(chunk)
                update(done)
