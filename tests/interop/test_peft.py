"""LoRA adapters to and from the `peft` library, which is the oracle."""

import json
import shutil

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import transformer_jax as tj
from tests.commands import assert_trees_equal
from tests.interop.test_recent_families import folders, load_peer  # noqa: F401
from transformer_jax.checkpoints.description import Bundle
from transformer_jax.checkpoints.run_folder import LoraRun
from transformer_jax.checkpoints.tensor_files import write_tensors
from transformer_jax.inference.load_model import read_bundle
from transformer_jax.interop.peft_export import export_peft
from transformer_jax.model.variants.lora import add_lora, combine

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:.*sacremoses", "ignore:.*training differs")

IDS = np.random.RandomState(0).randint(4, 400, (2, 5))
QUERY = "model.encoder.layers.0.self_attn.q_proj"
FACTORS = {f"{QUERY}.lora_A.weight": np.ones((8, 16)), f"{QUERY}.lora_B.weight": np.ones((16, 8))}


def our_output(model, variables, ids=IDS):
    return jax.jit(model.apply)(variables, *[ids] * len(model.example_inputs()))


def their_output(peer, ids=IDS):
    import torch

    ids = torch.tensor(ids)
    inputs = {"decoder_input_ids": ids} if peer.config.is_encoder_decoder else {}
    return peer.eval()(input_ids=ids, **inputs)[0].detach().numpy()


@pytest.fixture
def saved_adapter(saved_peer, tmp_path):
    """Returns peft's model with a random adapter, which lies in `tmp_path / "adapter"`."""
    import peft
    import torch

    def build(family, config):
        base = type(saved_peer(family)[0]).from_pretrained(tmp_path / family)
        peer = peft.get_peft_model(base, config)
        for weight in peer.parameters():
            if weight.requires_grad:
                weight.data += 0.1 * torch.randn_like(weight)
        peer.save_pretrained(tmp_path / "adapter")
        return peer

    return build


@pytest.fixture
def handmade_adapter(tmp_path, marian_folder):
    def write(tensors=FACTORS, **settings):
        folder = tmp_path / "adapter"
        folder.mkdir(exist_ok=True)
        settings = {"peft_type": "LORA", "base_model_name_or_path": str(marian_folder)} | settings
        (folder / "adapter_config.json").write_text(json.dumps(settings))
        write_tensors(folder / "adapter_model.safetensors", {f"base_model.model.{n}": t for n, t in tensors.items()})
        return folder

    return write


@pytest.mark.parity
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("t5", {"target_modules": ["q", "v", "lm_head"], "use_rslora": True, "modules_to_save": ["layer_norm"]}),
        (
            "flan-t5",
            {
                "target_modules": "all-linear",
                "rank_pattern": {"wi_1": 3, r"^decoder.*\.k": 1},
                "alpha_pattern": {"o": 1},
                "modules_to_save": ["lm_head"],
            },
        ),
        ("bart", {"target_modules": ["q_proj", "fc1"], "bias": "all", "lora_bias": True, "layers_to_transform": [0]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "wpe"], "bias": "lora_only", "init_lora_weights": "gaussian"}),
        ("llama", {"target_modules": ["k_proj", "embed_tokens"]}),
        ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
)
def test_an_adapter_gives_pefts_logits_alone_or_beside_its_base(saved_adapter, tmp_path, change_json, family, options):
    import peft

    peer = saved_adapter(family, peft.LoraConfig(r=2, lora_alpha=5, **options))
    model, variables, tokenizer = tj.load(tmp_path / "adapter")
    np.testing.assert_allclose(our_output(model, variables), their_output(peer), atol=1e-4)
    assert tokenizer.files() == tj.load(tmp_path / family)[2].files()

    change_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="/moved/away")
    shutil.copytree(tmp_path / family, tmp_path / "adapter", dirs_exist_ok=True)
    assert_trees_equal(tj.load(tmp_path / "adapter")[1], variables)
    if model.has_encoder:
        encoder = tj.load(tmp_path / "adapter", encoder_only=True)[1]["params"]["encoder"]
        assert_trees_equal(encoder, variables["params"]["encoder"])


