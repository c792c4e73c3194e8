"""Writes `reference.md` from the code. Run it after changing a docstring, a flag or a config key."""

import inspect
import json
import re
from pathlib import Path

import pydantic
import typer

import transformer_jax as tj
from transformer_jax.cli.app import app
from transformer_jax.config.loading import config_keys
from transformer_jax.config.resolve import CORPUS_KEYS

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """# Reference

This page is the stable interface: a program, command line or config that uses only what is here keeps working in every
later release. Submodules of the package are internal. `python docs/make_reference.py` writes the page from the code.

[Commands](#commands), [config keys](#config-keys) and [the API](#api)."""
INTERNAL = {
    "setup",
    "description",
    "fingerprint",
    "changed",
    "encode_phrase",
    "samples",
    "project",
    "attend",
    "step",
    "candidates",
    "width",
    "table",
}


def callables():
    """Every exported function and class, and the classes' documented methods and properties, by dotted name."""
    found = {}
    for name in sorted(tj.__all__, key=str.lower):
        found[name] = value = getattr(tj, name)
        owners = [kind for kind in getattr(value, "__mro__", ()) if kind.__module__.startswith("transformer_jax")]
        for member in dict.fromkeys(member for owner in reversed(owners) for member in vars(owner)):
            inner = getattr(value, member, None)
            is_public = not member.startswith("_") and member not in INTERNAL
            is_code = inspect.isroutine(inner) or isinstance(inner, property)
            if member == "__call__" or (is_public and is_code and member != "replace" and inner.__doc__):
                found[f"{name}.{member}"] = inner
    return found


def parameters(value):
    """As they are written in a signature, without annotations."""
    if isinstance(value, property) or not callable(value) or value is tj.InputError:
        return None
    written = []
    for name, parameter in inspect.signature(value).parameters.items():
        if name == "self" or (name in ("parent", "name") and hasattr(value, "apply")):
            continue
        if parameter.kind == parameter.KEYWORD_ONLY and not any(text.startswith("*") for text in written):
            written.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = "SHARDING_RULES" if parameter.default is tj.SHARDING_RULES else repr(parameter.default)
        default = f"={getattr(parameter.default, '__name__', default)}" * (parameter.default is not parameter.empty)
        written.append(stars + name + default)
    return written


def commands():
    return typer.main.get_command(app).commands


def flag(parameter):
    is_option = parameter.param_type_name == "option"
    return (
        ", ".join([*parameter.opts, *parameter.secondary_opts])
        if is_option
        else parameter.metavar or parameter.name.upper()
    )


def table(header, rows):
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(
        "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in line) + " |" for line in lines
    )


def command_sections():
    yield "## Commands"
    yield "Each follows `transformer-jax` or `python -m transformer_jax`; `--version` prints the release."
    described = {}
    for name, command in commands().items():
        rows, shared = [], {}
        for parameter in command.params:
            has_default = parameter.default not in (None, False) and parameter.param_type_name == "option"
            meaning = parameter.help + f" Default: `{str(parameter.default).lower()}`." * has_default
            first = described.setdefault((flag(parameter), meaning), name)
            if first == name or parameter.required or parameter.param_type_name != "option":
                rows.append((f"`{flag(parameter)}`", meaning))
            else:
                shared.setdefault(first, []).append(f"`{parameter.opts[0]}`")
        rows += [(", ".join(flags), f"As in `{first}`.") for first, flags in shared.items()]
        yield from (f"### {name}", command.help, table(("Argument", "Meaning"), rows))


def key_sections():
    yield "## Config keys"
    yield (
        "A default marked † [follows the corpus](training.md#defaults), and is the value shown where that chooses "
        "none. The keys under `model` are the fields of [`TransformerConfig`](#transformerconfig), and those under "
        "`decoding` the fields of [`DecodingOptions`](#decodingoptions). `data.valid` takes the keys of `data.train`, "
        "less `weight`."
    )
    rows = []
    for key, field in config_keys().items():
        if (
            field.description
            and (not key.startswith("data.valid.") or key == "data.valid.name")
            and not isinstance(field.default, pydantic.BaseModel)
        ):
            default = "" if field.default is None else f"`{json.dumps(field.default)}`"
            choices = getattr(field.annotation, "__args__", ())
            choices = [f"`{choice}`" for choice in choices if isinstance(choice, str)]
            meaning = field.description + f" One of {', '.join(choices)}." * bool(choices)
            rows.append((f"`{key}`", (default + " †" * (key in CORPUS_KEYS)).strip(), meaning))
    yield table(("Key", "Default", "Meaning"), rows)


def api_sections():
    yield "## API"
    yield "All names are in `transformer_jax`. A module's methods are called through Flax's `init` and `apply`."
    for name, value in callables().items():
        if "." not in name:
            yield f"### {name}"
        written = parameters(value)
        yield f"`{name}`" if written is None else f"`{name}({', '.join(written)})`"
        if value is tj.SHARDING_RULES:
            yield "Patterns with mesh axes. The first pattern found in a path splits the array's last dimensions."
        elif value.__doc__:
            yield as_markdown(inspect.cleandoc(value.__doc__))


def as_markdown(docstring):
    """`Args` and `Attributes` become lists."""
    text = re.sub(r"^(Args|Attributes):\n", "", docstring, flags=re.M)
    text = re.sub(r"^ {4}([*\w, ]+): ", lambda match: f"- `{match[1].replace(', ', '`, `')}`: ", text, flags=re.M)
    return re.sub(r"^ {8}", "  ", text, flags=re.M)


def render():
    return "\n\n".join([INTRODUCTION, *command_sections(), *key_sections(), *api_sections()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
