import errno
import json
import shutil
import socket
from pathlib import Path

import pytest

import transformer_jax as tj
from tests import damage
from tests.commands import assert_trees_equal, finish, losses, records, saved_state, start
from transformer_jax.checkpoints import model_folder
from transformer_jax.checkpoints.store import saved_steps

RELEASED = Path(__file__).parents[1] / "released/format-1"
OFTEN = "checkpoint.every_steps=2"


@pytest.fixture
def run(tiny_config, tmp_path, command):
    """Finished, with the steps 2, 4 and 6."""
    command("train", tiny_config, OFTEN).ok()
    return tmp_path / "run"


@pytest.fixture
def copy(trained_run, tmp_path):
    """Finished, with the steps 80, 160 and 240."""
    return shutil.copytree(trained_run, tmp_path / "copy")


@pytest.mark.slow
def test_a_run_sets_damaged_steps_aside_and_ends_as_if_nothing_had_happened(run, tiny_config, command):
    expected, steps = (saved_state(run), losses(run)), run / "checkpoints"
    damage.change_bytes(damage.largest_file(steps / "6/params"))
    damage.cut(damage.largest_file(steps / "4/opt_state"))
    damaged = [damage.contents(steps / name) for name in "46"]
    messages = command("train", tiny_config, OFTEN).ok().err
    assert "Resuming from step 2" in messages and "already finished" not in messages
    for name in "46":
        assert (
            f"warning: the checkpoint {steps / name} is damaged" in messages
            and f"as {steps}/damaged-{name}\n" in messages
        )
    assert_trees_equal((saved_state(run), losses(run)), expected)

    strings = steps / "6/run/_strings.json"
    strings.write_text(strings.read_text().replace('"relu"', '"gelu"'))
    assert "Resuming from step 4" in command("train", run, "checkpoint.keep=1").ok().err
    assert sorted(path.name for path in steps.iterdir()) == ["6", "damaged-4", "damaged-6", "damaged-6-2"]
    assert [damage.contents(steps / f"damaged-{name}") for name in "46"] == damaged


@pytest.mark.parametrize("corrupt", [damage.cut, lambda path: path.write_text(path.read_text().replace("item_", "x"))])
def test_damage_to_an_older_step_blocks_nothing(run, tiny_config, command, corrupt):
    corrupt(run / "checkpoints/4/_CHECKPOINT_METADATA")
    assert "Resuming from step 6" in command("train", tiny_config, OFTEN, "training.max_steps=8").ok().err
    assert saved_steps(run / "checkpoints") == [2, 6, 8] and (run / "checkpoints/damaged-4").exists()


def test_loading_a_damaged_step_is_refused_and_writes_nothing(copy, tmp_path, command):
    damage.change_bytes(damage.largest_file(copy / "checkpoints/240/params"))
    before = damage.contents(copy)
    for load in (lambda: tj.load(copy, step=240), lambda: tj.restore_run(copy)):
        with pytest.raises(tj.InputError, match=r"240 is damaged: .*params.*take step 160"):
            load()
    command("average", copy, tmp_path / "mean").refused("240 is damaged")
    report = command("check", copy)
    report.refused("240 is damaged")
    assert "Step 160: checksums compared" in report.out and damage.contents(copy) == before


def test_a_missing_part_is_damage_and_not_a_run_without_it(tmp_path):
    run = shutil.copytree(RELEASED / "run", tmp_path / "run")
    shutil.rmtree(run / "checkpoints/403/average")
    with pytest.raises(tj.InputError, match=r"403 is damaged: .*average"):
        tj.load(run, step=403)


def test_with_no_intact_step_nothing_is_moved_or_trained_over(copy, command):
    for step in saved_steps(copy / "checkpoints"):
        damage.empty(copy / f"checkpoints/{step}/_CHECKPOINT_METADATA")
    before = damage.contents(copy)
    command("train", copy / "config.yaml", f"output_dir={copy}").refused("240 is damaged", "no earlier", "init_from")
    assert damage.contents(copy) == before


