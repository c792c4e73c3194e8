"""No call waits for a larger one, or for a compilation that it does not need."""

import concurrent.futures
import threading

import numpy as np
import pytest

import transformer_jax as tj
from transformer_jax.decoding.scheduler import Job, Scheduler
from transformer_jax.decoding.search_state import Request
from transformer_jax.decoding.slot_shapes import Buckets, CompiledShapes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHORT, LONG = "The dog sees a cat.", "the dog sees a cat and " * 8
GREEDY = {"beam_size": 1, "batch_size": 8}


@pytest.fixture
def hold(monkeypatch):
    """Stops the calls of a `Scheduler` method for which `condition` holds, until `go` is set."""
    reached, go = threading.Event(), threading.Event()

    def patch(name, condition):
        method = getattr(Scheduler, name)

        def held(self, *arguments):
            if condition(self, *arguments):
                reached.set()
                assert go.wait(120)
            return method(self, *arguments)

        monkeypatch.setattr(Scheduler, name, held)
        return reached, go

    yield patch
    go.set()


def test_a_short_call_ends_while_a_large_one_stands_still(translator, hold):
    expected = translator.translate([SHORT], **GREEDY)
    reached, go = hold("advance", lambda scheduler: len(scheduler) > 8)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        large = threads.submit(translator.translate, [f"{SHORT} " * 2 + "a" * size for size in range(60)], **GREEDY)
        assert reached.wait(120)
        assert translator.translate([SHORT], **GREEDY) == expected and not large.done()
        go.set()
        assert len(large.result()) == 60


def test_a_call_of_one_sentence_goes_before_all_larger_calls_that_wait():
    scheduler = Scheduler(None, None, np.zeros(1), Buckets(8, 1), (0, 8))
    for call, size in [*((call, 20) for call in range(128)), ("first", 1), ("second", 1)]:
        scheduler.add([Job(Request(index, [3], 0, 9), None, call) for index in range(size)])
    assert [job.call for job in scheduler.waiting[:131]] == ["first", "second", *range(128), 0]


def test_calls_go_on_while_shapes_compile(trained_run, translator, pairs, hold):
    texts, options = [source for source, _ in pairs[:12]], GREEDY | {"max_length": 40}
    served = tj.Translator.load(trained_run)
    served.warm_up(background=True, max_source_tokens=32, **options)
    reached, go = hold("compile", lambda *_: True)
    assert served.translate(texts, **options) == translator.translate(texts, **options) and reached.is_set()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        longer = threads.submit(served.translate, [LONG], **GREEDY)  # No shape is ready for its length cap.
        assert served.translate(texts[:1], **options) == translator.translate(texts[:1], **options)
        assert not longer.done()
        go.set()
        assert longer.result() == translator.translate([LONG], **GREEDY)


def test_a_shape_is_taken_once_it_is_compiled_even_if_that_failed():
    shapes, compiled = CompiledShapes(), []
    for shape in ((4, 64), (2, 32), (2, 256)):
        shapes.require(shape, compiled.append)
    assert compiled == [(4, 64), (2, 256)]
    for shape, stand_in, compile in [((8, 32), (4, 64), compiled.append), ((1, 128), (2, 256), lambda _: 1 / 0)]:
        assert shapes.nearest(shape, compile) == stand_in
        for thread in threading.enumerate():
            if thread.name == "compiling":
                thread.join()
        assert shapes.nearest(shape, compile) == shape
    assert compiled[2:] == [(8, 32)]
