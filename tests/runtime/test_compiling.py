"""The persistent compilation cache, in a process that stands in for one of several on GPUs."""

import concurrent.futures

import jax
import numpy as np
import pytest

from transformer_jax.runtime import hosts
from transformer_jax.training import trainer


def compiling_consults_the_cache():
    events = []

    def note(event, **_):
        events.append(event)

    jax.monitoring.register_event_listener(note)
    try:
        jax.jit(lambda x: x + 1).lower(np.float32(1)).compile()
    finally:
        jax.monitoring.unregister_event_listener(note)
    return "/jax/compilation_cache/compile_requests_use_cache" in events


@pytest.mark.parametrize(("backend", "processes", "is_cached"), [("gpu", 2, False), ("gpu", 1, True), ("tpu", 2, True)])
def test_no_thread_of_a_run_on_several_gpu_processes_uses_the_cache(
    backend, processes, is_cached, tiny_config, monkeypatch
):
    used_cache = []

    def first_use_of_the_devices(mesh):
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            used_cache.extend([compiling_consults_the_cache(), thread.submit(compiling_consults_the_cache).result()])
        raise KeyboardInterrupt

    assert compiling_consults_the_cache()  # So it is already open, as it may be in a user's program.
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(jax, "process_count", lambda: processes)
    monkeypatch.setattr(hosts, "StopRequests", first_use_of_the_devices)
    with pytest.raises(KeyboardInterrupt):
        trainer.train(tiny_config)
    assert used_cache == [is_cached] * 2 and compiling_consults_the_cache()
