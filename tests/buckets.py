"""An in-memory file system behind `s3://`, so that remote paths are tested without a network."""

import contextlib
from typing import ClassVar

import fsspec
from etils.epath.backend import fsspec_backend
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry


class Bucket(MemoryFileSystem):
    """As in an object store, a folder exists only while it holds a file."""

    protocol = "s3"
    root_marker = ""
    store: ClassVar[dict] = {}
    pseudo_dirs: ClassVar[list] = [""]

    @classmethod
    def _strip_protocol(cls, path):
        return str(path).removeprefix("s3://").strip("/")

    def mkdir(self, path, create_parents=True, **kwargs):
        pass


@contextlib.contextmanager
def in_memory_s3():
    fsspec.register_implementation("s3", Bucket, clobber=True)
    fsspec_backend._get_filesystem.cache_clear()
    try:
        yield Bucket()
    finally:
        Bucket.store.clear()
        del _registry["s3"]
        fsspec_backend._get_filesystem.cache_clear()
