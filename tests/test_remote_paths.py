"""Models and corpora in a bucket, which here is a file system in memory."""

import gzip
import io
import itertools
import zipfile
from pathlib import Path

import pandas as pd
import pytest

import transformer_jax as tj
from tests.buckets import Bucket, in_memory_s3
from tests.commands import assert_trees_equal
from tests.models import random_model
from transformer_jax.checkpoints.description import Bundle
from transformer_jax.cli.glossary_file import read_glossary
from transformer_jax.cli.lines import input_lines
from transformer_jax.config.loading import validated
from transformer_jax.inference.load_model import read_bundle
from transformer_jax.interop.huggingface_export import export_huggingface
from transformer_jax.tasks.corpora import Corpora

RUN = Path(__file__).parent / "released/format-1/run"
PAIRS = [("A dog runs.", "Ein Hund rennt."), ("A cat sleeps.", "Eine Katze schläft.")]


@pytest.fixture(autouse=True)
def bucket(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(working_directory := tmp_path_factory.mktemp("working directory"))
    with in_memory_s3() as bucket:
        yield bucket
    assert not list(working_directory.iterdir())


@pytest.fixture(scope="module")
def model():
    return random_model(src_vocab_size=400, tgt_vocab_size=400)


@pytest.mark.parametrize("kind", [str, Path])
def test_a_model_is_saved_loaded_and_replaced(bucket, model, tokenizer, kind):
    bucket.pipe({"b/m/notes": b"mine"})
    tj.save(kind("s3://b/m"), *model, tokenizer)
    loaded, variables, loaded_tokenizer = tj.load(kind("s3://b/m"))
    assert loaded == model[0] and loaded_tokenizer.fingerprint == tokenizer.fingerprint
    assert_trees_equal(variables, model[1])
    tj.save(kind("s3://b/m"), *model)
    assert bucket.find("b") == ["b/m/config.json", "b/m/model.safetensors", "b/m/notes"]
    with pytest.raises(tj.InputError, match="s3://b/absent does not exist"):
        tj.load("s3://b/absent")


@pytest.mark.filterwarnings("ignore")
def test_the_commands_read_and_write_models(bucket, model, tokenizer, command):
    tj.save("s3://b/ours", *model, tokenizer)
    command("export", "s3://b/ours", "s3://b/theirs", "--format", "huggingface").ok()
    command("import", "s3://b/theirs", "s3://b/back").ok()
    assert tj.load("s3://b/back")[2].encode("A dog") == tokenizer.encode("A dog")
    command("import", "s3://b/theirs", "s3://b/back").refused("s3://b/back already exists")
    command("average", RUN, "s3://b/mean").ok()
    assert tj.load("s3://b/mean")[0] == tj.load(RUN)[0]
    bucket.pipe("b/back/model.safetensors", bucket.cat("b/back/model.safetensors")[:-1])
    command("check", "s3://b/back").refused("s3://b/back/model.safetensors", "cut off")


def test_a_copied_run_loads_and_is_not_saved_into(bucket, model):
    bucket.pipe({f"b/run/{path.relative_to(RUN)}": path.read_bytes() for path in RUN.rglob("*") if path.is_file()})
    assert_trees_equal(tj.load("s3://b/run")[1], tj.load(RUN)[1])
    for place in ("s3://b/run", "s3://b/run/checkpoints/new"):
        with pytest.raises(tj.InputError, match="training run"):
            tj.save(place, *model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_export", [False, True])
def test_an_interrupted_save_gives_the_old_model_the_new_one_or_a_refusal(bucket, model, tokenizer, is_export):
    old = Bundle(*model, tokenizer, tj.DecodingOptions(beam_size=2))
    new = Bundle(*random_model(1, src_vocab_size=400, tgt_vocab_size=400), tokenizer, tj.DecodingOptions(beam_size=3))
    outcomes = []

    def outcome():
        try:
            loaded = read_bundle("s3://b/m")
        except tj.InputError:
            return "refused"
        expected = {2: old, 3: new}[loaded.decoding.beam_size]
        assert loaded.tokenizer.vocab_size == 400
        assert_trees_equal(*(bundle.variables["params"]["output"]["bias"] for bundle in (loaded, expected)))
        return "new" if expected is new else "old"

    class Recorded(dict):
        """Keeps each state that a kill could leave."""

        def __setitem__(self, name, file):
            states.append({name: file.getvalue() for name, file in self.items()})
            super().__setitem__(name, file)

    states = []
    if not is_export:
        tj.save("s3://b/m", *old)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Bucket, "store", Recorded(Bucket.store))
        export_huggingface(new, "s3://b/m") if is_export else tj.save("s3://b/m", *new)
        states.append({name: file.getvalue() for name, file in Bucket.store.items()})
    for state in states:
        Bucket.store.clear()
        bucket.pipe(state)
        outcomes.append(outcome())
        if not is_export:
            tj.save("s3://b/m", *new)
            assert outcome() == "new"
    assert [name for name, _ in itertools.groupby(outcomes)] == ["old", "refused", "new"][is_export:]


def test_a_failed_upload_leaves_the_old_model_alone(bucket, model, monkeypatch):
    tj.save("s3://b/m", *model)
    before = bucket.cat(bucket.find("b"))

    def fail(file, data):
        io.BytesIO.write(file, data[:10])
        raise ConnectionError

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr("fsspec.implementations.memory.MemoryFile.write", fail, raising=False)
        tj.save("s3://b/m", *random_model())
    assert bucket.cat(bucket.find("b")) == before


@pytest.mark.parametrize("name", ["pairs.tsv", "pairs.tsv.gz", "pairs.zip", "pairs.parquet", "pairs.xlsx"])
def test_a_corpus_is_read_in_each_way_that_files_are_opened(bucket, tmp_path, name):
    table = pd.DataFrame(PAIRS, columns=["source", "target"])
    text, content = table.to_csv(sep="\t", index=False).encode(), io.BytesIO()
    if name.endswith("zip"):
        with zipfile.ZipFile(content, "w") as archive:
            archive.writestr("pairs.tsv", text)
    elif "tsv" in name:
        content.write(gzip.compress(text) if name.endswith("gz") else text)
    else:
        (table.to_parquet if name.endswith("parquet") else table.to_excel)(content, index=False)
    bucket.pipe(f"b/data/{name}", content.getvalue())
    (tmp_path / name).write_bytes(content.getvalue())
    for data in (
        {"dir": "s3://b/data", "train": name, "valid": str(tmp_path / name)},
        {"dir": str(tmp_path), "train": f"s3://b/data/{name}", "valid": name},
    ):
        corpora = Corpora.open(validated({"data": data}).data)
        assert list(corpora.train[0]) == list(corpora.valid["pairs"]) == PAIRS
    with pytest.raises(tj.InputError, match=f"cannot read s3://b/{name}: No such file"):
        Corpora.open(validated({"data": {"train": f"s3://b/{name}"}}).data)


def test_the_commands_input_files_and_a_tokenizer_are_read(bucket, tokenizer):
    bucket.pipe("b/terms.tsv", b"dog\tHund\n")
    lines, total = input_lines(Path("s3://b/terms.tsv"))
    assert (list(lines), total) == (["dog\tHund"], 1) and read_glossary(Path("s3://b/terms.tsv")) == {"dog": "Hund"}
    tokenizer.save("s3://b/tokenizer.model")
    assert tj.Tokenizer.load("s3://b/tokenizer.model").fingerprint == tokenizer.fingerprint


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "data.cache_dir=s3://b/cache"], "data.cache_dir"),
        (["check", "data.cache_dir=s3://b/cache"], "must be a local folder"),
        (["translate", RUN, "--output", "s3://b/out"], "must be a local path, not s3://b/out"),
        (["attention", RUN, "A dog", "--output", "s3://b/out.svg"], "must be a local path"),
        (["download", "multi30k", "s3://b/data"], "must be a local path"),
        (["import", RUN, "ftp://host/model"], "unsupported URL scheme"),
        (["import", RUN, "s3://b/model[1]"], "wildcards"),
    ],
)
def test_what_cannot_be_remote_is_refused(bucket, command, arguments, message):
    command(*arguments).refused(message)
    assert not bucket.store


