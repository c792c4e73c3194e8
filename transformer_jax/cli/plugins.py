"""`--plugin`, which every command takes."""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from transformer_jax.errors import InputError

Plugins = Annotated[
    list[str] | None,
    Option(metavar="FILE_OR_MODULE", help="Python code of yours to run first, which registers parts. Repeatable."),
]


def with_plugins(command: Callable) -> Callable:
    """A command that has the parameter `plugin` loads them itself."""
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
    """A file may import its neighbours, and a module may lie in the working directory."""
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
            raise  # The plugin was found, and lacks something itself.
        raise InputError(f"--plugin {name}: there is no such file or module") from error
