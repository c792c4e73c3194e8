"""What the benchmarks share: a process for each contestant, peak memory, and a description of the machine."""

import concurrent.futures
import importlib.metadata
import importlib.util
import multiprocessing
import os
import platform
import re
import resource
import time
from pathlib import Path
from unittest import mock


def own_process(environment=None):
    """An executor with one fresh process, so that libraries share neither threads nor a memory count."""
    process = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, environment or {}):
        process.submit(int).result()  # It starts with its first task.
    return process


def in_own_process(function, *arguments):
    with own_process() as process:
        return process.submit(function, *arguments).result()


def peak_gigabytes():
    """Of this process's host memory."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024) / 1e9


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def backend():
    import jax

    return jax.default_backend()


def missing(*modules):
    """Why something that needs these modules cannot run, if one is not installed."""
    return next((f"{name} is not installed" for name in modules if not importlib.util.find_spec(name)), None)


def versions(*packages):
    def version(package):
        try:
            return f"{package} {importlib.metadata.version(package)}"
        except importlib.metadata.PackageNotFoundError:
            return f"no {package}"

    return ", ".join(map(version, packages))


def product_rate():
    """The device's name, and its GFLOP/s on large matmuls: float32 on a CPU, and 16 bits elsewhere."""
    import jax

    # Every GPU with tensor cores has float16, and those that have bfloat16 run both at one rate.
    size, dtype = {"cpu": (2048, "float32"), "gpu": (8192, "float16")}.get(jax.default_backend(), (8192, "bfloat16"))
    matrix, square = jax.random.normal(jax.random.key(0), (size, size), dtype), jax.jit(lambda a: a @ a)
    seconds = sorted(timed(lambda: square(matrix).block_until_ready())[1] for _ in range(11))[5]
    return jax.devices()[0].device_kind, 2 * size**3 / seconds / 1e9


def print_machine(*packages):
    cpuinfo = Path("/proc/cpuinfo")
    name = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    device, rate = in_own_process(product_rate)
    processor = name[1] if name else platform.machine()
    print(f"{processor}, {os.cpu_count()} cores; {device} at {rate:,.0f} GFLOP/s; {versions('jax', *packages)}\n")
    return rate


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()
