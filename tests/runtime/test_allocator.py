import os
import platform
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from transformer_jax.runtime.allocator import keep_freed_memory

KEYS = ("Size:", "Rss:", "VmFlags:")
# In a process of its own, because the settings last.
SCRIPT = """
from transformer_jax.runtime.allocator import ask_for_huge_pages, keep_freed_memory
keep_freed_memory()
ask_for_huge_pages(2**62)  # More than there is, which is no error.
ask_for_huge_pages(3 * 2**30)
print(open("/proc/self/smaps").read())
"""


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not Path("/sys/kernel/mm/transparent_hugepage").exists(),
    reason="needs glibc and a kernel with huge pages",
)
def test_the_heap_keeps_a_block_marked_for_huge_pages_without_touching_it():
    maps = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True).stdout
    fields = [[line.split()[1:] for line in maps.splitlines() if line.startswith(key)] for key in KEYS]
    marked = [(int(size[0]), int(used[0])) for size, used, flags in zip(*fields, strict=True) if "hg" in flags]
    kilobytes, resident = max(marked)
    assert kilobytes >= 3 * 2**20 > 100 * resident


@pytest.mark.parametrize(
    ("platforms", "plugin", "is_tuned"),
    [
        ("", None, True),
        ("", "jax_plugins", False),
        ("", "libtpu", False),
        ("cpu", "jax_plugins", True),
        ("cuda,cpu", "jax_plugins", False),
    ],
)
def test_the_allocator_is_tuned_only_where_the_cpu_computes(platforms, plugin, is_tuned):
    with (
        mock.patch.object(os, "environ", {"JAX_PLATFORMS": platforms}),
        mock.patch("platform.libc_ver", return_value=("glibc", "2.39")),
        mock.patch("importlib.util.find_spec", lambda name: name == plugin),
        mock.patch("ctypes.CDLL") as glibc,
    ):
        keep_freed_memory()
    assert glibc.return_value.mallopt.called == is_tuned