@pytest.mark.slow
def test_what_can_be_rebuilt_blocks_neither_resuming_nor_saving(run, tiny_config, command):
    tokenizer = (run / "tokenizer.model").read_bytes()
    for name in ("model/config.json", "run.json"):
        damage.remove(run / name)
    for path in (run / "config.yaml", run / "tokenizer.model", *run.glob("tensorboard/*"), *run.glob("cache/*/*.ids")):
        damage.zero(path)
    with (run / "metrics.jsonl").open("ab") as file:
        file.write(bytes(300) + b'"loss": 1.0}\n')
    command("train", run, "training.max_steps=8").ok()
    assert [record["step"] for record in records(run)] == list(range(1, 9))
    assert_trees_equal(tj.load(run / "model")[1], tj.load(run, step=8)[1])
    assert (run / "tokenizer.model").read_bytes() == tokenizer and b"\0" not in (run / "config.yaml").read_bytes()

    def damage_the_model(record):
        for name in ("config.json", "model.safetensors") if record["step"] == 9 else ():
            damage.empty(run / "model" / name)

    tj.train(run, overrides={"training.max_steps": 10}, callbacks=[damage_the_model])
    assert_trees_equal(tj.load(run / "model")[1], tj.load(run, step=10)[1])
    assert (run / "damaged-model/config.json").exists()


def test_a_finished_run_rebuilds_what_is_damaged_and_keeps_what_was_edited(copy, trained_run, command):
    damage.zero(copy / "model/model.safetensors")
    damage.empty(copy / "run.json")
    damage.cut(copy / "tokenizer.model")
    assert "set aside" in command("train", copy).ok().err
    assert_trees_equal(tj.load(copy / "model")[1], tj.load(trained_run)[1])
    assert all((copy / n).read_bytes() == (trained_run / n).read_bytes() for n in ("run.json", "tokenizer.model"))
    tj.save(copy / "model", *tj.load(copy), tj.DecodingOptions(beam_size=7))
    command("train", copy).ok()
    assert tj.load(copy)[2].decoding.beam_size == 7


@pytest.mark.slow
def test_a_model_that_cannot_be_written_loses_no_step(run, tiny_config, command, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(model_folder, "write_tensors", refuse)
        assert command("train", tiny_config, "training.max_steps=7").status == 1
    assert "already finished, at step 7" in command("train", run).ok().err
    assert_trees_equal(tj.load(run / "model")[1], tj.load(run, step=7)[1])


def test_a_damaged_marker_of_checkpoints_stored_elsewhere_is_named(tmp_path, command):
    (tmp_path / "run.json").write_bytes(bytes(40))
    command("translate", tmp_path).refused("run.json is damaged", "checkpoint.dir")


@pytest.mark.slow
def test_a_released_run_whose_first_new_step_is_damaged_goes_back_to_its_old_one(tmp_path, command):
    run, expected = shutil.copytree(RELEASED / "run", tmp_path / "run"), (RELEASED / "expected.json").read_bytes()
    arguments = ["train", run, f"data.dir={RELEASED}", *json.loads(expected)["overrides"], "checkpoint.keep=2"]
    command(*arguments).ok()
    before = losses(run)
    damage.change_bytes(damage.largest_file(run / f"checkpoints/{saved_steps(run / 'checkpoints')[-1]}/params"))
    assert "Resuming from step 403" in command(*arguments).ok().err and losses(run) == before


@pytest.mark.slow
def test_two_processes_agree_on_the_step_when_only_one_meets_the_damage(tiny_config, tmp_path):
    def train(*settings_per_process):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            cluster = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--num-processes", 2, "--process-id"]
        settings = [OFTEN, "mesh.fsdp=2", "model.d_model=64", "model.d_ff=128"]
        started = [
            start("train", tiny_config, *settings, *extra, *cluster, n) for n, extra in enumerate(settings_per_process)
        ]
        try:
            return [finish(process) for process in started]
        finally:
            for process in started:
                process.kill()

    run, steps = tmp_path / "run", tmp_path / "run/checkpoints"
    assert [result.ok().status for result in train([], [])] == [0, 0]
    expected = saved_state(run), losses(run)
    damage.change_bytes(damage.largest_file(steps / "6/params/ocdbt.process_1"))
    damage.cut(damage.largest_file(steps / "4/opt_state/ocdbt.process_1"))
    leader, _ = (result.ok() for result in train([], []))
    assert "Resuming from step 2" in leader.err and leader.err.count("is set aside") == 2
    assert_trees_equal((saved_state(run), losses(run)), expected)

    shutil.copytree(steps / "2", tmp_path / "lagging/2")
    results = train([], [f"checkpoint.dir={tmp_path / 'lagging'}"])
    assert all(result.status for result in results) and any("different checkpoints" in r.err for r in results)
