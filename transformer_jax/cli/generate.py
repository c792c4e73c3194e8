"""`generate`."""

import dataclasses
import sys
from collections.abc import Iterable
from typing import Annotated

from typer import Option

from transformer_jax.cli.lines import line_writer
from transformer_jax.cli.options import KeepSpecialTokens, ModelPath, Precision, Step, with_option_groups
from transformer_jax.cli.translate import Input, Output, input_lines
from transformer_jax.errors import InputError
from transformer_jax.inference.stream import chunks_as_they_come
from transformer_jax.progress import progress_bar

_CHUNK_LINES = 256


@dataclasses.dataclass(frozen=True)
class ContinuationOptions:
    """How to search. What is unset follows the model's own defaults."""

    beam_size: Annotated[int | None, Option(help="Hypotheses kept at each step; 1 is greedy search.")] = None
    length_penalty: Annotated[float | None, Option(help="Higher favours longer outputs.")] = None
    length_offset: Annotated[float | None, Option(help="Added to the length in the penalty.")] = None
    exact_stopping: Annotated[bool | None, Option(help="Go on until no live beam can win.")] = None
    early_stopping: Annotated[bool | None, Option(help="Stop once as many have finished as the beam holds.")] = None
    renormalize: Annotated[bool | None, Option(help="Share forbidden tokens' probability among the others.")] = None
    force_end: Annotated[bool | None, Option(help="At the cap, the last token is the end token.")] = None
    score_forced: Annotated[bool | None, Option(help="Count a forced end token when ranking hypotheses.")] = None
    min_length: Annotated[int | None, Option(help="The fewest new tokens before the end token.")] = None
    max_length: Annotated[int | None, Option(help="The most new tokens. Unset, the model's own limit or 50.")] = None
    repetition_penalty: Annotated[float | None, Option(help="Above 1, discourages new tokens already used.")] = None
    no_repeat_ngram: Annotated[int | None, Option(help="No sequence of this many new tokens occurs twice.")] = None
    temperature: Annotated[float | None, Option(help="Sample, at this temperature.")] = None
    top_k: Annotated[int | None, Option(help="Sample from this many of the likeliest tokens.")] = None
    top_p: Annotated[float | None, Option(help="Sample from the fewest tokens with this probability.")] = None
    seed: Annotated[int | None, Option(help="With a prompt's line number, decides its sample.")] = None


@with_option_groups
def generate(
    model: ModelPath,
    search: ContinuationOptions,
    prompt: Annotated[list[str] | None, Option(help="A prompt, in place of the input; may be repeated.")] = None,
    input: Input = None,
    output: Output = None,
    batch_size: Annotated[int | None, Option(help="The most prompts in progress at once. Unset, 32.")] = None,
    keep_special_tokens: KeepSpecialTokens = False,
    step: Step = None,
    precision: Precision = "auto",
) -> None:
    """Write a language model's continuation of each line of standard input or a file."""
    import jax

    from transformer_jax.decoding.chosen_options import chosen_options
    from transformer_jax.inference.generation import Generator, check_language_model
    from transformer_jax.inference.loading import load_bundle
    from transformer_jax.runtime.precision import with_precision

    if prompt and input:
        raise InputError("give either --prompt or --input")
    lines: Iterable[str]
    lines, total = (prompt, len(prompt)) if prompt else input_lines(input)
    with line_writer(output, input) as write:
        module, variables, tokenizer, defaults = load_bundle(model, step)
        check_language_model(module)
        module = with_precision(module, precision, jax.local_devices()[0])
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
