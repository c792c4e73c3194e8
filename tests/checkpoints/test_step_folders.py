"""Checkpoints beside other files, under kills and failed reads: on a disk, and under GCS's commit rule."""

import contextlib
import errno
import itertools
import os
import shutil
from pathlib import Path

import jax
import pytest
from etils import epath
from orbax.checkpoint._src.path import atomicity, atomicity_defaults
from orbax.checkpoint._src.serialization import replica_slices

import transformer_jax as tj
from tests import damage
from tests.buckets import in_memory_s3
from tests.commands import assert_trees_equal
from transformer_jax.checkpoints import run_folder, store
from transformer_jax.checkpoints.run_layout import ORBAX_METADATA


@pytest.fixture(params=["disk", "bucket"])
def storage(request, monkeypatch):
    """The bucket is a local folder in which a step is written in place and counts once it has its commit file."""
    if request.param == "bucket":
        for name in ("get_default_temporary_path_class", "get_item_default_temporary_path_class"):
            monkeypatch.setattr(atomicity_defaults, name, lambda *_, **__: atomicity.CommitFileTemporaryPath)
        monkeypatch.setattr(store, "is_remote", lambda _: True)
        monkeypatch.setattr(store, "require_orbax_support", lambda _: None)
    return request.param


def write(path, content="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.slow
def test_a_run_removes_only_its_own_old_and_unfinished_steps(storage, tiny_config, tmp_path, command):
    root, settings = tmp_path / "shared", ["checkpoint.every_steps=2", "checkpoint.keep=1"]
    mine = ["0/a.txt", "2024/report.txt", "data/train.en", "notes.orbax-checkpoint-tmp/a.txt", "params/a.txt"]
    for name in mine:
        write(root / name)
    write(root / ("3/params/d/half" if storage == "bucket" else "3.orbax-checkpoint-tmp/params/d/half"))
    command("train", tiny_config, f"checkpoint.dir={root}", *settings, "training.max_steps=4").ok()
    assert "Resuming from step 4" in command("train", tiny_config, f"checkpoint.dir={root}", *settings).ok().err
    assert names(root) == sorted(["6", *(Path(name).parts[0] for name in mine)])
    assert all((root / name).read_text() == "mine" for name in mine)
    assert_trees_equal(tj.load(root)[1], tj.load(tmp_path / "run")[1])

    before = damage.contents(root)
    command("train", tmp_path / "run", "training.max_steps=3000").refused("2024 is not a checkpoint")
    assert damage.contents(root) == before


def test_save_state_writes_neither_among_a_runs_checkpoints_nor_over_a_users_folder(storage, trained_run, tmp_path):
    root = shutil.copytree(trained_run / "checkpoints", tmp_path / "store")
    write(tmp_path / "young/run.json", (trained_run / "run.json").read_text())
    write(tmp_path / "loop/7/a.txt")
    before = damage.contents(tmp_path)
    for folder, step in ((root, 80), (root, 999), (tmp_path / "young/checkpoints", 1)):
        with pytest.raises(tj.InputError, match="checkpoints of a training run"):
            tj.save_state(folder, step, [2], overwrite=True)
    with pytest.raises(tj.InputError, match="7 is not a checkpoint"):
        tj.save_state(tmp_path / "loop", 7, [2], overwrite=True)
    assert damage.contents(tmp_path) == before


@pytest.mark.parametrize("step", [1, 999])
def test_a_step_of_save_state_among_a_runs_must_be_moved_away(step, trained_run, tmp_path, command):
    root = shutil.copytree(trained_run / "checkpoints", tmp_path / "store")
    tj.save_state(tmp_path / "loop", step, [1])
    with pytest.raises(tj.InputError, match=r"checkpoint\.dir of its own"):
        run_folder.set_aside_steps(str(tmp_path / "loop"), {})
    (tmp_path / f"loop/{step}").rename(root / str(step))
    before = damage.contents(root)
    with pytest.raises(tj.InputError, match=f"{step} is not a training run's checkpoint; move that step"):
        run_folder.set_aside_steps(str(root), {})
    with pytest.raises(tj.InputError, match="choose another folder"):
        tj.save_state(root, 80, [2], overwrite=True)
    command("average", root, tmp_path / "mean").refused("move that step")
    assert damage.contents(root) == before


def test_a_kill_at_any_moment_of_an_overwrite_leaves_the_new_step(storage, tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    for step, value in ((1, 10), (2, 20), (3, 21)):
        tj.save_state(tmp_path / "before", step, [value])
    (tmp_path / "before/3").rename(tmp_path / "before/replacing-2")

    for count in itertools.count():
        root, left = shutil.copytree(tmp_path / "before", tmp_path / str(count)), iter(range(count))

        def killable(method, left=left):
            def call(*arguments, **options):
                if next(left, None) is None:
                    raise Killed
                return method(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            for name in ("unlink", "rename", "rmtree", "copy"):
                patch.setattr(type(epath.Path()), name, killable(getattr(type(epath.Path()), name)))
            try:
                store.recover_step(epath.Path(root), 2, ["state"])
                break
            except Killed:
                pass
        assert tj.restore_state(root, [0]) == [21]
        store.recover_steps(epath.Path(root), ["state"])
        assert names(root) == ["1", "2"] and tj.restore_state(root, [0]) == [21]
    assert count >= 4


def test_a_kill_between_the_two_renames_of_an_earlier_release_leaves_the_new_step(tmp_path):
    for step, name in ((1, "1"), (2, "replaced-2"), (3, "replacing-2")):
        tj.save_state(tmp_path, step, [step])
        (tmp_path / str(step)).rename(tmp_path / name)
    assert tj.restore_state(tmp_path, [0]) == [3]
    tj.save_state(tmp_path, 4, [4])
    assert names(tmp_path) == ["1", "2", "4", "replaced-2"] and tj.restore_state(tmp_path, [0], step=2) == [3]


def wrapped_twice(cause):
    error = cause
    for kind in (ValueError, KeyError):
        error, error.__cause__ = kind("Failed to load checkpointable"), error
    return error


@pytest.mark.parametrize(
    "cause",
    [
        ValueError("UNAVAILABLE: HTTP 503"),
        ValueError('NOT_FOUND: Error reading local file "d/0" [OS error 116: ESTALE]'),
        OSError(errno.EIO, "Input/output error"),
        PermissionError(errno.EACCES, "Permission denied"),
        MemoryError(),
        RuntimeError("can't start new thread"),
    ],
    ids=repr,
)
def test_a_read_that_fails_changes_nothing(cause, trained_run, tmp_path, command, monkeypatch):
    run = shutil.copytree(trained_run, tmp_path / "run", ignore=shutil.ignore_patterns("cache"))
    before, load = damage.contents(run), store.ocp.load_checkpointables

    def fail_on_the_newest(path, *arguments):
        if path.name == "240":
            raise wrapped_twice(cause)
        return load(path, *arguments)

    monkeypatch.setattr(store.ocp, "load_checkpointables", fail_on_the_newest)
    command("train", run / "config.yaml", f"output_dir={run}").refused("cannot read", "240", str(cause)[:20])
    assert damage.contents(run) == before


def test_an_error_that_the_caller_is_handling_is_not_taken_for_the_cause(tmp_path, monkeypatch):
    def fail(*_):
        raise ValueError("UNAVAILABLE: HTTP 503")

    tj.save_state(tmp_path, 1, [5])
    monkeypatch.setattr(store.ocp, "load_checkpointables", fail)
    try:
        (tmp_path / "nothing").read_text()
    except FileNotFoundError:
        with pytest.raises(tj.InputError, match=r"cannot read .*503"):
            tj.restore_state(tmp_path, [0])


def test_a_listing_that_fails_neither_hides_nor_removes_a_step(tmp_path, monkeypatch):
    for step in (1, 2):
        tj.save_state(tmp_path, step, [step])
    before, real = damage.contents(tmp_path), {"listdir": os.listdir, "stat": os.stat}
    for name, count in itertools.product(real, range(8)):
        listings = itertools.count()

        def flaky(path, *arguments, name=name, count=count, listings=listings, **options):
            if str(path) == str(tmp_path / "2") and next(listings) == count:
                raise OSError(errno.EIO, "Input/output error")
            return real[name](path, *arguments, **options)

        with monkeypatch.context() as patch, contextlib.suppress(OSError):
            patch.setattr(os, name, flaky)
            store.recover_steps(epath.Path(tmp_path), ["state"])
            assert store.saved_steps(tmp_path) == [1, 2]
        assert damage.contents(tmp_path) == before


def test_an_overwrite_is_finished_in_an_object_store(monkeypatch):
    monkeypatch.setattr(
        atomicity_defaults, "get_default_temporary_path_class", lambda *_, **__: atomicity.CommitFileTemporaryPath
    )
    step = ("commit_success.txt", ORBAX_METADATA, "state/d/values")
    with in_memory_s3() as bucket:
        bucket.pipe({f"b/run/{folder}/{name}": folder.encode() for folder in ("5", "replacing-5") for name in step})
        bucket.pipe({"b/run/6/state/d/half": b"", "b/run/7/mine.txt": b"mine", "b/run/8": b"mine"})
        store.recover_steps(store.absolute_path("s3://b/run"), ["state"])
        assert store.saved_steps("s3://b/run") == [5]
        assert store.blocked_steps(store.absolute_path("s3://b/run"), ["state"]) == [7, 8]
        kept = {f"b/run/5/{name}": b"replacing-5" for name in step} | {"b/run/7/mine.txt": b"mine", "b/run/8": b"mine"}
        assert {name: bucket.cat(name) for name in bucket.find("b")} == kept


def test_of_two_runs_that_start_together_in_a_bucket_the_second_to_save_is_refused(tmp_path):
    with store.CheckpointWriter(tmp_path, 1) as first, store.CheckpointWriter(tmp_path, 1) as second:
        first.save(1, {"run": {"name": "first"}})
        first.wait()
        with pytest.raises(tj.InputError, match="another run has saved step 1"):
            second.save(1, {"run": {"name": "second"}})
    assert store.Checkpoint(tmp_path).read_json("run") == {"name": "first"}


def test_checkpoints_of_a_users_loop_do_not_make_their_folder_a_run(tiny_config, tmp_path, command):
    tj.save_state(tmp_path / "run/checkpoints", 1, [1])
    write(tmp_path / "run/metrics.jsonl")
    command("train", tiny_config, f"checkpoint.dir={tmp_path / 'store'}").refused("is not a run", "metrics.jsonl")
    assert (tmp_path / "run/metrics.jsonl").read_text() == "mine"


def test_a_file_that_seems_missing_once_is_not_damage(tmp_path, monkeypatch):
    tj.save_state(tmp_path, 1, [5])
    failures, load = [FileNotFoundError("_METADATA")], store.ocp.load_checkpointables

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        return load(*arguments)

    monkeypatch.setattr(store.ocp, "load_checkpointables", fail_once)
    assert tj.restore_state(tmp_path, [0]) == [5] and not failures


def test_a_model_that_cannot_be_read_is_not_set_aside(trained_run, tmp_path, monkeypatch):
    shutil.copytree(trained_run / "model", tmp_path / "model")

    def fail(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(Path, "open", fail)
        run_folder.set_aside_a_damaged_model(tmp_path)
    assert names(tmp_path) == ["model"]


@pytest.mark.slow
def test_checkpoints_belong_to_one_run_which_may_move(tiny_config, tmp_path, command):
    first, root = tmp_path / "run", tmp_path / "store"
    command("train", tiny_config, f"checkpoint.dir={root}").ok()
    before, longer = damage.contents(root), "training.max_steps=7"
    second = ["train", tiny_config, f"checkpoint.dir={root}", f"output_dir={tmp_path / 'second'}", longer]
    command(*second).refused(root, first, "checkpoint.dir")
    command("train", shutil.copytree(first, tmp_path / "copy"), longer).refused(root, first)
    assert damage.contents(root) == before and not (tmp_path / "second").exists()
    assert "already finished" in command("train", first.rename(tmp_path / "moved")).ok().err
    command(*second).refused(tmp_path / "moved")
    command("train", tmp_path / "copy", longer).refused(tmp_path / "moved")

    # While nothing has run in the new place, the copy cannot be told from a move.
    (tmp_path / "moved").rename(tmp_path / "unseen")
    settings = ["training.max_steps=8", "checkpoint.every_steps=1", "checkpoint.keep=1"]
    assert "Resuming from step 6" in command("train", tmp_path / "copy", *settings).ok().err
    assert store.saved_steps(root) == [6, 8]


@pytest.mark.parametrize("is_remote", [False, True])
def test_the_owner_file_follows_each_claim(is_remote, tmp_path, monkeypatch):
    root, existing = "s3://b/store" if is_remote else str(tmp_path / "store"), [3, 6]
    monkeypatch.setattr(store, "saved_steps", lambda _: existing)
    gone, moved, new = (tmp_path / name for name in ("gone", "moved", "new"))
    for folder in (moved, new):
        run_folder.write_setup(folder, {"checkpoint": {"dir": root}}, {})
    with in_memory_s3():
        assert run_folder.claim_checkpoints(moved, root, str(gone)) == [3, 6]
        existing = [3, 6, 9]
        assert run_folder.claim_checkpoints(moved, root, str(moved)) == [3, 6]
        with pytest.raises(tj.InputError, match="moved; resume that run"):
            run_folder.refuse_another_runs_checkpoints(new, root, str(gone))
        assert run_folder.claim_checkpoints(new, root, None) == [], "the user has deleted every step"
        run_folder.refuse_another_runs_checkpoints(new, root, str(new))


def test_a_users_files_are_not_replaced_by_the_held_out_pairs(tiny_config, tmp_path, command):
    write(tmp_path / "run/split/valid.source")
    command("train", tiny_config, "data.split.valid=5").refused("would replace", "split/valid.source")
    assert (tmp_path / "run/split/valid.source").read_text() == "mine"


def test_checkpoints_in_a_bucket_that_orbax_cannot_write_are_refused(tiny_config, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = names(tmp_path)
    for place in ("s3://bucket/run", "scheme://bucket/run"):
        command("train", tiny_config, f"checkpoint.dir={place}").refused(place)
        with pytest.raises(tj.InputError, match=place):
            tj.save_state(place, 1, [1])
    assert names(tmp_path) == before


def test_starting_lists_each_checkpoint_a_fixed_number_of_times(trained_run, tmp_path, monkeypatch):
    listings, listed = [], store._list_folder
    monkeypatch.setattr(store, "_list_folder", lambda folder: listings.append(folder) or listed(folder))

    def count_listings(count):
        root = tmp_path / str(count)
        for step in range(1, count + 1):
            write(root / str(step) / ORBAX_METADATA, (trained_run / "checkpoints/80" / ORBAX_METADATA).read_text())
        listings.clear()
        run_folder.set_aside_steps(str(root), {})
        with store.CheckpointWriter(root, keep=count):
            return len(listings)

    assert count_listings(60) <= 3 * count_listings(20)


def test_orbax_writes_the_host_copy_that_the_checksums_have_read(tmp_path, monkeypatch):
    array, transfer, seen = jax.numpy.arange(4.0), replica_slices.transfer_arrays_to_host, []

    def watched(*arguments, **options):
        seen.append(options["enable_pinned_host_transfer"])
        return transfer(*arguments, **options)

    monkeypatch.setattr(replica_slices, "transfer_arrays_to_host", watched)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # There, Orbax's default is a second, pinned copy.
    tj.save_state(tmp_path, 1, [array])
    assert seen == [False]
