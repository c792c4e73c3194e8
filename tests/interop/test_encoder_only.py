"""Loading an encoder without a decoder, and in a 16-bit dtype."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import transformer_jax as tj
from tests.commands import assert_trees_equal
from tests.interop.conftest import IDS, T5
from tests.interop.test_recent_families import folders, load_peer  # noqa: F401
from tests.models import VARIANTS, random_ids, random_model

SOURCE, MASK = random_ids(2, 7), np.arange(7) < np.array([[7], [4]])


def hidden_states(model, variables):
    output, states = jax.jit(lambda v: model.apply(v, SOURCE, MASK, return_hidden_states=True))(variables)
    np.testing.assert_array_equal(output, states[-1])
    return np.stack(states).astype(np.float32)[:, MASK]


def their_hidden_states(encoder):
    import torch

    output = encoder.float().eval()(torch.tensor(SOURCE), torch.tensor(MASK).long(), output_hidden_states=True)
    return torch.stack(output.hidden_states).detach().numpy()[:, MASK]


@pytest.mark.parity
@pytest.mark.parametrize(("family", "dtype", "variant"), [("T5", "float16", "fp16"), ("UMT5", "bfloat16", None)])
def test_a_pipelines_encoder_gives_transformers_hidden_states(tmp_path, tokenizer, command, family, dtype, variant):
    import torch
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**T5 | IDS, feed_forward_proj="gated-gelu")
    peer, folder = getattr(transformers, f"{family}EncoderModel")(config), tmp_path / "text_encoder_2"
    for weight in peer.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    peer.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size="4KB", variant=variant)
    model, variables, absent = tj.load(folder)
    expected = their_hidden_states(peer)
    assert absent is None and len(list(folder.glob("*.safetensors"))) > 1
    np.testing.assert_allclose(hidden_states(model, variables), expected, atol=1e-4)

    (tmp_path / "tokenizer_2").mkdir()
    tokenizer.save(tmp_path / "tokenizer_2/spiece.model")
    (tmp_path / "tokenizer_2/tokenizer_config.json").write_text('{"extra_ids": 0}')
    rounded = tj.load(folder, dtype=dtype)
    assert rounded[2].encode("A dog runs.") == tokenizer.encode("A dog runs.")
    assert abs(hidden_states(*rounded[:2]) - expected).mean() < 0.02 * abs(expected).mean()

    tj.save(tmp_path / "ours", *rounded)
    assert tj.load(tmp_path / "ours")[0] == model
    assert_trees_equal(tj.load(tmp_path / "ours")[1], variables)
    command("export", tmp_path / "ours", tmp_path / "theirs", "--format", "huggingface").ok()
    exported, loading = type(peer).from_pretrained(tmp_path / "theirs", output_loading_info=True)
    assert not any(loading.values()), loading
    np.testing.assert_allclose(their_hidden_states(exported), expected, atol=1e-5)
    assert_trees_equal(tj.load(tmp_path / "theirs")[1], variables)


@pytest.mark.parity
@pytest.mark.filterwarnings("ignore:.*sacremoses")
@pytest.mark.parametrize("name", ["flan-t5", "bart"])
def test_an_imported_encoder_needs_none_of_the_decoders_shards(saved_peer, tmp_path, name):
    import safetensors

    peer = saved_peer(name, max_shard_size=1)[0]
    for shard in (tmp_path / name).glob("*.safetensors"):
        if any("decoder" in key or "lm_head" in key for key in safetensors.safe_open(shard, "numpy").keys()):  # noqa: SIM118
            shard.unlink()
    model, variables, _ = tj.load(tmp_path / name, encoder_only=True)
    np.testing.assert_allclose(hidden_states(model, variables), their_hidden_states(peer.get_encoder()), atol=1e-4)
    with pytest.raises(tj.InputError, match="missing"):
        tj.load(tmp_path / name)


@pytest.mark.parity
def test_a_t5gemmas_encoder_gives_transformers_hidden_states(folders):  # noqa: F811
    expected = their_hidden_states(load_peer(folders / "t5gemma")[0].get_encoder())
    np.testing.assert_allclose(hidden_states(*tj.load(folders / "t5gemma", encoder_only=True)[:2]), expected, atol=1e-4)


@pytest.mark.parity
def test_bert_is_its_own_encoder_and_has_hidden_states_too(saved_peer, tmp_path):
    expected = their_hidden_states(saved_peer("bert")[0].bert)
    np.testing.assert_allclose(hidden_states(*tj.load(tmp_path / "bert", encoder_only=True)[:2]), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["pre_norm_tied", "learned"])
def test_our_models_encoder_is_verified_and_its_decoder_is_not_read(tmp_path, name):
    model, variables = random_model(**VARIANTS[name])
    tj.save(tmp_path, model, variables)
    weights = tmp_path / "model.safetensors"

    def damage(stack):
        kernel = variables["params"][stack]["layers_0"]["feed_forward"]["hidden"]["kernel"]
        weights.write_bytes(weights.read_bytes().replace(kernel.tobytes(), bytes(kernel.nbytes)))

    damage("decoder")
    encoder, loaded, _ = tj.load(tmp_path, encoder_only=True)
    expected = jax.jit(lambda v: model.apply(v, SOURCE, MASK, method="encode"))(variables)
    np.testing.assert_array_equal(jax.jit(encoder.apply)(loaded, SOURCE, MASK), expected)
    assert loaded["params"].keys() == jax.eval_shape(encoder.init, jax.random.key(0), SOURCE)["params"].keys()
    with pytest.raises(tj.InputError, match="damaged: tensor decoder"):
        tj.load(tmp_path)
    damage("encoder")
    with pytest.raises(tj.InputError, match="damaged: tensor encoder"):
        tj.load(tmp_path, encoder_only=True)


def test_a_checkpoints_encoder_is_the_runs(trained_run):
    whole = tj.load(trained_run / "checkpoints")[1]["params"]
    encoder, variables, _ = tj.load(trained_run / "checkpoints", encoder_only=True)
    assert isinstance(encoder, tj.TextEncoder) and "decoder" not in variables["params"]
    assert_trees_equal(variables["params"], {name: whole[name] for name in variables["params"]})


def test_dtype_sets_the_compute_dtype_and_rounds_the_large_weights(tmp_path):
    tj.save(tmp_path, *random_model(**VARIANTS["relative"]))
    model, variables, _ = tj.load(tmp_path, encoder_only=True, dtype=jnp.bfloat16)
    weights = flatten_dict(variables["params"], sep="/")
    assert jax.eval_shape(model.apply, variables, SOURCE).dtype == jnp.bfloat16
    for path, weight in weights.items():
        assert weight.dtype == (jnp.bfloat16 if path.endswith(("kernel", "tokens/embedding")) else jnp.float32), path
    for dtype in (jnp.int8, "half a float"):
        with pytest.raises(tj.InputError, match="dtype must be"):
            tj.load(tmp_path, dtype=dtype)


def test_what_has_no_encoder_or_no_decoder_says_so(tmp_path, marian_folder, command):
    import safetensors.numpy

    model = tj.LanguageModel(random_model()[0].config)
    shapes = jax.eval_shape(model.init, jax.random.key(0), SOURCE)
    tj.save(tmp_path / "lm", model, jax.tree.map(lambda shape: np.zeros(shape.shape), shapes))
    with pytest.raises(tj.InputError, match="not a LanguageModel"):
        tj.load(tmp_path / "lm", encoder_only=True)

    tj.save(tmp_path / "encoder", *tj.load(marian_folder, encoder_only=True))
    command("translate", tmp_path / "encoder").refused("TextEncoder", "decoder")
    command("export", tmp_path / "encoder", tmp_path / "out", "--format", "huggingface").refused("T5")

    tensors = safetensors.numpy.load_file(marian_folder / "model.safetensors")
    encoder = {name: tensor for name, tensor in tensors.items() if "encoder.l" in name or "shared" in name}
    safetensors.numpy.save_file(encoder, marian_folder / "model.safetensors")
    command("translate", marian_folder).refused("decoder are missing", "encoder_only=True")

    shutil.copytree(marian_folder, tmp_path / "pipeline/text_encoder")
    (tmp_path / "pipeline/model_index.json").write_text("{}")
    command("translate", tmp_path / "pipeline").refused("diffusion pipeline", "text_encoder")