@pytest.mark.parity
@pytest.mark.parametrize(
    ("family", "kind", "options", "words"),
    [
        ("t5", "LoraConfig", {"use_dora": True}, "use_dora=True"),
        ("t5", "LoraConfig", {"target_modules": ["embed_tokens"]}, "embed_tokens.weight, which T5 shares"),
        ("gpt2", "LoraConfig", {"target_modules": ["wte"]}, "lm_head is not tied"),
        ("bert", "LoraConfig", {"target_modules": ["dense"]}, "cls.predictions.transform.dense.weight"),
    ],
)
def test_what_merging_cannot_follow_is_refused_by_name(saved_adapter, tmp_path, family, kind, options, words):
    import peft

    saved_adapter(family, getattr(peft, kind)(**options))
    with pytest.raises(tj.InputError, match=words):
        tj.load(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("tensors", "settings", "words"),
    [
        (FACTORS, {"option_of_next_year": 2}, "option_of_next_year=2"),
        (FACTORS, {"peft_type": "IA3"}, "peft_type IA3"),
        (FACTORS, {"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        (FACTORS, {"r": 4}, "rank 4"),
        (FACTORS, {"rank_pattern": {"(": 4}}, "invalid r, lora_alpha, rank_pattern"),
        (FACTORS, {"base_model_name_or_path": None}, "names no base model"),
        (FACTORS, {"base_model_name_or_path": "/moved/away"}, "base_model_name_or_path.*/moved/away does not exist"),
        (FACTORS, {"base_model_name_or_path": "adapter"}, "without an adapter"),
        ({}, {}, "no tensors"),
        (dict([*FACTORS.items()][:1]), {}, "lora_B.weight is missing"),
        (FACTORS | {f"{QUERY}.lora_E": np.ones(8)}, {}, "lora_E is not supported"),
        (FACTORS | {f"{QUERY}.lora_B.weight": np.ones((1, 8))}, {}, r"shape \[1, 16\]"),
        (FACTORS | {"score.weight": np.ones((2, 16))}, {}, "score.weight, which the base model lacks"),
        (FACTORS | {"lm_head.weight": np.ones((401, 16))}, {}, r"shape \[401, 16\]"),
        (FACTORS | {f"{QUERY}.base_layer.weight": np.ones((16, 16))}, {}, "trained with another"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(handmade_adapter, tmp_path, monkeypatch, tensors, settings, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tj.InputError, match=words):
        tj.load(handmade_adapter(tensors, **settings))


def test_an_adapter_in_one_of_our_model_folders_is_not_ignored(handmade_adapter, marian_folder):
    model, variables, _ = tj.load(marian_folder)
    tj.save(handmade_adapter(unknown_but_unset=None), model, variables)
    with pytest.raises(tj.InputError, match="holds a PEFT adapter"):
        tj.load(handmade_adapter())


def random_run(base, layers, unfrozen=()):
    model, variables, *rest = read_bundle(base)
    trained, frozen = add_lora(variables["params"], layers, 2, 5.0, jax.random.key(0), unfrozen)
    random = np.random.RandomState(0)
    trained = jax.tree.map(lambda weight: np.float32(weight + 0.1 * random.randn(*weight.shape)), trained)
    merged = Bundle(model, {"params": combine(trained, jax.device_get(frozen))}, *rest)
    return LoraRun(merged, flatten_dict(trained, sep="/"), 2, 5.0, str(base))


@pytest.mark.parity
@pytest.mark.parametrize(
    ("family", "layers", "unfrozen"),
    [
        ("flan-t5", ["*"], ["*final_norm", "*relative_bias"]),
        ("bart", ["*attention/query", "*hidden"], ["decoder/*/hidden/bias"]),
        ("gpt2", ["*attention/query", "*attention/value", "*attention/output"], ["*feed_forward/hidden"]),
    ],
)
def test_peft_gives_the_logits_of_an_exported_adapter(saved_peer, tmp_path, family, layers, unfrozen):
    import peft

    base = type(saved_peer(family)[0]).from_pretrained(tmp_path / family)
    run = random_run(tmp_path / family, layers, unfrozen)
    export_peft(run, tmp_path / "adapter")
    peer = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    np.testing.assert_allclose(their_output(peer), our_output(*run.bundle[:2]), atol=1e-4)


@pytest.mark.parity
@pytest.mark.parametrize("family", ["t5gemma", "llama"])
def test_other_families_adapters_go_out_and_come_back(folders, tmp_path, family):  # noqa: F811
    import peft

    run = random_run(folders / family, ["*attention/*", "*feed_forward/*"], ["*final_norm"])
    export_peft(run, tmp_path / "ours")
    peer = peft.PeftModel.from_pretrained(load_peer(folders / family)[0], tmp_path / "ours")
    peer.save_pretrained(tmp_path / "theirs")
    ids = IDS % 20
    np.testing.assert_allclose(our_output(*tj.load(tmp_path / "theirs")[:2], ids), their_output(peer, ids), atol=1e-4)


def test_an_export_that_would_give_other_logits_is_refused(marian_folder, tmp_path, change_json):
    run, out = random_run(marian_folder, ["*query"]), tmp_path / "out"
    tj.save(tmp_path / "ours", *run.bundle)
    with pytest.raises(tj.InputError, match=r"--base.*is a transformer-jax model"):
        export_peft(run._replace(init_from=str(tmp_path / "ours")), out)
    with pytest.raises(tj.InputError, match="added tokens"):
        extended = run.bundle._replace(tokenizer=run.bundle.tokenizer.replace(vocab_size=401))
        export_peft(run._replace(bundle=extended), out)
    with pytest.raises(tj.InputError, match=r"training\.lora\.unfrozen"):
        export_peft(random_run(marian_folder, ["*query"], ["output/bias"]), out)
    run.bundle.variables["params"]["encoder"]["layers_0"]["feed_forward_norm"]["scale"] += 0.01
    with pytest.raises(tj.InputError, match="differ from the run in encoder/layers_0/feed_forward_norm/scale"):
        export_peft(run, out)
    change_json(marian_folder / "config.json", activation_function="gelu")
    with pytest.raises(tj.InputError, match=r"model\.activation=relu"):
        export_peft(run, out)
    assert not out.exists()


@pytest.mark.slow
@pytest.mark.parity
def test_a_lora_run_is_exported_and_comes_back(saved_peer, trained_run, tiny_config, tmp_path, command):
    import peft

    saved_peer("t5")
    run, adapter = tmp_path / "run", tmp_path / "adapter"
    settings = ("model={}", "training.lora.rank=2", "tokenizer.extend=false")
    command("train", tiny_config, f"training.init_from={tmp_path / 't5'}", *settings).ok()
    command("export", run, adapter, "--format", "peft").ok()
    model, variables, _ = tj.load(run)
    expected = our_output(model, variables)
    assert abs(expected - our_output(model, tj.load(tmp_path / "t5")[1])).max() > 0.01
    np.testing.assert_allclose(
        their_output(peft.AutoPeftModelForSeq2SeqLM.from_pretrained(adapter)), expected, atol=1e-4
    )
    np.testing.assert_allclose(our_output(model, tj.load(adapter)[1]), expected, atol=1e-4)
    command("translate", adapter, "--beam-size", "1", "--max-length", "4", stdin=b"A dog.\n").ok()
    encoder = tj.load(run / "checkpoints", encoder_only=True)[1]["params"]["encoder"]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), encoder, variables["params"]["encoder"])
    command("export", run / "model", tmp_path / "out", "--format", "peft").refused("is not a run")
    command("export", trained_run, tmp_path / "out", "--format", "peft").refused("without training.lora")
