"""Decoding on several devices, in little memory and in float16, against decoding on result device in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import transformer_jax as tj
from tests.commands import VALID, records, write_pairs
from transformer_jax.decoding import engine, scheduler
from transformer_jax.decoding.slot_shapes import Buckets
from transformer_jax.runtime import memory
from transformer_jax.runtime.precision import rounded_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

GREEDY = {"beam_size": 1, "max_length": 24}


@pytest.fixture
def sources(pairs):
    return [source for source, _ in pairs[:40]]


@pytest.fixture
def steps(monkeypatch):
    """The devices and the number of slots of each decoding step."""
    seen, decode = [], scheduler.Scheduler._decode

    def watched(self):
        decode(self)
        seen.append((frozenset(self.slots.search.step.devices()), self.shape[0]))

    monkeypatch.setattr(scheduler.Scheduler, "_decode", watched)
    return seen


def devices_in(steps):
    return {device.id for devices, _ in steps for device in devices}


@pytest.mark.slow
def test_four_devices_share_a_long_input_and_one_takes_a_short_one(
    translator, trained_run, sources, use_devices, steps
):
    expected = translator.translate(sources, batch_size=8, **GREEDY)
    assert devices_in(steps) == {0}
    use_devices(4)
    on_four = tj.Translator.load(trained_run)
    assert on_four.translate(sources[:2], batch_size=8, **GREEDY) == expected[:2] and devices_in(steps) == {0}
    assert on_four.translate(sources, batch_size=8, **GREEDY) == expected and devices_in(steps) == {0, 1, 2, 3}

    steps.clear()
    model, variables, tokenizer = tj.load(trained_run)
    pinned = tj.Translator(model, jax.device_put(variables, jax.devices()[2]), tokenizer)
    assert pinned.translate(sources, batch_size=8, **GREEDY) == expected and devices_in(steps) == {2}


@pytest.mark.slow
def test_the_command_and_validation_take_every_device(
    trained_run, tiny_config, tmp_path, pairs, command, use_devices, steps
):
    write_pairs(tmp_path / "valid", pairs[101:201])
    outputs = []
    for count in (1, 4):
        use_devices(count)
        steps.clear()
        translated = command("translate", trained_run, "--input", tmp_path / "valid.en").ok().out
        assert len(devices_in(steps)) == count
        steps.clear()
        run = tmp_path / str(count)
        settings = [f"training.init_from={trained_run}", "model={}", "tokenizer={}", "training.learning_rate=1e-9"]
        command("train", tiny_config, *VALID, *settings, "training.max_steps=1", f"output_dir={run}").ok()
        assert len(devices_in(steps)) == count
        outputs.append((translated, records(run, "valid_bleu")[0]["valid_bleu"]))
    assert outputs[0] == outputs[1] and outputs[0][1] > 10


def test_an_accelerator_computes_few_slots_for_few_sentences():
    buckets = Buckets(slots=512, beams=4)
    assert [buckets.for_slots(20, sentences)[0] for sentences in (1, 2, 9, 33, 129)] == [1, 8, 32, 128, 512]
    assert buckets.for_slots(20, 2, now=(512, 32))[0] == 128


def test_the_batch_follows_the_free_memory(translator, trained_run, sources, steps, monkeypatch):
    expected, small = translator.translate(sources, batch_size=8, **GREEDY), tj.Translator.load(trained_run)
    needed = engine.peak_bytes(small._weights.program(tj.DecodingOptions(beam_size=1), 0), 8)
    monkeypatch.setattr(memory, "free_bytes", lambda _: 1.2 * needed)
    steps.clear()
    assert small.translate(sources, **GREEDY) == expected and max(slots for _, slots in steps) == 8


def test_exhausted_memory_shrinks_the_batch_or_names_the_option(translator, trained_run, sources, command, monkeypatch):
    expected, small = translator.translate(sources, batch_size=8, **GREEDY), tj.Translator.load(trained_run)
    decode, calls, most = scheduler.Scheduler._decode, [], 8

    def limited(self):
        calls.append(self.buckets.slots)
        if len(calls) > 3 and self.buckets.slots > most:  # Some sentences have finished by then.
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")
        decode(self)

    monkeypatch.setattr(scheduler.Scheduler, "_decode", limited)
    assert small.translate(sources, batch_size=32, **GREEDY) == expected and set(calls) == {32, 16, 8}
    calls.clear()
    assert small.translate(sources, batch_size=32, **GREEDY) == expected and set(calls) == {8}
    most = 0
    arguments = ["--batch-size", 1, "--beam-size", 1]
    command("translate", trained_run, *arguments, stdin=b"A dog.\n").refused("out of memory", "--batch-size")


@pytest.mark.parametrize("stack", [None, "encoder", "decoder"])
def test_float16_gives_the_text_of_float32_even_if_it_overflows(stack, trained_run, sources):
    model, variables, tokenizer = tj.load(trained_run)
    if stack:  # The same function in float32, with hidden units that float16 cannot hold.
        block = variables["params"][stack]["layers_0"]["feed_forward"]
        gain = 6e4 / max(abs(block["hidden"][name]).max() for name in block["hidden"])
        block["hidden"] = jax.tree.map(lambda weight: weight * gain, block["hidden"])
        block["output"]["kernel"] /= gain
    half = model.clone(dtype=jnp.float16, activation_dtype=jnp.float16)
    rounded = {"params": rounded_weights(half, variables["params"])}
    exact = tj.Translator(model, jax.tree.map(jnp.float32, rounded), tokenizer)
    expected = exact.translate(sources[:8], batch_size=8, **GREEDY)
    searching, scoring = (tj.Translator(half, variables, tokenizer) for _ in range(2))
    assert searching.translate(sources[:8], batch_size=8, **GREEDY) == expected
    actual, scores = (
        [result.score for result in translator.score(sources[:8], expected)] for translator in (scoring, exact)
    )
    np.testing.assert_allclose(actual, scores, atol=0.05)
    assert {translator._models[0].dtype for translator in (searching, scoring)} == {
        jnp.float32 if stack else jnp.float16
    }
