"""`download`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from transformer_jax.files import require_local


def download(
    corpus: Annotated[Literal["multi30k", "wmt14"], Argument(help="`multi30k` or `wmt14`; both are English-German.")],
    folder: Annotated[Path | None, Argument(help="Unset, data/CORPUS.")] = None,
    mirror: Annotated[str | None, Option(help="A URL to fetch the same paths from.")] = None,
) -> None:
    """Fetch a public corpus."""
    from transformer_jax.data.readers.download import download_multi30k, download_wmt14

    folder = folder or Path("data", corpus)
    require_local(folder, "the folder")
    fetch = download_multi30k if corpus == "multi30k" else download_wmt14
    fetch(folder, *([mirror.rstrip("/")] if mirror else []))
    print(folder)
