"""The options that several commands share."""

import dataclasses
import functools
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from transformer_jax.cli.glossary_file import read_glossary
from transformer_jax.errors import InputError

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from transformer_jax.inference.translator import Translator

ModelPath = Annotated[str, Argument(help="A run, a model folder, or a Hugging Face name or folder.")]
Source = Annotated[Path, Option(help="The source sentences, one per line.")]
Input = Annotated[Path | None, Option("--input", "-i", help="The input file, which may be compressed. Default: stdin.")]
Output = Annotated[
    Path | None, Option("--output", "-o", help="The output file, which may end in .gz, .bz2 or .xz. Default: stdout.")
]
Step = Annotated[int | None, Option(help="Load this checkpoint of a run, instead of its best model.")]
SourcePrefix = Annotated[str | None, Option(help="Text to put before every source, such as T5's task.")]
Precision = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"],
    Option(help="The compute dtype. auto is bfloat16 on an accelerator that has it, and float16 on a T4 or V100."),
]
KeepSpecialTokens = Annotated[
    bool, Option("--keep-special-tokens", help="Leave tokens such as <extra_id_0> and <unk> in the output.")
]
Plugins = Annotated[
    list[str] | None,
    Option(metavar="FILE_OR_MODULE", help="Python code to run first, which registers your components. Repeatable."),
]


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """How to load the model."""

    ensemble: Annotated[list[str] | None, Option(help="Another model with the same vocabulary. Repeatable.")] = None
    step: Step = None
    source_prefix: SourcePrefix = None
    mesh: Annotated[
        str | None, Option(help="Shard the model, as in fsdp=2,tensor=4. Default: one replica per local device.")
    ] = None
    precision: Precision = "auto"

    def load(self, model: str) -> "Translator":
        from transformer_jax.inference.translator import Translator

        return Translator.load(
            model,
            *(self.ensemble or ()),
            step=self.step,
            mesh=_parse_mesh(self.mesh) if self.mesh else None,
            source_prefix=self.source_prefix,
            precision=self.precision,
        )


def _parse_mesh(text: str) -> "Mesh":
    from transformer_jax.runtime.mesh import make_mesh

    matches = [re.fullmatch(r"(data|fsdp|tensor)=\s*(-?\d+)\s*", part) for part in text.split(",")]
    if not all(matches):
        raise InputError("--mesh takes data=N,fsdp=N,tensor=N")
    return make_mesh(**{match[1]: int(match[2]) for match in matches if match})


@dataclasses.dataclass(frozen=True)
class LanguageOptions:
    """Needed only if the model has several languages on that side, and no default."""

    source_lang: Annotated[str | None, Option(help="The source language, as a code such as en.")] = None
    target_lang: Annotated[str | None, Option(help="The language to translate into.")] = None


@dataclasses.dataclass(frozen=True)
class CommonSearchOptions:
    """Decoding options for every kind of model. An option that is not given takes the model's default."""

    beam_size: Annotated[int | None, Option(help="Hypotheses kept at each step; 1 is greedy search.")] = None
    length_penalty: Annotated[float | None, Option(help="Higher values favor longer outputs.")] = None
    length_offset: Annotated[float | None, Option(help="Added to the length in the length penalty.")] = None
    exact_stopping: Annotated[bool | None, Option(help="Continue until no unfinished beam can win.")] = None
    early_stopping: Annotated[bool | None, Option(help="Stop once beam-size hypotheses have finished.")] = None
    renormalize: Annotated[bool | None, Option(help="Renormalize after masking forbidden tokens.")] = None
    force_end: Annotated[bool | None, Option(help="Force the end token at the maximum length.")] = None
    score_forced: Annotated[bool | None, Option(help="Count forced tokens when ranking hypotheses.")] = None
    temperature: Annotated[float | None, Option(help="Sample at this temperature.")] = None
    top_k: Annotated[int | None, Option(help="Sample from the k most likely tokens.")] = None
    top_p: Annotated[float | None, Option(help="Nucleus sampling, with this probability mass.")] = None
    stop_ids: Annotated[list[int] | None, Option(help="Another token id that ends an output. Repeatable.")] = None


