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

This page lists the public interface: the [commands](#commands), the [config keys](#config-keys) and the
[Python API](#api). Any change that breaks it has an upgrade step in the [changelog](../CHANGELOG.md). Submodules of the
package are internal. `python docs/make_reference.py` generates this page from the code."""
# Members that other packages of the library need, but that users should not rely on.
INTERNAL = {
    "attend", "candidates", "changed", "description", "encode_phrase", "fingerprint", "project", "replace", "samples",
    "setup", "step", "table", "width",
}  # fmt: skip
# The index of the API groups names by the package that defines them.
TOPICS = {
    "Models and layers": ("model", "ops"),
    "Training": ("training", "tasks"),
    "Data": ("data",),
    "Decoding": ("inference", "decoding"),
    "Saving and converting": ("checkpoints", "interop"),
    "Sharding": ("runtime",),
    "General": ("registry", "errors"),
}
EXPORTED = {name: getattr(tj, name) for name in sorted(tj.__all__, key=str.lower)}


def exported_base(value):
    return next((base for base in getattr(value, "__mro__", ())[1:] if EXPORTED.get(base.__name__) is base), None)


def members(value):
    """A class's documented methods and properties, without those that are listed under an exported base class."""
    base = exported_base(value)
    if base is tj.Task:  # The built-in tasks are exported to be subclassed through the methods of `Task`.
        return
    owners = [owner for owner in getattr(value, "__mro__", ()) if owner.__module__.startswith("transformer_jax")]
    for name in dict.fromkeys(name for owner in reversed(owners) for name in vars(owner)):
        member = getattr(value, name, None)
        if name == "__call__":
            is_listed = name not in dir(base or object) or member is not base.__call__
        else:
            is_public = not name.startswith("_") and name not in INTERNAL and (name != "execution" or value is tj.Model)
            is_code = inspect.isroutine(member) or isinstance(member, property)
            is_listed = is_public and is_code and member.__doc__ and not hasattr(base, name)
        if is_listed:
            yield name, member


def signature(name, value):
    """As it would be written in the source, without annotations."""
    if isinstance(value, property) or not callable(value) or value is tj.InputError:
        return name
    written = []
    for parameter in inspect.signature(value).parameters.values():
        is_flax_field = parameter.name in ("parent", "name") and hasattr(value, "apply")
        if parameter.name == "self" or parameter.name.startswith("_") or is_flax_field:
            continue
        if parameter.kind == parameter.KEYWORD_ONLY and not any(text.startswith("*") for text in written):
            written.append("*")
        text = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "") + parameter.name
        if parameter.default is tj.SHARDING_RULES:
            text += "=SHARDING_RULES"
        elif parameter.default is not parameter.empty:
            text += f"={getattr(parameter.default, '__name__', repr(parameter.default))}"
        written.append(text)
    return f"{name}({', '.join(written)})"


def commands():
    return typer.main.get_command(app).commands


def flag(parameter):
    if parameter.param_type_name == "option":
        return ", ".join([*parameter.opts, *parameter.secondary_opts])
    return parameter.metavar or parameter.name.upper()


def table(header, rows):
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(
        "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in line) + " |" for line in lines
    )


def link(name):
    return f"[`{name}`](#{name.lower()}{'-1' if name in commands() else ''})"  # `train` is a command's heading first.


def command_sections():
    yield "## Commands"
    yield "Run a command as `transformer-jax COMMAND` or `python -m transformer_jax COMMAND`."
    first_command_with = {}
    for name, command in commands().items():
        rows, shared = [], {}
        for parameter in command.params:
            has_default = parameter.default not in (None, False) and parameter.param_type_name == "option"
            meaning = parameter.help + f" Default: `{str(parameter.default).lower()}`." * has_default
            first = first_command_with.setdefault((flag(parameter), meaning), name)
            if first == name or parameter.required or parameter.param_type_name != "option":
                rows.append((f"`{flag(parameter)}`", meaning))
            else:
                shared.setdefault(first, []).append(f"`{parameter.opts[0]}`")
        rows += [(", ".join(flags), f"As in `{first}`.") for first, flags in shared.items()]
        yield from (f"### {name}", command.help, table(("Argument", "Meaning"), rows))


def key_sections():
    yield "## Config keys"
    yield (
        "A default that is marked † [follows the corpus and the preset](training.md#presets-and-defaults); the value "
        "shown applies when there is no corpus. The other keys under `model` are the fields of "
        f"{link('TransformerConfig')}, and the keys under `decoding` are the fields of {link('DecodingOptions')}. "
        "`data.valid` takes the same keys as `data.train`, except `weight`."
    )
    rows = []
    for key, field in config_keys().items():
        is_repeated = key.startswith("data.valid.") and key != "data.valid.name"
        if field.description and not is_repeated and not isinstance(field.default, pydantic.BaseModel):
            default = "" if field.default is None else f"`{json.dumps(field.default)}`"
            choices = [f"`{choice}`" for choice in getattr(field.annotation, "__args__", ()) if isinstance(choice, str)]
            meaning = field.description + f" One of {', '.join(choices)}." * bool(choices)
            rows.append((f"`{key}`", (default + " †" * (key in CORPUS_KEYS)).strip(), meaning))
    yield table(("Key", "Default", "Meaning"), rows)


def api_sections():
    yield "## API"
    yield "Every name is in `transformer_jax`. Call a Flax module's methods through `init` and `apply`."
    by_topic = {topic: [] for topic in TOPICS}
    for name, value in EXPORTED.items():
        package = "runtime" if value is tj.SHARDING_RULES else value.__module__.split(".")[1]
        by_topic[next(topic for topic in TOPICS if package in TOPICS[topic])].append(link(name))
    yield table(("Topic", "Names"), [(topic, ", ".join(links)) for topic, links in by_topic.items()])

    for name, value in EXPORTED.items():
        yield from (f"### {name}", f"`{signature(name, value)}`")
        if value is tj.SHARDING_RULES:
            yield f"The default rules of {link('shardings')}, for FSDP and for Megatron-style tensor parallelism."
            continue
        if base := exported_base(value):
            yield f"A subclass of {link(base.__name__)}."
        yield from as_markdown(value.__doc__)
        for member_name, member in members(value):
            yield from (f"**`{signature(f'{name}.{member_name}', member)}`**", *as_markdown(member.__doc__))


def as_markdown(docstring):
    """The sections `Args` and `Attributes` become lists."""
    if docstring:
        text = re.sub(r"^(Args|Attributes):\n", "", inspect.cleandoc(docstring), flags=re.M)
        text = re.sub(r"^ {4}([*\w, ]+): ", lambda match: f"- `{match[1].replace(', ', '`, `')}`: ", text, flags=re.M)
        yield re.sub(r"^ {8}", "  ", text, flags=re.M)


def render():
    return "\n\n".join([INTRODUCTION, *command_sections(), *key_sections(), *api_sections()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
