"""What the benchmarks share: a separate process for each library, peak memory, and a description of the machine."""

import importlib.metadata
import importlib.util
import multiprocessing
import os
import platform
import re
import resource
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

CPU_MATMUL_SIZE = 2048
worker = threading.local()  # What a process from `new_process` keeps between the functions that are submitted to it.


def new_process(environment=None):
    """An executor with one fresh process, so that libraries share neither threads nor their peak memory."""
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, environment or {}):
        process.submit(int).result()  # The process starts only with its first task.
    return process


def in_new_process(function, *arguments):
    with new_process() as process:
        return process.submit(function, *arguments).result()


def peak_gigabytes():
    """The peak host memory of this process."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024) / 1e9


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def backend():
    import jax

    return jax.default_backend()


def missing(*modules):
    """Names the first of `modules` that is not installed, or returns None."""
    return next((f"{name} is not installed" for name in modules if not importlib.util.find_spec(name)), None)


def versions(*packages):
    def version(package):
        try:
            return f"{package} {importlib.metadata.version(package)}"
        except importlib.metadata.PackageNotFoundError:
            return f"no {package}"

    return ", ".join(map(version, packages))


def matmul_throughput():
    """The device's name, and its GFLOP/s on large matmuls: float32 on a CPU, and 16 bits elsewhere."""
    import jax

    # Every GPU with tensor cores has float16, and those that have bfloat16 run both at one rate.
    size = CPU_MATMUL_SIZE if backend() == "cpu" else 8192
    dtype = {"cpu": "float32", "gpu": "float16"}.get(backend(), "bfloat16")
    matrix, square = jax.random.normal(jax.random.key(0), (size, size), dtype), jax.jit(lambda a: a @ a)
    seconds = sorted(timed(lambda: square(matrix).block_until_ready())[1] for _ in range(11))[5]
    return jax.devices()[0].device_kind, 2 * size**3 / seconds / 1e9


def print_machine(*packages):
    """Also returns the matmul throughput, in GFLOP/s."""
    cpuinfo = Path("/proc/cpuinfo")
    name = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    device, gflops = in_new_process(matmul_throughput)
    processor = name[1] if name else platform.machine()
    print(f"{processor}, {os.cpu_count()} cores; {device} at {gflops:,.0f} GFLOP/s; {versions('jax', *packages)}\n")
    return gflops


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()
