"""Real processes: signals, a full disk, and two hosts on this machine."""

import resource
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import transformer_jax as tj
from tests.commands import VALID, assert_trees_equal, finish, losses, records, saved_state, start, wait_until
from transformer_jax.checkpoints import model_folder
from transformer_jax.checkpoints.store import CheckpointWriter, saved_steps

pytestmark = pytest.mark.slow

ENDLESS = "training.max_steps=1000000"


def test_signals_and_a_kill_during_a_save_change_no_bit(tiny_config, tmp_path):
    run = tmp_path / "run"
    for number in (signal.SIGTERM, signal.SIGINT):
        steps = len(records(run))
        process = start("train", tiny_config, ENDLESS)
        wait_until(lambda steps=steps: len(records(run)) > steps, process)
        process.send_signal(number)
        result = finish(process)
        assert result.status == 128 + number and "Traceback" not in result.err
        assert saved_steps(run / "checkpoints")[-1] == records(run)[-1]["step"]

    process = start("train", tiny_config, ENDLESS, "checkpoint.every_steps=2")
    wait_until(lambda: list(run.glob("checkpoints/*tmp*/*")), process)
    process.kill()
    finish(process)
    last = f"training.max_steps={records(run)[-1]['step'] + 3}"
    # Not in this process: its eight devices give XLA more threads, which add in another order.
    for folder in (run, tmp_path / "whole"):
        finish(start("train", tiny_config, last, f"output_dir={folder}")).ok()
    assert_trees_equal(saved_state(run), saved_state(tmp_path / "whole"))
    assert losses(run) == losses(tmp_path / "whole") and not list(run.glob("checkpoints/*tmp*"))


@pytest.mark.parametrize("writer", [(model_folder, "save"), (CheckpointWriter, "save")], ids=["model", "checkpoint"])
def test_a_full_disk_fails_the_run_and_keeps_earlier_saves(tiny_config, tmp_path, command, monkeypatch, writer):
    command("train", tiny_config).ok()
    before, limits, save = (saved_state(tmp_path / "run"), resource.getrlimit(resource.RLIMIT_FSIZE), getattr(*writer))

    def save_with_no_room(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        save(*arguments)

    monkeypatch.setattr(*writer, save_with_no_room)
    try:
        result = command("train", tiny_config, "training.max_steps=9")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.status == 1 and result.err.splitlines()[-1].startswith("error: "), result.err
    assert_trees_equal(saved_state(tmp_path / "run"), before)
    tj.load(tmp_path / "run")


def test_sigterm_on_a_full_disk_says_in_one_line_which_step_is_lost(tiny_config, tmp_path):
    run, process = tmp_path / "run", start("train", tiny_config, ENDLESS, "checkpoint.every_steps=1000000")
    wait_until(lambda: len(records(run)) > 3, process)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (400, 400))
    process.terminate()
    result = finish(process)
    assert result.status == 1 and "Traceback" not in result.err, result.err
    assert result.err.splitlines()[-1].startswith("error: cannot save step ") and str(run) in result.err


def free_address():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{free.getsockname()[1]}"


@pytest.fixture
def start_two(tiny_config):
    started = []

    def launch(*settings):
        cluster = ["--coordinator", free_address(), "--num-processes", 2, "--process-id"]
        started.extend(start("train", tiny_config, *settings, *cluster, number) for number in (0, 1))
        return started[-2:]

    yield launch
    for process in started:
        process.kill()


def test_two_processes_stop_together_outlive_a_death_and_give_the_run_of_one(start_two, tiny_config, tmp_path, command):
    run, settings = tmp_path / "run", [*VALID, "validation.every_steps=1000000", "mesh.fsdp=2"]
    processes = start_two(*settings, ENDLESS)
    wait_until(lambda: len(records(run)) > 12, processes[0])
    processes[1].terminate()
    assert [finish(process).status for process in processes] == [128 + signal.SIGTERM] * 2
    assert len(saved_steps(run / "checkpoints")) == 1

    processes = start_two(*settings, ENDLESS)
    next(line for line in processes[0].stderr if "Compiling the step" in line)
    processes[1].terminate()
    assert [finish(process).status for process in processes] == [128 + signal.SIGTERM] * 2
    before, stopped = saved_steps(run / "checkpoints")
    assert stopped <= before + 2

    processes = start_two(*settings, ENDLESS)
    wait_until(lambda: len(records(run)) > stopped, processes[0])
    processes[1].kill()
    survivor = finish(processes[0])
    assert survivor.status == 1 and "another process has died" in survivor.err.splitlines()[-1], survivor.err
    assert saved_steps(run / "checkpoints") == [before, stopped]

    leader, follower = (finish(process).ok() for process in start_two(*settings, f"training.max_steps={stopped + 3}"))
    assert "Validation BLEU" in leader.out and "BLEU" not in follower.out + follower.err
    command("train", tiny_config, *VALID, f"training.max_steps={stopped + 5}").ok()
    command("train", tiny_config, f"training.max_steps={stopped + 5}", f"output_dir={tmp_path / 'one'}").ok()
    assert [record["step"] for record in records(run)] == list(range(1, stopped + 6))
    np.testing.assert_allclose(losses(run)[:20], losses(tmp_path / "one")[:20], atol=1e-3)
    assert saved_state(run)[1]["position"] == saved_state(tmp_path / "one")[1]["position"]


CUSTOM_BATCHES = """
import sys
import numpy as np
import transformer_jax as tj
from transformer_jax.runtime.hosts import join_cluster

folder, address, host = sys.argv[1], sys.argv[2], int(sys.argv[3])
join_cluster(address, 2, host)
sizes = {"src_vocab_size": 20, "tgt_vocab_size": 20, "d_model": 8, "num_encoder_layers": 1, "num_decoder_layers": 1}
config = {"model": sizes | {"d_ff": 8}, "training": {"max_steps": 6, "log_every": 1, "warmup_steps": 1}}
rows = np.random.RandomState(host).randint(20, size=(200, 4))
for name, last in (("whole", 6), ("parts", 2), ("parts", 6)):
    batches = tj.make_batches(rows, rows, None, start_id=0, batch_tokens=64, seed=host)
    stop = [lambda record: record["step"] == last] if host == 0 else []
    assert tj.train(config | {"output_dir": f"{folder}/{name}"}, batches=batches, callbacks=stop).step == last
"""


def test_two_processes_with_custom_batches_obey_a_callback_and_resume(tmp_path):
    command = [sys.executable, "-c", CUSTOM_BATCHES, tmp_path, free_address()]
    processes = [subprocess.Popen([*command, host], stderr=subprocess.PIPE, text=True) for host in "01"]
    assert all(result.ok() for result in [finish(process) for process in processes])
    assert_trees_equal(saved_state(tmp_path / "parts"), saved_state(tmp_path / "whole"))


def test_cluster_options_are_checked_before_anything_listens(tiny_config, command):
    command("train", tiny_config, "--process-id", 1).refused("go together")
    command("train", tiny_config, "--coordinator", "127.0.0.1:1", "--num-processes", 2, "--process-id", 2).refused(
        "0 to 1"
    )
