"""Nothing that we did not write is replaced or deleted, and a model's files name nothing outside its folder."""

import base64
import hashlib
import json
import shutil
from pathlib import Path

import pytest
import tokenizers

import transformer_jax as tj
from tests.commands import assert_trees_equal
from tests.models import random_model
from transformer_jax.checkpoints import run_folder
from transformer_jax.checkpoints.description import Bundle
from transformer_jax.checkpoints.run_folder import bundle_of, new_record
from transformer_jax.cli.lines import journal_of
from transformer_jax.data.tokenizers.pretrained import JsonVocabulary
from transformer_jax.files import write_atomically
from transformer_jax.interop.huggingface_export import export_huggingface

RUN = Path(__file__).parents[1] / "released/format-1/run"
SECRET = b"a private key\n"


@pytest.fixture(scope="module")
def model():
    return random_model(src_vocab_size=400, tgt_vocab_size=400)


@pytest.fixture
def run(tmp_path):
    return Path(shutil.copytree(RUN, tmp_path / "run"))


@pytest.fixture
def secret(tmp_path):
    (tmp_path / "secret").write_bytes(SECRET)
    return tmp_path / "secret"


@pytest.fixture
def huggingface(tmp_path, model, tokenizer):
    export_huggingface(Bundle(*model, tokenizer, tj.DecodingOptions(length_offset=0)), tmp_path / "theirs")
    return tmp_path / "theirs"


def json_tokenizer(**more_files):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "</s>": 1, "<unk>": 2}, "<unk>"))
    ids = {"pad_id": 0, "start_id": 0, "eos_id": 1, "unused_ids": [], "forced_ids": []}
    return tj.Tokenizer(JsonVocabulary({"tokenizer.json": words.to_str().encode(), **more_files}, ids))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["../secret", "{}/secret", "source.../secret", "modeling.py", "config.json"])
@pytest.mark.parametrize("is_separate", [False, True])
def test_a_tokenizer_may_list_only_its_known_files(tmp_path, model, tokenizer, secret, command, name, is_separate):
    name, folder = name.format(tmp_path), tmp_path / "model"
    tokenizer = tj.Tokenizer(tokenizer.target, source_model=tokenizer.source) if is_separate else json_tokenizer()
    tj.save(folder, *model, tokenizer)
    record = new_record(Bundle(*model, tokenizer))
    record["tokenizer_files"][name] = base64.b64encode(b"planted").decode()
    record["description"]["tokenizer"]["sha256"][name] = hashlib.sha256(b"planted").hexdigest()
    (folder / Path(name).name).write_bytes(b"planted")
    (folder / "config.json").write_text(json.dumps(record["description"]))
    command("import", folder, tmp_path / "copy").refused(name, "not a file of")
    with pytest.raises(tj.InputError, match="not a file of"):
        bundle_of(record, "a checkpoint")
    assert secret.read_bytes() == SECRET and not (tmp_path / "copy").exists()


