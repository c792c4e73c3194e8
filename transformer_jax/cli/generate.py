"""The `generate` command, for language models."""

import dataclasses
import sys
from collections.abc import Iterable
from typing import Annotated

from typer import Option

from transformer_jax.cli.flags import (
    CommonSearchOptions,
    Input,
    KeepSpecialTokens,
    ModelPath,
    Output,
    Precision,
    Step,
    with_option_groups,
)
from transformer_jax.cli.lines import chunked, input_format, input_lines, line_writer
from transformer_jax.errors import InputError
from transformer_jax.progress import progress_bar

_CHUNK_LINES = 256


@dataclasses.dataclass(frozen=True)
class ContinuationOptions(CommonSearchOptions):
    """Decoding options for a language model. They apply to the new tokens, and not to the prompt."""

    min_length: Annotated[int | None, Option(help="The minimum number of new tokens.")] = None
    max_length: Annotated[int | None, Option(help="The maximum number of new tokens. Default: the model's.")] = None
    repetition_penalty: Annotated[float | None, Option(help="Values above 1 discourage repeated tokens.")] = None
    no_repeat_ngram: Annotated[int | None, Option(help="Forbid repeating any n-gram of this size.")] = None
    seed: Annotated[int | None, Option(help="The random seed, which is combined with each line number.")] = None


@with_option_groups
def generate(
    model: ModelPath,
    search: ContinuationOptions,
    prompt: Annotated[list[str] | None, Option(help="A prompt, instead of --input. Repeatable.")] = None,
    input: Input = None,
    output: Output = None,
    batch_size: Annotated[int | None, Option(help="Prompts decoded at once on each device. Default: 32.")] = None,
    keep_special_tokens: KeepSpecialTokens = False,
    step: Step = None,
    precision: Precision = "auto",
) -> None:
    """Write a language model's continuation of each line of standard input or a file."""
    from transformer_jax.decoding.options import chosen_options
    from transformer_jax.inference.generation import Generator, require_language_model
    from transformer_jax.inference.load_model import load_bundle

    if prompt and input:
        raise InputError("give either --prompt or --input")
    input_format(input, {}, "save the prompts alone, or pipe the file in")
    lines: Iterable[str]
    lines, total = (prompt, len(prompt)) if prompt else input_lines(input)
    with line_writer(output, input) as write:
        module, variables, tokenizer, defaults = load_bundle(model, step, precision=precision)
        require_language_model(module)
        options = chosen_options(defaults, vars(search))
        generator = Generator(
            module, variables, tokenizer, options, batch_size=batch_size, keep_special_tokens=keep_special_tokens
        )
        chunks = chunked(lines, max(_CHUNK_LINES, batch_size or 0), is_interactive=total is None)
        shown, done = bool(output) or not sys.stdout.isatty(), 0
        with progress_bar("Generating", total, shown=shown) as update:
            for chunk in chunks:
                # A line break in a continuation would shift every later line.
                write(" ".join(text.splitlines()) for text in generator(chunk, done + 1))
                done += len(chunk)
                update(done)