@pytest.mark.slow
def test_a_run_trains_from_a_remote_model_and_corpus_and_resumes(bucket, tmp_path, model, tokenizer, pairs, command):
    tj.save("s3://b/start", *model, tokenizer)
    bucket.pipe("b/data/pairs.tsv", "".join(f"{source}\t{target}\n" for source, target in pairs[:40]).encode())
    settings = ["training.init_from=s3://b/start", "data.dir=s3://b/data", "data.train=pairs.tsv"]
    command("train", f"output_dir={tmp_path}", *settings, "training.max_steps=1", "training.batch_tokens=128").ok()
    command("train", tmp_path, "training.max_steps=2").ok()
    command("import", tmp_path, "s3://b/end").ok()
    assert_trees_equal(tj.load("s3://b/end")[1], tj.load(tmp_path, step=2)[1])
    assert "checksum compared" in command("check", "s3://b/end").ok().out


@pytest.mark.parity
@pytest.mark.filterwarnings("ignore")
def test_libraries_that_need_local_files_work_too(bucket, model, tokenizer, command):
    import safetensors.torch
    import torch

    export_huggingface(Bundle(*model, tokenizer), "s3://b/theirs")
    expected, pickled = tj.load("s3://b/theirs")[1], io.BytesIO()
    torch.save(safetensors.torch.load(bucket.cat("b/theirs/model.safetensors")), pickled)
    bucket.pipe("b/theirs/pytorch_model.bin", pickled.getvalue())
    bucket.rm("b/theirs/model.safetensors")
    assert_trees_equal(tj.load("s3://b/theirs")[1], expected)
    command("export", "s3://b/theirs", "s3://b/converted", "--format", "ctranslate2").ok()
    assert {"b/converted/model.bin", "b/converted/source.model"} < set(bucket.find("b"))