@pytest.mark.parametrize(
    "weight_map", [{"a": "../shard.safetensors"}, {"a": "/shard.bin"}, {"a": ".."}, {"a": 1}, ["a"]]
)
def test_a_shard_must_be_in_the_models_folder(huggingface, command, weight_map):
    (huggingface / "model.safetensors").rename(huggingface / "shard.safetensors")
    (huggingface / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    command("check", huggingface).refused("weight_map must name files in the same folder")


@pytest.mark.parametrize("parses", [False, True])
def test_a_folder_of_links_imports_but_only_what_parses_is_copied(huggingface, tmp_path, secret, command, parses):
    (snapshot := tmp_path / "snapshot").mkdir()
    for blob in huggingface.iterdir():
        (snapshot / blob.name).symlink_to(blob)
    (snapshot / "spiece.model").symlink_to(huggingface / "source.spm" if parses else secret)
    command("import", snapshot, tmp_path / "ours").ok()
    assert ("spiece.model" in tj.load(tmp_path / "ours")[2].files()) == parses
    assert SECRET not in contents(tmp_path / "ours").values()


def test_a_model_that_was_saved_with_a_file_that_does_not_parse_opens_without_it(tmp_path, model):
    tokenizer = json_tokenizer()
    tokenizer.files()["spiece.model"] = SECRET
    tj.save(tmp_path, *model, tokenizer)
    assert (tmp_path / "spiece.model").exists() and list(tj.load(tmp_path)[2].files()) == ["tokenizer.json"]


def test_a_link_to_a_file_is_replaced(run, model, tokenizer, secret):
    secret.chmod(0o600)
    links = [run / "config.yaml", run / "model/tokenizer.model", run / ".out.journal"]
    for link in links:
        link.unlink(missing_ok=True)
        link.symlink_to(secret)
    write_atomically(run / "config.yaml", b"new")
    tj.save(run / "model", *model, tokenizer)
    with journal_of(run / "out", None) as journal:
        journal.lines(1, [], list)
    assert secret.read_bytes() == SECRET and not any(link.is_symlink() for link in links)
    assert (run / "config.yaml").read_bytes() == b"new" and (
        run / "config.yaml"
    ).stat().st_mode != secret.stat().st_mode


def test_a_link_to_a_folder_is_replaced_in_a_run_and_followed_elsewhere(run, tmp_path, model):
    for name in ("model", "split"):
        (run / name).symlink_to((run / name).rename(tmp_path / name))
    before = [contents(tmp_path / name) for name in ("model", "split")]
    tj.save(run / "model", *model)
    run_folder.write_setup(run, {"checkpoint": {"dir": None}}, {"split/valid.target": b"b\n"})
    assert [contents(tmp_path / name) for name in ("model", "split")] == before
    assert tj.load(run)[0] == model[0] and (run / "split/valid.target").read_text() == "b\n"
    (tmp_path / "latest").symlink_to(tmp_path / "model")
    tj.save(tmp_path / "latest", *model)
    assert (tmp_path / "latest").is_symlink() and tj.load(tmp_path / "model")[0] == model[0]


@pytest.mark.parametrize("place", ["run", "run/checkpoints", "run/checkpoints/new", "link", "moved", "moved/999/model"])
def test_no_model_is_saved_into_a_run_or_its_checkpoints(run, tmp_path, model, command, place):
    shutil.copytree(run / "checkpoints", tmp_path / "moved")
    (tmp_path / "link").symlink_to(run)
    before, out = contents(tmp_path), tmp_path / place
    with pytest.raises(tj.InputError, match="training run"):
        tj.save(out, *model)
    for arguments in (("average", run, out), ("import", run, out), ("export", run, out, "--format", "huggingface")):
        command(*arguments).refused("training run")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("place", ["run/model", "run/final", "1/model", "checkpoints/model"])
def test_a_model_may_be_saved_near_a_run(run, tmp_path, model, place):
    (tmp_path / "1/run").mkdir(parents=True)
    tj.save(tmp_path / place, *model)
    assert tj.load(tmp_path / place)[0] == model[0]


def test_stray_model_files_do_not_hide_a_runs_weights(run, tmp_path, model):
    tj.save(tmp_path / "stray", *model)
    expected = tj.load(run)[1]
    for folder in (run, run / "checkpoints"):
        shutil.copytree(tmp_path / "stray", folder, dirs_exist_ok=True)
        assert_trees_equal(tj.load(folder)[1], expected)
    shutil.rmtree(run / "model")
    assert_trees_equal(tj.load(run)[1], expected)
    shutil.rmtree(run / "checkpoints")
    assert tj.load(run)[0] == model[0], "they are all that is left"


@pytest.mark.parametrize("has_a_model", [False, True])
def test_saving_does_not_replace_the_users_tokenizer_file(tmp_path, model, tokenizer, has_a_model):
    if has_a_model:
        tj.save(tmp_path, *model)
    (tmp_path / "tokenizer.model").write_bytes(SECRET)
    before = contents(tmp_path)
    with pytest.raises(tj.InputError, match=r"tokenizer\.model belongs to no saved model"):
        tj.save(tmp_path, *model, tokenizer)
    assert contents(tmp_path) == before
    tokenizer.save(tmp_path / "tokenizer.model")
    tj.save(tmp_path, *model, tokenizer)
    assert tj.load(tmp_path)[2].fingerprint == tokenizer.fingerprint


def test_saving_removes_the_old_models_files_and_no_others(tmp_path, model, tokenizer, secret):
    folder = tmp_path / "model"
    tj.save(folder, *model, tj.Tokenizer(tokenizer.target, source_model=tokenizer.source))
    config = json.loads((folder / "config.json").read_text())
    config["tokenizer"]["sha256"] |= dict.fromkeys(["../secret", "notes"], hashlib.sha256(SECRET).hexdigest())
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("notes", "target.tokenizer.model"):
        (folder / name).write_bytes(SECRET)
    tj.save(folder, *model, tokenizer)
    kept = {"config.json", "model.safetensors", "tokenizer.model", "notes", "target.tokenizer.model"}
    assert {path.name for path in folder.iterdir()} == kept and secret.exists()
