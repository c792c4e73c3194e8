"""Models by name, from a cache that the test fills and from a stand-in for the Hub on this machine."""

import fnmatch
import http.server
import json
import shutil
import sys
import threading

import huggingface_hub.constants
import huggingface_hub.hf_api
import numpy as np
import pytest
import safetensors.numpy

import transformer_jax as tj
from tests.commands import assert_trees_equal
from transformer_jax.checkpoints.tensor_files import write_tensors

NAME, OLD, NEW = "someone/tiny", "a" * 40, "b" * 40


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Gives the folder of a commit in an empty cache. The tests run offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    root = tmp_path / "cache/models--someone--tiny"

    def snapshot(commit, ref):
        (root / "refs" / ref).parent.mkdir(parents=True, exist_ok=True)
        (root / "refs" / ref).write_text(commit)
        (root / "snapshots" / commit).mkdir(parents=True)
        return root / "snapshots" / commit

    return snapshot


@pytest.fixture
def refusing_hub(cache, monkeypatch):
    """A server that answers every request with one status and error code."""
    answer = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(answer["status"])
            self.send_header("X-Error-Code", answer["code"])
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        settings = {"ENDPOINT": endpoint, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        for name, value in (settings | {"HF_HUB_DISABLE_TELEMETRY": True}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield answer.update
        server.shutdown()


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Stands in for the Hub with one folder. Returns the folder that the files are fetched to."""

    def run(folder):
        def download(name, revision, allow_patterns, ignore_patterns):
            for pattern in allow_patterns:
                for file in fnmatch.filter(names, pattern):
                    (fetched / file).parent.mkdir(exist_ok=True)
                    shutil.copy(folder / file, fetched / file)
            return fetched

        names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
        fetched = tmp_path / "fetched"
        shutil.rmtree(fetched, ignore_errors=True)
        fetched.mkdir()
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name, revision: names)
        return fetched

    return run


def test_a_revision_is_a_branch_a_tag_or_a_commit(cache, marian_folder, change_json):
    for commit, ref, beams in ((OLD, "refs/pr/1", 2), (NEW, "main", 5)):
        folder = shutil.copytree(marian_folder, cache(commit, ref), dirs_exist_ok=True)
        change_json(folder / "generation_config.json", num_beams=beams)
    for suffix, beams in {"": 5, "@main": 5, "@refs/pr/1": 2, f"@{OLD}": 2}.items():
        assert tj.load(NAME + suffix)[2].decoding.beam_size == beams
    with pytest.raises(tj.InputError, match=r"no steps.*NAME@REVISION"):
        tj.load(NAME, step=3)
    for name, words in {f"{NAME}@": "does not exist", f"{marian_folder}@main": "a folder has none"}.items():
        with pytest.raises(tj.InputError, match=words):
            tj.load(name)


def test_offline_a_gap_in_the_cache_is_named(cache, marian_folder, command):
    command("translate", NAME).refused(NAME, "cache", "HF_HUB_OFFLINE")
    shutil.copy(marian_folder / "config.json", cache(NEW, "main"))
    command("translate", NAME).refused(NAME, "cache", "HF_HUB_OFFLINE")


@pytest.mark.parametrize(
    ("status", "code", "words"),
    [
        (403, "", ["denies access", "403", "HF_TOKEN"]),
        (403, "GatedRepo", ["gated", "accept its terms"]),
        (401, "RepoNotFound", ["no such model", "private"]),
        (404, "RevisionNotFound", ["no revision main"]),
        (418, "", ["HTTP 418", "try again"]),
    ],
)
def test_a_refusal_of_the_hub_is_explained(refusing_hub, cache, marian_folder, command, status, code, words):
    refusing_hub(status=status, code=code)
    command("translate", f"{NAME}@main").refused(*words)
    shutil.copy(marian_folder / "config.json", cache(NEW, "main"))
    command("translate", f"{NAME}@main").refused(*words)


def test_an_adapter_by_name_is_merged_into_the_base_that_it_names(tmp_path, marian_folder, publish):
    folder, module = tmp_path / "adapter", "base_model.model.model.encoder.layers.0.self_attn.q_proj"
    folder.mkdir()
    settings = {"peft_type": "LORA", "base_model_name_or_path": str(marian_folder), "r": 1, "lora_alpha": 3}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    factors = {f"{module}.lora_A.weight": np.ones((1, 16)), f"{module}.lora_B.weight": np.ones((16, 1))}
    write_tensors(folder / "adapter_model.safetensors", factors)
    expected = tj.load(marian_folder)[1]
    expected["params"]["encoder"]["layers_0"]["self_attention"]["query"]["kernel"] += 3
    publish(folder)
    assert_trees_equal(tj.load(NAME)[1], expected)

    shutil.copytree(folder, marian_folder, dirs_exist_ok=True)
    publish(marian_folder)
    assert_trees_equal(tj.load(NAME)[1], expected)


def test_of_a_pipeline_only_the_encoders_shards_and_its_tokenizer_are_fetched(tmp_path, marian_folder, publish):
    pipeline, tensors = tmp_path / "pipeline", safetensors.numpy.load_file(marian_folder / "model.safetensors")
    shutil.copytree(marian_folder, pipeline / "tokenizer_2", ignore=shutil.ignore_patterns("model.*", "config.json"))
    for name in ("text_encoder_2", "transformer"):
        (pipeline / name).mkdir()
        shutil.copy(marian_folder / "config.json", pipeline / name)
    shards = {name: f"{'decoder' if 'decoder' in name else 'rest'}.safetensors" for name in tensors}
    (pipeline / "text_encoder_2/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for shard in set(shards.values()):
        write_tensors(pipeline / "text_encoder_2" / shard, {n: tensors[n] for n in tensors if shards[n] == shard})
    fetched = publish(pipeline)
    _, variables, tokenizer = tj.load(f"{NAME}/text_encoder_2", encoder_only=True)
    assert_trees_equal(variables, tj.load(marian_folder, encoder_only=True)[1])
    assert tokenizer.encode("A dog.") == tj.load(marian_folder)[2].encode("A dog.")
    assert not (fetched / "transformer").exists() and not (fetched / "text_encoder_2/decoder.safetensors").exists()


def test_a_missing_part_is_named(marian_folder, publish, command, monkeypatch):
    weights = (marian_folder / "model.safetensors").rename(marian_folder / "tf_model.h5")
    publish(marian_folder)
    command("translate", NAME).refused("neither model.safetensors nor pytorch_model.bin")
    weights.rename(marian_folder / "pytorch_model.bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    fetched = publish(marian_folder)
    for name in (marian_folder, NAME):
        command("translate", name).refused("pytorch_model.bin", "pip install", "torch", "save_pretrained")
    assert not (fetched / "pytorch_model.bin").exists()
    (marian_folder / "config.json").unlink()
    command("translate", marian_folder).refused("no config.json")


@pytest.mark.parity
@pytest.mark.filterwarnings("ignore:.*sacremoses")
def test_pickled_pytorch_files_load_whole_or_in_shards(saved_peer, tmp_path, publish):
    import safetensors.torch
    import torch

    state, folder = saved_peer("marian")[0].bfloat16().state_dict(), tmp_path / "marian"
    state = {key: tensor.clone() for key, tensor in state.items()}
    safetensors.torch.save_file(state, folder / "model.safetensors")
    torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)  # As in OPUS-MT's time.
    fetched = publish(folder)
    expected = tj.load(NAME)[1]
    assert not (fetched / "pytorch_model.bin").exists()

    (folder / "model.safetensors").unlink()
    publish(folder)
    assert_trees_equal(tj.load(NAME)[1], expected)

    (folder / "pytorch_model.bin").unlink()
    shards = {key: f"pytorch_model-{number % 2}.bin" for number, key in enumerate(state)}
    for shard in set(shards.values()):
        torch.save({key: state[key] for key in state if shards[key] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    publish(folder)
    assert_trees_equal(tj.load(NAME)[1], expected)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.mkdir, ()


@pytest.mark.parity
def test_a_pickle_never_runs_code(marian_folder, tmp_path, command, monkeypatch):
    import torch

    (marian_folder / "model.safetensors").unlink()
    torch.save({"shared.weight": MakesFolder(tmp_path / "made")}, marian_folder / "pytorch_model.bin")
    command("translate", marian_folder).refused("pytorch_model.bin", "other pickled objects")
    assert not (tmp_path / "made").exists()
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.5.1"))
    command("translate", marian_folder).refused("torch>=2.6", "download.pytorch.org/whl/cpu")
