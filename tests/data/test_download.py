import functools
import hashlib
import http.server
import io
import tarfile
import threading
from pathlib import Path

import pytest
import sacrebleu

from transformer_jax.data import download


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A folder, and the local URL that serves it."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (root := tmp_path / "served").mkdir()
    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield root, f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


def test_multi30k_is_checked_and_fetched_once(server, tmp_path, monkeypatch, command):
    (root, url), folder = server, tmp_path / "data"
    monkeypatch.setattr(download, "MULTI30K_SHA256", {"raw/val.en.gz": hashlib.sha256(b"right").hexdigest()})
    fetch = functools.partial(command, "download", "multi30k", folder, "--mirror", url)
    fetch().refused("val.en.gz", "404")
    (root / "raw").mkdir()
    (root / "raw/val.en.gz").write_bytes(b"wrong")
    fetch().refused("val.en.gz", "checksum")
    assert not list(folder.iterdir())
    (root / "raw/val.en.gz").write_bytes(b"right")
    fetch().ok()
    (root / "raw/val.en.gz").unlink()
    fetch().ok()
    assert (folder / "val.en.gz").read_bytes() == b"right"
    (folder / "val.en.gz").write_bytes(b"mine")
    fetch().refused("val.en.gz")
    assert (folder / "val.en.gz").read_bytes() == b"mine"


def test_wmt14_is_joined_into_the_files_that_base_reads(server, tmp_path, command, monkeypatch):
    from transformer_jax.config.loading import read_config
    from transformer_jax.tasks.corpora import Corpora

    (root, url), folder = server, tmp_path / "data"
    for name, *members in [source for sources in download.WMT14_PARTS.values() for source in sources]:
        (root / name).parent.mkdir(exist_ok=True)
        with tarfile.open(root / name, "w:gz") as archive:
            for language, member in zip(("en", "de"), members, strict=True):
                text = (
                    f'<doc>\n<seg id="1">{language} & co</seg>\n</doc>\n'
                    if "sgm" in member
                    else f"a\r{language}\n{name}"
                )
                entry = tarfile.TarInfo(member)
                entry.size = len(text)
                archive.addfile(entry, io.BytesIO(text.encode()))
    for name in download.WMT14_CHECKSUMS:
        command("download", "wmt14", folder, "--mirror", url).refused(name, "checksum")
        assert not (folder / "archives" / Path(name).name).exists()
        monkeypatch.setitem(download.WMT14_CHECKSUMS, name, hashlib.sha256((root / name).read_bytes()).hexdigest())
    command("download", "wmt14", folder, "--mirror", url).ok()
    inputs = Corpora.open(read_config("configs/base.yaml", [f"data.dir={folder}"]).data)
    assert (inputs.train[0].size, *(valid.size for valid in inputs.valid.values())) == (6, 1)
    assert next(iter(inputs.train[0])) == ("a\ren", "a\rde")
    assert (folder / "newstest2014.de").read_text() == "de & co\n"
    command("download", "wmt14", folder, "--mirror", url).ok()
    for name in ("newstest2014.de", "archives/test.tgz"):
        (folder / name).write_text("mine\n")
        command("download", "wmt14", folder, "--mirror", url).refused(name, "move it away")
        assert (folder / name).read_text() == "mine\n"


@pytest.mark.parametrize(("part", "test_set"), [("newstest2013", "wmt13"), ("newstest2014", "wmt14/full")])
def test_wmt14s_test_sets_are_those_that_sacrebleu_lists(part, test_set):
    [(name, *members)], listed = download.WMT14_PARTS[part], sacrebleu.DATASETS[test_set]
    assert listed.data == [f"https://statmt.org/{name}"] and download.WMT14_CHECKSUMS[name] == f"md5:{listed.md5[0]}"
    assert members == listed.langpairs["en-de"]
