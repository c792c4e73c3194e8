"""The `download` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from transformer_jax.files import require_local


def download(
    corpus: Annotated[Literal["multi30k", "wmt14"], Argument(help="`multi30k` or `wmt14`; both are English-German.")],
    folder: Annotated[Path | None, Argument(help="Where to put the files. Default: data/CORPUS.")] = None,
    mirror: Annotated[str | None, Option(help="The URL of a mirror that has the same paths.")] = None,
) -> None:
    """Download a public corpus."""
    from transformer_jax.data.download import download_multi30k, download_wmt14

    folder = folder or Path("data", corpus)
    require_local(folder, "the folder")
    fetch = download_multi30k if corpus == "multi30k" else download_wmt14
    fetch(folder, *([mirror.rstrip("/")] if mirror else []))
    print(folder)
