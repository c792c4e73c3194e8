import functools
import json
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy

import transformer_jax as tj
from tests.commands import assert_trees_equal, losses
from tests.models import random_ids, random_vectors

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore:.*(length cap|sacremoses)")]
SENTENCES = ["The dog sees a small cat.", "A man.", "The young horse has heard a tired goat again."]
IDS, MASK = random_ids(2, 24) + 4, np.arange(24) < np.array([[24], [9]])


def tensor(array):
    import torch

    return torch.tensor(array)


def assert_agree(ours, theirs):
    theirs = theirs.detach().numpy()
    assert abs(np.asarray(ours) - theirs).max() < 1e-4 * abs(theirs).max()


@pytest.mark.parametrize("name", ["t5", "flan-t5", "bart", "marian"])
def test_an_encoder_decoder_has_the_same_ids_logits_and_greedy_text(saved_peer, tmp_path, command, name):
    peer, peer_tokenizer = saved_peer(name, max_shard_size="20KB")
    assert (tmp_path / name / "model.safetensors.index.json").exists()
    model, variables, tokenizer = tj.load(tmp_path / name)
    assert tokenizer.encode_all(SENTENCES) == peer_tokenizer(SENTENCES).input_ids
    expected = peer(tensor(IDS), tensor(MASK), decoder_input_ids=tensor(IDS[::-1].copy()))
    assert_agree(jax.jit(model.apply)(variables, IDS, IDS[::-1], MASK), expected.logits)

    command("import", tmp_path / name, tmp_path / "ours").ok()
    translator = tj.Translator.load(tmp_path / "ours")
    outputs = peer.generate(
        **peer_tokenizer(SENTENCES, padding=True, return_tensors="pt"), num_beams=1, max_new_tokens=12, min_new_tokens=2
    )
    result = translator.search(SENTENCES, raw=True, beam_size=1, max_length=12, min_length=2, batch_size=3)
    assert [one.ids for one in result] == [
        row[1 : 1 + len(one.ids)].tolist() for row, one in zip(outputs, result, strict=True)
    ]
    assert [one.text for one in result] == [
        " ".join(text.splitlines()) for text in peer_tokenizer.batch_decode(outputs, skip_special_tokens=True)
    ]
    assert (translator.options.beam_size, translator.options.no_repeat_ngram) == {"bart": (1, 2), "marian": (3, 0)}.get(
        name, (1, 0)
    )


def test_bert_has_the_same_hidden_states_and_pooled_output(saved_peer, tmp_path, command):
    peer, _ = saved_peer("bert")
    command("import", tmp_path / "bert", tmp_path / "ours").ok()
    model, variables, _ = tj.load(tmp_path / "ours")
    expected = peer.bert(tensor(IDS), tensor(MASK), token_type_ids=tensor(IDS % 2))
    hidden = jax.jit(model.apply)(variables, IDS, MASK, IDS % 2)
    assert_agree(hidden, expected.last_hidden_state)
    assert_agree(model.apply(variables, hidden, method="pool"), expected.pooler_output)
    command("translate", tmp_path / "bert").refused("Bert", "cannot translate")


def test_gpt2_has_the_same_logits_and_continuations(saved_peer, tmp_path):
    peer, peer_tokenizer = saved_peer("gpt2")
    model, variables, tokenizer = tj.load(tmp_path / "gpt2")
    assert_agree(jax.jit(model.apply)(variables, IDS), peer(tensor(IDS)).logits)
    prompts = [tensor([tokenizer.encode(sentence)]) for sentence in SENTENCES]
    expected = [peer.generate(ids, max_new_tokens=10, min_new_tokens=1)[0, ids.shape[1] :] for ids in prompts]
    assert tj.generate(model, variables, tokenizer, SENTENCES, max_length=10) == peer_tokenizer.batch_decode(
        expected, skip_special_tokens=True
    )


def test_vit_has_the_same_logits(saved_peer, tmp_path, command):
    peer, _ = saved_peer("vit")
    command("import", tmp_path / "vit", tmp_path / "ours").ok()
    model, variables, tokenizer = tj.load(tmp_path / "ours")
    images = random_vectors(2, 12, 12, 3)
    assert_agree(jax.jit(model.apply)(variables, images), peer(tensor(images).permute(0, 3, 1, 2)).logits)
    assert tokenizer is None and len(model.labels) == 5


def test_bfloat16_files_load_without_pytorch(saved_peer, tmp_path):
    peer, _ = saved_peer("t5")
    peer.bfloat16().save_pretrained(tmp_path / "t5")
    script = "import sys; sys.modules.update(torch=None, transformers=None); import transformer_jax.__main__"
    subprocess.run([sys.executable, "-c", script, "import", tmp_path / "t5", tmp_path / "ours"], check=True)
    assert_trees_equal(
        tj.load(tmp_path / "ours")[1]["params"]["shared_embedding"]["embedding"],
        peer.shared.weight.detach().float().numpy(),
    )


@pytest.mark.parametrize("name", ["t5", "bart", "marian"])
def test_an_imported_model_is_fine_tuned_with_its_pretrained_tokenizer(
    saved_peer, tiny_config, tmp_path, command, name
):
    saved_peer(name)
    command("train", tiny_config, "model={}", f"training.init_from={tmp_path / name}", "training.max_steps=15").ok()
    assert losses(tmp_path / "run")[-1] < losses(tmp_path / "run")[0] - 0.5
    assert tj.load(tmp_path / "run", step=15)[2].fingerprint == tj.load(tmp_path / name)[2].fingerprint


def test_what_cannot_be_imported_is_refused_by_name(saved_peer, tmp_path, command):
    saved_peer("bart")
    folder = tmp_path / "bart"
    attempt, weights = (functools.partial(command, "import", folder, tmp_path / "ours"), folder / "model.safetensors")
    for file, change in [
        ("config.json", {"model_type": "mamba"}),
        ("config.json", {"activation_function": "mish"}),
        ("config.json", {"normalize_before": True}),
        ("config.json", {"decoder_ffn_dim": 48}),
        ("generation_config.json", {"num_beam_groups": 2}),
    ]:
        original = (folder / file).read_text()
        (folder / file).write_text(json.dumps(json.loads(original) | change))
        [(key, value)] = change.items()
        attempt().refused(value if isinstance(value, str) else key, "not supported")
        (folder / file).write_text(original)

    tensors, name = safetensors.numpy.load_file(weights), "encoder.layers.1.fc1.weight"
    kernel = tensors.pop(f"model.{name}")
    for extra, words in [
        ({}, [name, "missing"]),
        ({name: kernel[:5]}, [name, "shape"]),
        ({name: kernel, "head.bias": kernel}, ["head.bias"]),
    ]:
        safetensors.numpy.save_file(tensors | extra, weights)
        attempt().refused(*words)
    weights.write_bytes(weights.read_bytes()[:-9])
    attempt().refused("model.safetensors", "cut off")
    weights.rename(folder / "pytorch_model.bin")
    attempt().refused("pytorch_model.bin", "damaged", "pickled", "save_pretrained")
    assert not (tmp_path / "ours").exists()
