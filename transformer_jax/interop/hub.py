"""Fetching a model's files from the Hugging Face Hub, and saying why when that fails."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from transformer_jax.errors import InputError


def tokenizer_beside(folder_name: str) -> str | None:
    """In a diffusion pipeline, the tokenizer of the folder `text_encoder_2` is in the folder `tokenizer_2`."""
    match = re.fullmatch(r"text_encoder(_\d+)?", folder_name)
    return f"tokenizer{match[1] or ''}" if match else None


class Repository:
    """The model that `NAME` or `NAME@REVISION` means. A revision is a branch, a tag or a commit.

    `OWNER/PIPELINE/text_encoder` means that folder of a diffusion pipeline.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._id, at, revision = name.partition("@")
        self._revision = revision or None
        if at and Path(self._id).expanduser().is_dir():
            raise InputError(
                f"{name} does not exist; @ picks a revision on the Hugging Face Hub, and a folder has none "
                "(--step picks a run's checkpoint)"
            )
        pipeline, _, subfolder = self._id.rpartition("/")
        self._subfolders: list[str] = []
        if "/" in pipeline and (tokenizer := tokenizer_beside(subfolder)):
            self._id, self._subfolders = pipeline, [subfolder, tokenizer]
        # A mistyped path should not be sent to the Hub.
        is_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w.+/-]*)?", self._id + at + revision) and ".." not in name
        if not is_name:
            raise InputError(f"{name} does not exist")
        if "/" in self._id and (parent := Path(self._id).parent).is_dir():
            raise InputError(
                f"{name} does not exist; it is taken for a path, because {parent}/ is a folder here "
                "(for the Hugging Face Hub's model, work in another directory)"
            )

    def fetch(self, patterns: list[str]) -> Path:
        """The folder with the matching files. If the Hub fails, it is the cached folder, which may lack some files."""
        allowed = [f"{folder}/{pattern}" for folder in self._subfolders for pattern in patterns] or patterns
        nested = ["*/*/*" if self._subfolders else "*/*"]
        with self._hub() as hub:
            options = {"revision": self._revision, "allow_patterns": allowed, "ignore_patterns": nested}
            return Path(hub.snapshot_download(self._id, **options), *self._subfolders[:1])

    def file_names(self) -> list[str]:
        """Never answered from the cache, so it tells a file that is absent from one that could not be fetched."""
        with self._hub() as hub:
            paths = map(PurePosixPath, hub.list_repo_files(self._id, revision=self._revision))
        return [path.name for path in paths if list(path.parent.parts) == self._subfolders[:1]]

    @contextlib.contextmanager
    def _hub(self) -> Iterator[Any]:
        import huggingface_hub

        try:
            yield huggingface_hub
        except Exception as error:  # Each version of huggingface_hub raises another HTTP library's errors.
            raise InputError(f"{self._name} is not a folder here, and {self._cause(error)}") from error

    def _cause(self, error: BaseException) -> str:
        from huggingface_hub import constants, errors

        # The library reports a refusal as a gap in its cache, with the real error behind it.
        while error.__cause__ and isinstance(error, errors.LocalEntryNotFoundError):
            error = error.__cause__
        status = getattr(getattr(error, "response", None), "status_code", None)
        log_in = "set HF_TOKEN or run `hf auth login`"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"the Hugging Face Hub has no revision {self._revision} of it; give a branch, a tag or a commit"
        if isinstance(error, errors.GatedRepoError):
            return f"the Hugging Face Hub has it gated; accept its terms on its page, then {log_in}"
        if status == 404 or isinstance(error, errors.RepositoryNotFoundError):
            return f"the Hugging Face Hub has no such model; check the name, and for a private one {log_in}"
        if status in (401, 403):
            return (
                f"the Hugging Face Hub, or a proxy before it, denies access to it (HTTP {status}); "
                f"{log_in} with a token that may read it, or give a folder that holds the model"
            )
        if constants.HF_HUB_OFFLINE:
            return "the cache lacks some or all of its files while HF_HUB_OFFLINE is set; unset that to download them"
        reason = f"HTTP {status}" if status else next(iter(str(error).strip().splitlines()), type(error).__name__)
        return f"fetching it from the Hugging Face Hub failed ({reason}); try again, or give a folder that holds it"
