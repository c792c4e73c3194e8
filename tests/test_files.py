import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import transformer_jax as tj
from tests.buckets import in_memory_s3
from tests.models import random_model
from transformer_jax.cli.lines import line_writer
from transformer_jax.files import as_path, is_remote, new_folder, staged, write_atomically

KILLED = """
import os, pathlib, signal, sys
from transformer_jax.files import new_folder
with new_folder(pathlib.Path(sys.argv[1])) as draft:
    (draft / "model.safetensors").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_two_writers_of_one_file_do_not_mix_their_lines(tmp_path):
    path = tmp_path / "out.txt"
    with line_writer(path) as slow:
        slow(["slow 1"])
        with line_writer(path) as quick:
            quick(["quick 1"])
            slow(["slow 2"])
        assert path.read_text() == "quick 1\n"
    assert path.read_text() == "slow 1\nslow 2\n" and list(tmp_path.iterdir()) == [path]


def test_two_writers_of_one_new_folder_do_not_mix_their_files(tmp_path):
    with pytest.raises(tj.InputError, match="already exists"), new_folder(tmp_path) as slow:
        (slow / "slow").touch()
        with new_folder(tmp_path) as quick:
            (quick / "quick").touch()
    assert [path.name for path in tmp_path.iterdir()] == ["quick"]


@pytest.mark.parametrize("kept", [0o600, 0o664, 0o444])
def test_a_replaced_file_keeps_its_mode_and_a_new_one_gets_the_usual(tmp_path, kept):
    (tmp_path / "usual").mkdir()
    (tmp_path / "usual/file").touch()
    tj.save(tmp_path / "model", *random_model())
    write_atomically(tmp_path / "out", b"old")
    paths = [tmp_path / "out", tmp_path / "model/model.safetensors"]
    assert {mode(path) for path in paths} == {mode(tmp_path / "usual/file")}
    assert mode(tmp_path / "model") == mode(tmp_path / "usual")
    for path in paths:
        path.chmod(kept)
    tj.save(tmp_path / "model", *random_model())
    with staged(tmp_path / "out") as draft:
        draft.write_text("new")
        assert mode(draft.parent) & 0o077 == 0, "others could read it while it is written"
    assert {mode(path) for path in paths} == {kept} and paths[0].read_text() == "new"


def test_a_link_that_the_user_gave_stays_a_link_and_the_longest_name_works(tmp_path):
    target = tmp_path / ("n" * os.pathconf(tmp_path, "PC_NAME_MAX"))
    (tmp_path / "link").symlink_to(target)
    write_atomically(tmp_path / "link", b"new", follow_link=True)
    assert (tmp_path / "link").is_symlink() and target.read_bytes() == b"new"


@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_writer_blocks_no_retry_and_its_draft_is_cleared(tmp_path, command, exists):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    tj.save(tmp_path / "model", *random_model())
    assert subprocess.run([sys.executable, "-c", KILLED, out]).returncode == -signal.SIGKILL
    assert list(tmp_path.rglob(".*"))
    command("import", tmp_path / "model", out).ok()
    assert tj.load(out)[0] == random_model()[0] and not list(tmp_path.rglob(".*"))


def test_a_url_is_remote_even_after_pathlib_has_folded_its_slashes():
    with in_memory_s3() as bucket:
        for path in ("s3://bucket/file", Path("s3://bucket/file"), as_path("s3://bucket") / "file"):
            assert is_remote(path) and str(as_path(path)) == "s3://bucket/file"
        as_path("s3://bucket/file").write_bytes(b"text")
        assert bucket.cat("bucket/file") == b"text"


@pytest.mark.parametrize("name", ["~/model", "model", "/s3/mounted", "/hf/models", "./s3:/bucket", "at 12:30/model"])
def test_a_local_path_stays_local(name):
    assert not is_remote(name) and not is_remote(as_path(name)) and not is_remote(as_path(as_path(name)))
    assert Path(as_path(name)).resolve() == Path(name).expanduser().resolve()


@pytest.mark.parametrize("path", ["ftp://host/model", Path("ftp://host/model"), "cache::s3://bucket"])
def test_another_scheme_is_refused(path):
    with pytest.raises(tj.InputError, match="unsupported URL scheme"):
        as_path(path)


def test_a_scheme_without_its_package_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "adlfs", None)
    with pytest.raises(tj.InputError, match="pip install adlfs"):
        as_path("az://container/model")