@dataclasses.dataclass(frozen=True)
class SearchOptions(CommonSearchOptions):
    """Decoding options for a translator."""

    batch_size: Annotated[
        int | None, Option(help="Sentences decoded at once on each device. Default: as many as fit.")
    ] = None
    min_length: Annotated[int | None, Option(help="The minimum number of output tokens.")] = None
    max_length: Annotated[int | None, Option(help="The maximum number of output tokens.")] = None
    max_source_tokens: Annotated[int | None, Option(help="The maximum number of tokens per source.")] = None
    repetition_penalty: Annotated[float | None, Option(help="Values above 1 discourage repeated tokens.")] = None
    no_repeat_ngram: Annotated[int | None, Option(help="Forbid repeating any n-gram of this size.")] = None
    seed: Annotated[int | None, Option(help="The random seed for sampling.")] = None
    mbr: Annotated[int | None, Option(help="Minimum Bayes risk decoding: candidates to rank by chrF.")] = None
    glossary: Annotated[Path | None, Option(help="A table with a source term and a target term in each row.")] = None
    prefixes: Annotated[Path | None, Option(help="A file with the start of each line's translation.")] = None
    keep_special_tokens: KeepSpecialTokens = False
    summarizes: Annotated[bool | None, Option(help="The model summarizes, so never split a text.")] = None
    raw: Annotated[
        bool | None, Option(help="Pass each text to the model unchanged. The default when evaluate scores text.")
    ] = None
    truncate: Annotated[bool, Option("--truncate", help="Truncate a long text that cannot be split.")] = False
    text_steps: Annotated[str | None, Option(help="The text pipeline's steps, separated by commas.")] = None
    split_sentences: Annotated[bool | None, Option(help="Translate sentence by sentence.")] = None
    protect: Annotated[bool | None, Option(help="Keep placeholders, URLs and markup unchanged.")] = None
    format: Annotated[
        Literal["text", "document", "html", "markdown", "subtitles"] | None,
        Option(help="text is one text per line, and document is one text in all. Default: by the input's extension."),
    ] = None

    def arguments(self) -> dict[str, Any]:
        """Keyword arguments for `Translator.n_best`. `prefixes` is left empty, to be filled for each chunk."""
        given = {name: value for name, value in vars(self).items() if value is not None and name != "prefixes"}
        if self.format == "document":
            given["format"] = "text"
        if self.text_steps is not None:
            given["text_steps"] = self.text_steps.replace(",", " ").split()
        if self.prefixes:
            given["prefixes"] = []
        return given | ({"glossary": read_glossary(self.glossary)} if self.glossary else {})


def settings_from(arguments: list[str]) -> dict:
    """Reads a training config from the arguments `[CONFIG] [KEY=VALUE]...`."""
    from transformer_jax.config.loading import read_settings

    if arguments and ("=" not in arguments[0] or Path(arguments[0]).exists()):
        return read_settings(arguments[0], arguments[1:])
    return read_settings(None, arguments)


def with_option_groups(command: Callable) -> Callable:
    """Expands each dataclass parameter of a command into one command-line option per field."""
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


def with_plugins(command: Callable) -> Callable:
    """Adds `--plugin` to a command, unless the command has that parameter and loads its plugins itself."""
    if "plugin" in (signature := inspect.signature(command)).parameters:
        return command

    @functools.wraps(command)
    def extended(plugin: list[str] | None = None, **values: Any) -> None:
        for name in plugin or ():
            load_plugin(name)
        command(**values)

    option = inspect.Parameter("plugin", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Plugins)
    extended.__signature__ = signature.replace(parameters=[*signature.parameters.values(), option])  # type: ignore[attr-defined]
    extended.__annotations__ = command.__annotations__ | {"plugin": Plugins}
    return extended


def load_plugin(name: str) -> None:
    """Runs a file, which may import its neighbors, or imports a module, also from the working directory."""
    path = Path(name).expanduser()
    if path.suffix == ".py" or path.is_file():
        if not path.is_file():
            raise InputError(f"--plugin {name}: there is no such file")
        sys.path.append(str(path.resolve().parent))
        spec = importlib.util.spec_from_loader(
            f"plugin_{path.stem}", SourceFileLoader(f"plugin_{path.stem}", str(path))
        )
        assert spec and spec.loader
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return
    sys.path.append(str(Path.cwd()))
    try:
        importlib.import_module(name.strip(".") or "?")
    except ModuleNotFoundError as error:
        if not f"{name.strip('.') or '?'}.".startswith(f"{error.name}."):
            raise  # The plugin exists, but one of its imports fails.
        raise InputError(f"--plugin {name}: there is no such file or module") from error
