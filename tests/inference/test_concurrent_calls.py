"""Calls from several threads, cancelling, and what compiles."""

import concurrent.futures
import contextlib
import logging
import threading
import weakref

import jax
import pytest

import transformer_jax as tj
from transformer_jax.decoding import scheduler

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@contextlib.contextmanager
def nothing_compiles(caplog):
    caplog.clear()
    jax.config.update("jax_log_compiles", True)  # For all threads.
    try:
        with caplog.at_level(logging.WARNING):
            yield
    finally:
        jax.config.update("jax_log_compiles", False)
    assert not [text[:200] for text in caplog.messages if text.startswith("Compiling")]


@pytest.fixture
def held_engine(monkeypatch):
    """The engine takes no step until `go` is set. `sizes` has how many jobs it had at each."""
    advance, state = scheduler.Scheduler.advance, threading.Event()
    state.go, state.sizes = threading.Event(), []

    def held(self):
        state.sizes.append(len(self))
        state.set()
        assert state.go.wait(60)
        return advance(self)

    monkeypatch.setattr(scheduler.Scheduler, "advance", held)
    yield state
    state.go.set()


@pytest.mark.slow
def test_calls_that_overlap_share_steps_and_keep_their_sampling_settings(translator, pairs, held_engine):
    settings = [{"top_k": 3}, {"top_p": 0.9, "temperature": 2.0}, {"temperature": 1.5}, {"top_k": 100, "seed": 4}] * 3
    calls = [([source], options) for (source, _), options in zip(pairs, settings, strict=False)]
    with concurrent.futures.ThreadPoolExecutor(len(calls)) as threads:
        threading.Timer(1, held_engine.go.set).start()
        together = list(threads.map(lambda call: translator.translate(call[0], **call[1]), calls))
    assert max(held_engine.sizes) > 1
    assert together == [translator.translate(texts, **options) for texts, options in calls]


def test_a_cancelled_call_leaves_the_engine_and_disturbs_no_other(translator, pairs, held_engine):
    sources, cancel = [source for source, _ in pairs], threading.Event()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        cancelled = threads.submit(translator.translate, sources, cancel=cancel, batch_size=4)
        assert held_engine.wait(60)
        other = threads.submit(translator.translate, sources[:3], batch_size=4)
        cancel.set()
        with pytest.raises(concurrent.futures.CancelledError):
            cancelled.result()
        held_engine.go.set()
        actual = other.result()
    assert max(held_engine.sizes[1:]) <= 3 and actual == translator.translate(sources[:3], batch_size=4)


def test_a_failure_reaches_the_caller_and_the_next_call_works(translator, monkeypatch):
    expected = translator.translate(["The dog sees a cat."])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(scheduler.Scheduler, "_decode", lambda self: 1 / 0)
        translator.translate(["The dog sees a cat."] * 50)
    assert translator.translate(["The dog sees a cat."]) == expected


def test_sampling_settings_cause_no_compilation(translator, caplog):
    translator.translate(["The dog sees a cat."], temperature=0.7, max_length=30)
    with nothing_compiles(caplog):
        for options in ({"temperature": 1}, {"top_k": 5, "seed": 3}, {"top_p": 0.5, "top_k": 10**12}):
            translator.translate(["The dog sees a cat."], max_length=30, **options)
    with pytest.raises(AssertionError, match="Compiling"), nothing_compiles(caplog):
        translator.translate(["The dog sees a cat."], no_repeat_ngram=7)


def test_ten_length_penalties_compile_nothing_and_leave_nothing_behind(translator, caplog):
    def entries():
        return [
            len(value)
            for owner in (translator, translator._engine)
            for value in vars(owner).values()
            if isinstance(value, dict)
        ]

    options = {"beam_size": 2, "max_length": 30}
    translator.translate(["The dog sees a cat."], **options)
    before = entries()
    with nothing_compiles(caplog):
        scores = {
            translator.search(["The dog sees a cat."], length_penalty=step / 10, **options)[0].score
            for step in range(10)
        }
    assert len(scores) == 10 and entries() == before


def test_a_translator_frees_its_engine_without_the_garbage_collector(trained_run):
    translator = tj.Translator.load(trained_run)
    translator.translate(["The dog sees a cat."], beam_size=2, max_length=30)
    for thread in threading.enumerate():
        if thread.name == "decoding":
            thread.join()
    engine = weakref.ref(translator._engine)
    del translator
    assert engine() is None


@pytest.mark.slow
def test_after_warming_up_nothing_compiles(trained_run, pairs, caplog):
    translator, options = tj.Translator.load(trained_run), {"beam_size": 2, "batch_size": 8, "min_length": 2}
    sources = [source for source, _ in pairs]
    translator.warm_up(alignments=True, **options)
    with nothing_compiles(caplog), concurrent.futures.ThreadPoolExecutor(4) as threads:
        calls = [[*sources[:count], " ".join(sources[:joined])] for count in (0, 1, 5, 70) for joined in (1, 4, 9, 30)]
        assert all(threads.map(lambda texts: translator.n_best(texts, 2, alignments=True, **options), calls))
        translator.translate(["<b>The</b> dog sees {name}."], format="html", protect=True, **options)
