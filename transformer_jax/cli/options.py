"""The options that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from transformer_jax.cli.glossary_file import read_glossary
from transformer_jax.errors import InputError

if TYPE_CHECKING:
    from transformer_jax.inference.translator import Translator

ModelPath = Annotated[str, Argument(help="A run, a model folder, or a Hugging Face name or folder.")]
Source = Annotated[Path, Option(help="The source sentences, one a line.")]
Input = Annotated[Path | None, Option("--input", "-i", help="Unset, standard input. It may be compressed.")]
Output = Annotated[
    Path | None, Option("--output", "-o", help="Unset, standard output. It may end in .gz, .bz2 or .xz.")
]
Step = Annotated[int | None, Option(help="A run's checkpoint to take, in place of its best model.")]
SourcePrefix = Annotated[str | None, Option(help="Text to put before every source, such as T5's task.")]
Precision = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"],
    Option(help="auto is bfloat16 on an accelerator that has it, and float16 on a T4 or V100."),
]
KeepSpecialTokens = Annotated[
    bool, Option("--keep-special-tokens", help="Leave tokens such as <extra_id_0> and <unk> in the output.")
]


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """How to open the model."""

    ensemble: Annotated[list[str] | None, Option(help="Another model with the same vocabulary; may be repeated.")] = (
        None
    )
    step: Step = None
    source_prefix: SourcePrefix = None
    mesh: Annotated[
        str | None, Option(help="Shard the model, as in fsdp=2,tensor=4. Unset, each local device has a copy.")
    ] = None
    precision: Precision = "auto"

    def load(self, model: str) -> "Translator":
        from transformer_jax.inference.translator import Translator
        from transformer_jax.runtime.mesh import make_mesh

        try:
            axes = (
                {axis: int(size) for axis, size in (part.split("=") for part in self.mesh.split(","))}
                if self.mesh
                else {}
            )
            mesh = make_mesh(**axes) if axes else None
        except (TypeError, ValueError) as error:
            raise (
                error if isinstance(error, InputError) else InputError("--mesh takes data=N,fsdp=N,tensor=N")
            ) from None
        return Translator.load(
            model,
            *(self.ensemble or ()),
            step=self.step,
            mesh=mesh,
            source_prefix=self.source_prefix,
            precision=self.precision,
        )


@dataclasses.dataclass(frozen=True)
class LanguageOptions:
    """A side that has one language, or a default, needs none."""

    source_lang: Annotated[str | None, Option(help="The sources' language, as a code such as en.")] = None
    target_lang: Annotated[str | None, Option(help="The language to translate into.")] = None


@dataclasses.dataclass(frozen=True)
class CommonSearchOptions:
    """How to search. What is unset follows the model's own defaults."""

    beam_size: Annotated[int | None, Option(help="Hypotheses kept at each step; 1 is greedy search.")] = None
    length_penalty: Annotated[float | None, Option(help="Higher favours longer outputs.")] = None
    length_offset: Annotated[float | None, Option(help="Added to the length in the penalty.")] = None
    exact_stopping: Annotated[bool | None, Option(help="Go on until no live beam can win.")] = None
    early_stopping: Annotated[bool | None, Option(help="Stop once as many have finished as the beam holds.")] = None
    renormalize: Annotated[bool | None, Option(help="Share forbidden tokens' probability among the others.")] = None
    force_end: Annotated[bool | None, Option(help="At the cap, the last token is the end token.")] = None
    score_forced: Annotated[bool | None, Option(help="Count forced tokens when ranking hypotheses.")] = None
    temperature: Annotated[float | None, Option(help="Sample, at this temperature.")] = None
    top_k: Annotated[int | None, Option(help="Sample from this many of the likeliest tokens.")] = None
    top_p: Annotated[float | None, Option(help="Sample from the fewest tokens with this probability.")] = None


@dataclasses.dataclass(frozen=True)
class SearchOptions(CommonSearchOptions):
    """Of a translator."""

    batch_size: Annotated[
        int | None, Option(help="The most sentences in progress at once on each device. Unset, what fits.")
    ] = None
    min_length: Annotated[int | None, Option(help="The fewest tokens before the end token.")] = None
    max_length: Annotated[int | None, Option(help="The most tokens in an output.")] = None
    max_source_tokens: Annotated[int | None, Option(help="The most tokens that the model reads at once.")] = None
    repetition_penalty: Annotated[float | None, Option(help="Above 1, discourages tokens already used.")] = None
    no_repeat_ngram: Annotated[int | None, Option(help="No sequence of this many tokens occurs twice.")] = None
    seed: Annotated[int | None, Option(help="Decides the samples.")] = None
    mbr: Annotated[int | None, Option(help="Choose among this many candidates by their mean chrF.")] = None
    glossary: Annotated[Path | None, Option(help="A table with a source term and a target term in each row.")] = None
    prefixes: Annotated[Path | None, Option(help="A file with the start of each line's translation.")] = None
    keep_special_tokens: KeepSpecialTokens = False
    summarizes: Annotated[bool | None, Option(help="The outputs are summaries, so each text is taken whole.")] = None
    raw: Annotated[
        bool | None, Option(help="Hand each text to the model as it is. evaluate does so unless told otherwise.")
    ] = None
    truncate: Annotated[bool, Option("--truncate", help="Let a whole-text model cut what is too long.")] = False
    text_steps: Annotated[str | None, Option(help="The text pipeline's steps, with commas between them.")] = None
    split_sentences: Annotated[bool | None, Option(help="Translate sentence by sentence.")] = None
    protect: Annotated[bool | None, Option(help="Keep placeholders, addresses and markup as they are.")] = None
    format: Annotated[
        Literal["text", "document", "html", "markdown", "subtitles"] | None,
        Option(help="text has a text on each line, and document is one text. Unset, the input's extension decides."),
    ] = None

    def arguments(self) -> dict[str, Any]:
        """What `Translator.n_best` takes, with no prefixes yet, for those belong to lines."""
        given = {name: value for name, value in vars(self).items() if value is not None and name != "prefixes"}
        if self.format == "document":
            given["format"] = "text"
        if self.text_steps is not None:
            given["text_steps"] = self.text_steps.replace(",", " ").split()
        if self.prefixes:
            given["prefixes"] = []
        return given | ({"glossary": read_glossary(self.glossary)} if self.glossary else {})


def settings_from(arguments: list[str]) -> dict:
    """From `[CONFIG] [KEY=VALUE]...`."""
    from transformer_jax.config.loading import read_settings

    if arguments and ("=" not in arguments[0] or Path(arguments[0]).exists()):
        return read_settings(arguments[0], arguments[1:])
    return read_settings(None, arguments)


def with_option_groups(command: Callable) -> Callable:
    """Offers each field of a command's dataclass parameters as an option of its own."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in parameters.items() if dataclasses.is_dataclass(p.annotation)
    }

    @functools.wraps(command)
    def grouped(**values: Any) -> None:
        built = {
            name: group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        command(**values, **built)

    flat = [parameter for name, parameter in parameters.items() if name not in groups]
    flat += [parameter for group in groups.values() for parameter in inspect.signature(group).parameters.values()]
    grouped.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    grouped.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return grouped
