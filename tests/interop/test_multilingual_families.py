import json

import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests.commands import losses, write_pairs
from tests.interop.multilingual_peers import CODES, FAMILIES, TAGS, Peer, save_peer
from transformer_jax.checkpoints.shapes import weight_shapes
from transformer_jax.interop.families import FAMILIES as OURS
from transformer_jax.interop.families.family import Saved
from transformer_jax.interop.weight_mapping import to_weights

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore:.*(length cap|sacremoses|unknown token)")]
SOURCES, TARGETS = ["The dog sees a small cat.", "The man."], ["de", "fr"]
TEXT = "Der Hund sieht eine Katze."


def their_scores(peer, source, text, target):
    """The log-probability of each token up to the end token; mBART's labels go on with the language."""
    inputs, _ = peer.inputs(source, text, target)
    labels = inputs.labels[0, : -1 if peer.family == "mbart" else None]
    return peer.model(**inputs).logits[0].log_softmax(-1)[range(len(labels)), labels].detach().numpy()


def assert_ctranslate2_agrees(folder, tokenizer, source, text, expected):
    import ctranslate2

    pieces = tokenizer.source_side.pieces(tokenizer.encode(source))
    adds_end = json.loads((folder / "config.json").read_text())["add_source_eos"]
    start = [tokenizer.start_id] * (tokenizer.languages.target_tag == "start")
    target = tokenizer.pieces(start + tokenizer.encode_target(text)[:-1])
    [scored] = ctranslate2.Translator(str(folder)).score_batch([pieces[: -1 if adds_end else None]], [target])
    np.testing.assert_allclose(scored.log_probs, expected, atol=3e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_logits_and_text_are_those_of_transformers_and_survive_export(family, pairs, tmp_path, command):
    peer = save_peer(family, tmp_path / "theirs", pairs)
    command("import", tmp_path / "theirs", tmp_path / "ours").ok()
    model, variables, stored = tj.load(tmp_path / "ours")
    tokenizer, (inputs, _) = stored.with_languages(**peer.languages("fr")), peer.inputs(SOURCES[0], TEXT, "fr")
    src, labels = tokenizer.encode(SOURCES[0]), tokenizer.encode_target(TEXT)
    assert (src, labels) == (inputs.input_ids[0].tolist(), inputs.labels[0, : len(labels)].tolist())
    assert tokenizer.decode(labels) == TEXT
    logits = jax.jit(model.apply)(variables, np.array([src]), np.array([[tokenizer.start_id, *labels[:-1]]]))
    expected = peer.model(**inputs).logits[:, : len(labels)].detach().numpy()
    assert abs(logits - expected).max() < 1e-4 * abs(expected).max()

    translator, languages = tj.Translator.load(tmp_path / "ours"), peer.languages(TARGETS)
    for beams in (1, 3):
        result = translator.search(SOURCES, raw=True, **languages, beam_size=beams, max_length=8, min_length=2)
        for source, target, ours in zip(SOURCES, TARGETS, result, strict=True):
            inputs, chosen = peer.inputs(source, TEXT, target)
            [ids] = peer.model.generate(inputs.input_ids, **chosen, num_beams=beams, max_new_tokens=8, min_new_tokens=2)
            assert ours.ids == ids[1:].tolist()
            assert ours.text == " ".join(peer.tokenizer.decode(ids, skip_special_tokens=True).splitlines())

    for format in ("huggingface", "ctranslate2"):
        advice = command("export", tmp_path / "ours", tmp_path / format, "--format", format).ok().err
        assert ("must be told its languages" in advice) == (family in CODES | TAGS)
    scores = their_scores(peer, SOURCES[0], TEXT, "fr")
    exported = Peer.load(family, tmp_path / "huggingface")
    np.testing.assert_allclose(their_scores(exported, SOURCES[0], TEXT, "fr"), scores, atol=1e-4)
    assert tj.load(tmp_path / "huggingface")[2].languages == stored.languages
    assert_ctranslate2_agrees(tmp_path / "ctranslate2", tokenizer, SOURCES[0], TEXT, scores)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_extended_fine_tuned_and_exported(family, pairs, tiny_config, tmp_path, command):
    """Half of them with LoRA."""
    save_peer(family, tmp_path / "theirs", pairs)
    pairs = [(source, f"{target[:-1]} año 小猫.") for source, target in pairs[:40]]
    write_pairs(tmp_path / "train", pairs)
    settings = ["model={}", "tokenizer={extend: true}", f"training.init_from={tmp_path / 'theirs'}"]
    settings += ["data.train.source_lang=en", "data.train.target_lang=fr", "training.max_steps=10"]
    command("train", tiny_config, *settings, *["training.lora.rank=2"] * (FAMILIES.index(family) % 2)).ok()
    assert losses(tmp_path / "run")[-1] < losses(tmp_path / "run")[0] - 0.1

    translator, old = tj.Translator.load(tmp_path / "run"), tj.load(tmp_path / "theirs")[2]
    tokenizer, (source, text) = translator.tokenizer.with_languages(), pairs[0]
    assert tokenizer.encode_plain([TEXT]) == old.encode_plain([TEXT])
    assert tokenizer.decode(tokenizer.encode_target(text)) == text
    [scored] = translator.score([source], [text])
    for format in ("huggingface", "ctranslate2"):
        command("export", tmp_path / "run", tmp_path / format, "--format", format).ok()
    assert_ctranslate2_agrees(tmp_path / "ctranslate2", tokenizer, source, text, scored.token_scores)
    exported = Peer.load(family, tmp_path / "huggingface")
    if family == "m2m100":  # M2M100Tokenizer cannot hold more pieces, so the target's tag is the user's to add.
        assert exported.tokenizer(source).input_ids == tokenizer.encode(source)
        assert exported.tokenizer(text).input_ids[1:] == scored.ids[1:]
        assert exported.model.generation_config.forced_bos_token_id == scored.ids[0]
    else:
        np.testing.assert_allclose(their_scores(exported, source, text, "fr"), scored.token_scores, atol=2e-4)
    again = tj.load(tmp_path / "huggingface")[2].with_languages(**exported.languages("fr"))
    assert (again.encode(source), again.encode_target(text)) == (tokenizer.encode(source), scored.ids)


def test_a_new_language_gets_a_tag_in_the_familys_form(pairs, tiny_config, tmp_path, command):
    save_peer("nllb", tmp_path / "theirs", pairs)
    settings = ["model={}", "tokenizer={}", f"training.init_from={tmp_path / 'theirs'}", "training.max_steps=1"]
    command("train", tiny_config, *settings).refused("train.en", "several source languages", "source_lang")
    settings += ["data.train.source_lang=en", "data.train.target_lang=gsw"]
    command("train", tiny_config, *settings).refused("no target language 'gsw'", "tokenizer.extend")
    command("train", tiny_config, *settings, "tokenizer.extend=true").ok()
    (_, old_weights, old), (_, weights, tokenizer) = tj.load(tmp_path / "theirs"), tj.load(tmp_path / "run")
    assert tokenizer.pieces(tokenizer.encode_target("Der")[:1]) == ["gsw_Latn"]
    assert tokenizer.encode_plain(["gsw Hund"]) == old.encode_plain(["gsw Hund"])
    assert tokenizer.with_languages("de", "gsw").forced_ids == (old.vocab_size,)
    before, after = (
        np.asarray(variables["params"]["shared_embedding"]["embedding"]) for variables in (old_weights, weights)
    )
    latin = before[[old.target.id_of(code) for code in old.target_languages if code.endswith("_Latn")]].mean(axis=0)
    assert np.linalg.norm(after[-1] - latin) < np.linalg.norm(before - latin, axis=1).min()


def test_a_tag_that_the_user_writes_still_chooses_the_language(pairs, tmp_path, command):
    save_peer("marian", tmp_path / "theirs", pairs)
    translator, options = tj.Translator.load(tmp_path / "theirs"), {"beam_size": 1, "max_length": 8, "min_length": 2}
    expected = translator.search(SOURCES, target_lang=TARGETS, **options)
    tagged = [f">>{code}<< {text}" for code, text in zip(TARGETS, SOURCES, strict=True)]
    assert translator.search([*tagged, ""], **options)[:2] == expected
    prefixed = tj.Translator.load(tmp_path / "theirs", source_prefix=">>de<<")
    assert prefixed.search(SOURCES, **options)[0] == expected[0]
    with pytest.raises(tj.InputError, match=r"line 1: .*second tag"):
        translator.translate(tagged, target_lang="de")
    command("translate", tmp_path / "theirs", stdin=b"A dog.\n").refused("line 1", "--target-lang", "de, fr")


BIG = {"d_model": 1024, "encoder_layers": 12, "decoder_layers": 12, "scale_embedding": True}
UNTIED = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
PUBLISHED = {  # Each with its millions of weights.
    "nllb-200-distilled-600M": ("m2m_100", BIG | {"vocab_size": 256206}, 615),
    "m2m100_418M": ("m2m_100", BIG | {"vocab_size": 128112}, 484),
    "mbart-large-cc25": ("mbart", BIG | {"vocab_size": 250027}, 611),
    "mbart-large-50": ("mbart", BIG | {"vocab_size": 250054, "activation_function": "relu"}, 611),
    "mt5-small": ("mt5", {}, 300),
    "byt5-small": (
        "t5",
        UNTIED | {"vocab_size": 384, "d_model": 1472, "d_ff": 3584, "num_heads": 6}
        | {"num_layers": 12, "num_decoder_layers": 4},
        300,
    ),
    "madlad400-3b-mt": (
        "t5",
        UNTIED | {"vocab_size": 256000, "d_model": 1024, "d_ff": 8192, "d_kv": 128, "num_heads": 16, "num_layers": 32},
        2940,
    ),
    "opus-mt-en-ROMANCE": (
        "marian",
        {"vocab_size": 65001, "pad_token_id": 65000, "d_model": 512}
        | {"encoder_layers": 6, "decoder_layers": 6, "encoder_ffn_dim": 2048, "decoder_ffn_dim": 2048},
        77,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", PUBLISHED)
def test_at_its_published_size_each_tensor_has_its_place(name, monkeypatch):
    import torch
    import transformers

    model_type, settings, millions = PUBLISHED[name]
    config, family = transformers.AutoConfig.for_model(model_type, **settings), OURS[model_type]
    with torch.device("meta"):
        state = transformers.AutoModelForSeq2SeqLM.from_config(config).state_dict()
    tensors = {
        key.removeprefix(family.prefix): np.broadcast_to(np.float32(0), tensor.shape) for key, tensor in state.items()
    }
    monkeypatch.setattr(Saved, "is_copy", lambda *_: "t5" not in model_type)  # Only values could tell.
    model, tensors = family.read(Saved(config.to_dict(), tensors, None, {}))
    names = {path: theirs.removeprefix(family.prefix) for path, theirs in family.names.items()}
    weights = to_weights(weight_shapes(model), tensors, names, family.skipped, name)
    assert round(sum(weight.size for weight in weights.values()) / 1e6) == millions
