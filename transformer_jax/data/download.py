"""Downloading public corpora."""

import filecmp
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

import pooch
import pooch.hashes

from transformer_jax.data.corpus import Corpus
from transformer_jax.errors import InputError
from transformer_jax.files import staged
from transformer_jax.progress import log

MULTI30K_URL = "https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1"
MULTI30K_SHA256 = {
    "raw/test_2016_flickr.de.gz": "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8",
    "raw/test_2016_flickr.en.gz": "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9",
    "raw/train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
    "raw/train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
    "raw/val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
    "raw/val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
    "tok/test_2016_flickr.lc.norm.tok.de": "c6a33d39d48f9f510de147651316cd9d918e09ad0219df734a2f16b6baccacc4",
    "tok/test_2016_flickr.lc.norm.tok.en": "5b7f32627cf99eced828311b955dae9800bb52bc8b91cf8b6526829e605b29d2",
    "tok/train.lc.norm.tok.de": "cb5a23529b65ec2061f1dc446192a9c37382b63cc75f81a0be59d34894b3a505",
    "tok/train.lc.norm.tok.en": "08925f8e0572bcd5a006702fc5fe20e2d77c6917d4eebd576fc20de6693c2119",
    "tok/val.lc.norm.tok.de": "97232bd273eceb7207f689527386a97e4be2616b18ada47576bdaf96c8ae1f00",
    "tok/val.lc.norm.tok.en": "46573ce391ae227f1c72f873392436a20ef18e0a6d518098cfbd70b77c8572ec",
}

WMT14_URL = "https://www.statmt.org"
# For each part, its archives and their English and German members.
WMT14_PARTS = {
    "train": [
        ("wmt13/training-parallel-europarl-v7.tgz", "training/europarl-v7.de-en.en", "training/europarl-v7.de-en.de"),
        ("wmt13/training-parallel-commoncrawl.tgz", "commoncrawl.de-en.en", "commoncrawl.de-en.de"),
        (
            "wmt14/training-parallel-nc-v9.tgz",
            "training/news-commentary-v9.de-en.en",
            "training/news-commentary-v9.de-en.de",
        ),
    ],
    "newstest2013": [("wmt13/test.tgz", "test/newstest2013-src.en.sgm", "test/newstest2013-src.de.sgm")],
    "newstest2014": [
        ("wmt14/test-full.tgz", "test-full/newstest2014-deen-src.en.sgm", "test-full/newstest2014-deen-ref.de.sgm")
    ],
}
# The organizers publish none. The SHA-256s are from TensorFlow Datasets 4.9.10, and the MD5s from sacreBLEU 2.6.0.
WMT14_CHECKSUMS = {
    "wmt13/training-parallel-europarl-v7.tgz": "0224c7c710c8a063dfd893b0cc0830202d61f4c75c17eb8e31836103d27d96e7",
    "wmt13/training-parallel-commoncrawl.tgz": "c7a74e2ea01ac6c920123108627e35278d4ccb5701e15428ffa34de86fa3a9e5",
    "wmt14/training-parallel-nc-v9.tgz": "cb8953f292298e6877ae433c98912b927cb0766b303f4540512ddd286c748485",
    "wmt13/test.tgz": "md5:48eca5d02f637af44e85186847141f67",
    "wmt14/test-full.tgz": "md5:a8cd784e006feb32ac6f3d9ec7eb389a",
}


def download_multi30k(folder: Path, url: str = MULTI30K_URL) -> None:
    """English and German, raw and tokenized. Files that are already there are checked and kept."""
    for name, sha256 in MULTI30K_SHA256.items():
        _fetch(f"{url}/{name}", folder / Path(name).name, sha256)


def download_wmt14(folder: Path, url: str = WMT14_URL) -> None:
    """English-German `train`, `newstest2013` and `newstest2014`, each as a `.en` and a `.de` file.

    Files that are already there must equal what the archives give.
    """
    for part, sources in WMT14_PARTS.items():
        paths = [folder / f"{part}.{language}" for language in ("en", "de")]
        with staged(paths[0]) as english, staged(paths[1]) as german:
            _concatenate(sources, url, folder / "archives", (english, german))
            for path, draft in zip(paths, (english, german), strict=True):
                if path.exists() and not filecmp.cmp(path, draft, shallow=False):
                    raise _conflict_error(path)
        log.info("%s: %d pairs", part, Corpus.open(*paths).size)


def _concatenate(sources: list[tuple[str, str, str]], url: str, archives: Path, outputs: tuple[Path, Path]) -> None:
    for name, *members in sources:
        archive, counts = _fetch(f"{url}/{name}", archives / Path(name).name, WMT14_CHECKSUMS[name]), []
        for member, output in zip(members, outputs, strict=True):
            with output.open("ab") as file:
                counts.append(sum(1 for line in _member_lines(archive, member) if file.write(line)))
        if counts[0] != counts[1]:
            raise InputError(f"{archive}: {' and '.join(members)} have {counts[0]} and {counts[1]} lines")


def _member_lines(archive: Path, name: str) -> Iterator[bytes]:
    try:
        with tarfile.open(archive, "r|gz") as members:
            member = next((member for member in members if member.name.removeprefix("./") == name), None)
            if member is None:
                raise InputError(f"{archive} has no {name}; delete it and try again")
            for line in members.extractfile(member) or ():
                if not name.endswith(".sgm"):
                    yield line.removesuffix(b"\n") + b"\n"
                elif segment := re.match(rb"<seg [^>]*>(.*)</seg>", line):
                    yield segment[1] + b"\n"
    except (tarfile.TarError, EOFError) as error:
        raise InputError(f"{archive} is damaged ({error}); delete it and try again") from error


def _conflict_error(path: Path) -> InputError:
    return InputError(f"{path} exists and is not the corpus's file; move it away, or choose another folder")


def _fetch(url: str, path: Path, checksum: str) -> Path:
    pooch.get_logger().setLevel("WARNING")
    if not path.exists():
        log.info("Fetching %s", url)
    elif not pooch.hashes.hash_matches(str(path), checksum):  # Pooch would overwrite it.
        raise _conflict_error(path)
    try:
        return Path(pooch.retrieve(url, checksum, path.name, path.parent))
    except ValueError as error:
        raise InputError(f"{url} has the wrong checksum or form, so it was not kept: {error}") from error
    except OSError as error:
        raise InputError(f"cannot fetch {url}: {error}") from error
