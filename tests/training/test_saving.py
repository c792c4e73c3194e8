"""When a run saves, which checkpoints it keeps, and how its metrics survive a full disk or damage."""

import errno
import json
import struct
import types
from pathlib import Path

import pytest
from tensorboardX.proto.event_pb2 import Event

import transformer_jax as tj
from tests.commands import VALID, assert_trees_equal, records
from transformer_jax.checkpoints import store
from transformer_jax.training import metrics, save_timer, validation


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.slow
def test_the_best_checkpoints_are_kept_beside_the_latest(tiny_config, tmp_path, command, monkeypatch):
    losses = iter([5.0, 2.0, 4.0, 6.0, 3.0, 7.0, 8.0])
    monkeypatch.setattr(
        validation.Validator, "__call__", lambda *_, is_last: validation.Report({"valid_loss": next(losses)})
    )
    settings = [*VALID, "validation.metric=loss", "validation.every_steps=1", "checkpoint={keep: 1, keep_best: 2}"]
    command("train", tiny_config, *settings, "training.max_steps=4").ok()
    assert names(tmp_path / "run/checkpoints") == ["2", "3", "4"]
    losses = iter([3.0, 7.0, 2.0])
    command("train", tiny_config, *settings).ok()
    assert names(tmp_path / "run/checkpoints") == ["2", "5", "6"]
    assert_trees_equal(tj.load(tmp_path / "run")[1], tj.load(tmp_path / "run", step=2)[1])


@pytest.mark.parametrize(("is_delayed", "expected"), [(False, ["3", "6", "9"]), (True, ["4", "8", "9"])])
@pytest.mark.slow
def test_a_run_saves_by_the_clock(is_delayed, expected, tiny_config, tmp_path, monkeypatch):
    clock, given = [], [0]
    monkeypatch.setattr(save_timer, "time", types.SimpleNamespace(monotonic=lambda: 240 * len(clock)))
    is_due = save_timer.SaveTimer.is_due
    monkeypatch.setattr(save_timer.SaveTimer, "is_due", lambda *both: clock.append(0) or is_due(*both))
    if is_delayed:  # As among several hosts.
        init = save_timer.SaveTimer.__init__

        def delayed_init(timer, *arguments):
            init(timer, *arguments)
            timer._global_max = lambda number: given.append(number) or given[-2]

        monkeypatch.setattr(save_timer.SaveTimer, "__init__", delayed_init)
    tj.train(tiny_config, overrides={"checkpoint.every_minutes": 10, "training.max_steps": 9})
    assert names(tmp_path / "run/checkpoints") == expected


def test_metrics_wait_while_the_disk_is_full(tmp_path, monkeypatch):
    files, open_file = metrics.MetricsFiles(tmp_path, 0), Path.open

    def write_half(path, mode):
        with open_file(path, mode) as file:
            file.write(b"half a rec")
        raise OSError(errno.ENOSPC, "No space left on device")

    for step in range(1, 41):
        with monkeypatch.context() as patch:
            if 2 < step < 30:
                patch.setattr(Path, "open", write_half)
            files({"step": step, "time": 0, "loss": step / 2})
    assert [record["step"] for record in records(tmp_path)] == list(range(1, 41))
    content, events = next((tmp_path / "tensorboard").iterdir()).read_bytes(), []
    while content:
        (size,) = struct.unpack_from("<Q", content)
        events.append(Event.FromString(content[12 : 12 + size]))
        content = content[16 + size :]
    assert [(event.step, event.summary.value[0].simple_value) for event in events[2:]] == [
        (step, step / 2) for step in range(1, 41)
    ]


@pytest.mark.parametrize("saves", [False, True])
def test_lost_metrics_are_named_and_never_hide_a_lost_checkpoint(saves, tmp_path, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    words = r"is saved, but .* cannot write .*metrics\.jsonl: No space" if saves else "cannot save step 7 to .*No space"
    with (
        pytest.raises(OSError, match=words),
        metrics.MetricsFiles(tmp_path, 0),
        store.CheckpointWriter(tmp_path / "checkpoints", 1) as writer,
    ):
        if not saves:
            monkeypatch.setattr(store, "_start_saving", lambda *_: types.SimpleNamespace(result=no_room))
        writer.save(7, {"run": {"name": "last"}})
        opened = Path.open
        monkeypatch.setattr(Path, "open", lambda p, *a, **k: no_room() if p.suffix == ".jsonl" else opened(p, *a, **k))


def test_metrics_survive_the_damage_around_them(tmp_path, monkeypatch):
    lines = [json.dumps({"step": step, "loss": 1.0}).encode() + b"\n" for step in range(1, 6)]
    pieces = [lines[0], lines[1][:9], bytes(99), lines[2], b"\xff}\n[]\n{}\n", lines[3], lines[4], b'{"step": 2']
    (tmp_path / "metrics.jsonl").write_bytes(b"".join(pieces))
    metrics.MetricsFiles(tmp_path, step=4)
    assert (tmp_path / "metrics.jsonl").read_bytes() == lines[0] + lines[2] + lines[3]
