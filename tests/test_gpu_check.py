"""The report of `benchmarks/gpu_check.py`, with stand-ins for the commands that take minutes."""

import gpu_check
import pytest
from measuring import print_table

# What `training_speed.py` prints, up to the start of its peers.
OURS = "Ours: bfloat16, cuDNN attention\n\nOurs, while the peers start: 710,000 target tokens/s\n"


def report(tmp_path, capsys, monkeypatch, stages, *arguments):
    (tmp_path / "train.en.gz").touch()
    device = '{"platform": "gpu", "name": "1 x NVIDIA H100", "capability": "9.0"}'
    monkeypatch.setattr(gpu_check, "DESCRIBE_DEVICES", f"print({device!r})")
    monkeypatch.setattr(gpu_check, "STAGES", stages)
    status = gpu_check.main([str(tmp_path), *arguments])
    table = capsys.readouterr().out.partition("## Report")[2].strip().splitlines()
    return status, {cells[1]: cells[2:4] for line in table if (cells := [cell.strip() for cell in line.split("|")])}


def test_the_main_job_comes_first():
    assert next(iter(gpu_check.STAGES.values()))[0] is gpu_check.main_job


def test_the_table_comes_after_stages_that_fail_hang_or_are_interrupted(tmp_path, capsys, monkeypatch):
    def fails(check):
        check.add("Before", 1)
        check.python("-c", "import no_such_module")

    def hangs(check):
        # The child keeps the pipe open, so the stage ends only if it is killed too.
        check.python("-c", "import os, signal; os.fork(); signal.pause()")

    def interrupted(check):
        raise KeyboardInterrupt

    stages = {
        "a": (fails, 1),
        "b": (hangs, 0.001),
        "c": (lambda check: check.add("After", 2), 1),
        "d": (interrupted, 1),
    }
    status, rows = report(tmp_path, capsys, monkeypatch, stages, "--seconds", "300")
    assert status == 1 and rows["Device"][0] == "1 x NVIDIA H100" and "jax 0." in rows["Versions"][0]
    assert rows["Stage a"][0] == "FAILED: exit status 1: ModuleNotFoundError: No module named 'no_such_module'"
    assert rows["Stage b"][0] == "FAILED: ran out of time" and rows["The remaining stages"][0] == "INTERRUPTED"
    assert (rows["Before"][0], rows["After"][0]) == ("1", "2")


@pytest.mark.parametrize(
    ("peers", "ratio"),
    [
        ({"packed": "600,000", "eager": "360,000"}, "1.20"),
        ({"eager": "360,000"}, "2.00 (without the skipped peer)"),
        ({}, "no peer ran"),
    ],
)
def test_training_is_compared_with_the_faster_of_the_peers_that_ran(peers, ratio, tmp_path, capsys):
    speeds = {"ours": "720,000"} | {f"PyTorch, {name}": speed for name, speed in peers.items()}
    print_table(["", "Speed", "Ratio"], [(name, f"{speed} (1 to 2)", "1.00") for name, speed in speeds.items()])
    left_out = [f"PyTorch, {name}, is left out: torch is not installed\n" for name in {"packed", "eager"} - set(peers)]
    check = gpu_check.Check(tmp_path, tmp_path, output=OURS + "".join(left_out) + capsys.readouterr().out)
    check.python = lambda *arguments: None
    gpu_check.training_speed(check)
    ours, packed, _, compared = (row[1:] for row in check.rows)
    assert ours == ("720,000 (bfloat16, cuDNN attention)", "700,000 on an H100") and compared == (ratio, "1.2")
    assert packed[0] == peers.get("packed", "skipped: torch is not installed")


def test_our_speed_is_reported_even_if_a_peer_uses_up_the_time(tmp_path):
    def too_slow(*arguments):
        raise gpu_check.Failure("ran out of time")

    check = gpu_check.Check(tmp_path, tmp_path, output=OURS)
    check.python = too_slow
    assert not gpu_check.attempt(check, "training", gpu_check.training_speed, None)
    assert [row[1] for row in check.rows] == ["710,000 (bfloat16, cuDNN attention)", "FAILED: ran out of time"]
