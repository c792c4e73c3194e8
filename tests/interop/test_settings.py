"""Every setting that comes in or goes out is followed, harmless, refused, or named in a warning."""

import json
import re
import warnings

import numpy as np
import pytest

import transformer_jax as tj
from tests.interop.conftest import PEERS
from tests.models import random_model
from transformer_jax.config.loading import settings_of, validated
from transformer_jax.inference.load_model import read_bundle
from transformer_jax.inference.translator import _ids_fingerprint
from transformer_jax.interop import generation_settings
from transformer_jax.interop.huggingface_export import export_huggingface
from transformer_jax.training.setup import prepare_run

SENTENCES = ["The dog sees a small cat.", "A man.", "The young horse has heard a tired goat again.", "A cat runs."]
pytestmark = pytest.mark.filterwarnings("ignore:.*(length cap|sacremoses)")


def warnings_of(function, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        function(*arguments, **options)
    return " ".join(str(one.message) for one in caught if one.category is UserWarning)


def favour(peer, folder, biases):
    for token, bias in biases.items():
        peer.final_logits_bias[0, token] = bias
    peer.save_pretrained(folder)


BEAMS = {"num_beams": 3, "max_length": 13, "min_length": 4}


@pytest.mark.parity
@pytest.mark.parametrize(
    ("name", "settings", "undone"),
    [
        ("marian", {"renormalize_logits": True}, [{"renormalize": False}]),
        ("marian", {"length_penalty": 1.5}, [{"early_stopping": True}]),
        ("marian", {"length_penalty": 1.5, "early_stopping": "never"}, [{"exact_stopping": False}]),
        ("bart", {"length_penalty": 2.0, "early_stopping": True}, [{"score_forced": True}]),
        ("bart", {"forced_eos_token_id": 3, "max_length": 6}, [{"force_end": False}]),
    ],
    ids=str,
)
def test_a_beam_search_with_the_models_defaults_is_that_of_transformers(saved_peer, tmp_path, name, settings, undone):
    peer, peer_tokenizer = saved_peer(name)
    peer.generation_config.update(**BEAMS | settings)
    favour(peer, tmp_path / name, {0: 3.0, 3: 3.0})  # Padding and the end token.
    inputs = peer_tokenizer(SENTENCES, padding=True, return_tensors="pt")
    expected = peer.generate(**inputs, num_return_sequences=3, return_dict_in_generate=True, output_scores=True)
    translator = tj.Translator.load(tmp_path / name)

    def agrees(**changes):
        actual = [one for best in translator.n_best(SENTENCES, 3, raw=True, **changes) for one in best]
        rows = [row[1 : 1 + len(one.ids)].tolist() for row, one in zip(expected.sequences, actual, strict=True)]
        scores = [one.score for one in actual]
        return [one.ids for one in actual] == rows and np.allclose(scores, expected.sequences_scores, atol=1e-4)

    assert agrees()
    assert not any(agrees(**changes) for changes in undone), "the setting does not matter for this model"


@pytest.mark.parity
def test_ctranslate2_cannot_generate_what_the_imported_model_forbids(saved_peer, tmp_path, command):
    import ctranslate2

    peer, peer_tokenizer = saved_peer("marian")
    peer.generation_config.update(renormalize_logits=True)
    favour(peer, tmp_path / "marian", {0: 30.0})
    command("export", tmp_path / "marian", tmp_path / "theirs", "--format", "ctranslate2").ok()
    actual = ctranslate2.Translator(str(tmp_path / "theirs")).translate_batch(
        [*map(peer_tokenizer.tokenize, SENTENCES)], beam_size=1, max_decoding_length=6, return_end_token=True
    )
    inputs = peer_tokenizer(SENTENCES, padding=True, return_tensors="pt")
    expected = peer.generate(**inputs, num_beams=1, max_new_tokens=6)[:, 1:].tolist()
    assert [peer_tokenizer.convert_tokens_to_ids(one.hypotheses[0]) for one in actual] == expected


@pytest.mark.parity
@pytest.mark.parametrize("name", PEERS)
def test_all_that_transformers_writes_by_default_is_known(saved_peer, tmp_path, name):
    peer, _ = saved_peer(name)
    peer.config.to_json_file(tmp_path / name / "config.json", use_diff=False)
    if peer.can_generate():
        settings = peer.generation_config._get_default_generation_params()
        settings |= {key: value for key, value in peer.generation_config.to_dict().items() if value is not None}
        (tmp_path / name / "generation_config.json").write_text(json.dumps(settings))
    assert warnings_of(tj.load, tmp_path / name) == ""


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("generation_config.json", {"num_beams": 4, "do_sample": True}),
        ("generation_config.json", {"repetition_penalty": 1.2, "num_beams": 1}),
        ("generation_config.json", {"forced_eos_token_id": 9}),
        ("generation_config.json", {"num_return_sequences": 2}),
        ("generation_config.json", {"not_invented_yet": 0}),
        ("config.json", {"not_invented_yet": False}),
        ("config.json", {"pruned_heads": {"0": [1]}}),
        ("config.json", {"num_beams": 7}),
        ("config.json", {"forced_bos_token_id": 7}),
    ],
    ids=str,
)
def test_a_setting_that_is_not_followed_is_named(marian_folder, change_json, file, settings):
    change_json(marian_folder / file, **settings)
    assert re.findall(r"(\w+)=", warnings_of(tj.load, marian_folder)) == [next(iter(settings))]


@pytest.mark.parametrize(
    "settings",
    [
        {"stop_strings": ["."]},
        {"force_words_ids": [[7]]},
        {"guidance_scale": 2},
        {"epsilon_cutoff": 0.01, "do_sample": True, "num_beams": 1},
        {"suppress_tokens": [3]},
    ],
    ids=str,
)
def test_a_search_that_we_lack_is_refused(marian_folder, change_json, settings):
    change_json(marian_folder / "generation_config.json", **settings)
    with pytest.raises(tj.InputError, match=f"{next(iter(settings))}=.* remove it from generation_config.json"):
        tj.load(marian_folder)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_prefix_of_their_pipelines_is_the_source_prefix(marian_folder, change_json):
    expected = read_bundle(marian_folder).tokenizer.encode("The dog A cat.")
    change_json(marian_folder / "config.json", prefix="The dog ")
    assert read_bundle(marian_folder).tokenizer.encode("A cat.") == expected


SPACED = "The dog . A cat , it 's here ! Is n't he ' so ?"


@pytest.mark.parity
@pytest.mark.parametrize("name", ["marian", "t5", "bart"])
@pytest.mark.parametrize("cleans_up", [False, True])
def test_spaces_are_cleaned_up_as_in_transformers(saved_peer, change_json, tmp_path, name, cleans_up):
    import tokenizers
    import transformers

    folder, peer_tokenizer = tmp_path / name, saved_peer(name)[1]
    peer_tokenizer.save_pretrained(folder)
    if name != "bart":
        pieces = ["<pad>", "<unk>", "<s>", "</s>", *dict.fromkeys(f"▁{word}" for word in SPACED.split())]
        (folder / "vocab.json").write_text(json.dumps({piece: token for token, piece in enumerate(pieces)}))
    if name == "t5":
        unigram = tokenizers.SentencePieceUnigramTokenizer([(piece, -1.0) for piece in pieces])
        unigram.save(str(folder / "tokenizer.json"))
    change_json(folder / "tokenizer_config.json", clean_up_tokenization_spaces=cleans_up)
    ids = peer_tokenizer.encode(SPACED)[1:-1] if name == "bart" else list(range(4, len(pieces)))
    expected = type(peer_tokenizer).from_pretrained(folder).decode(ids)
    assert (expected != SPACED) == (cleans_up and name != "bart")

    tj.save(tmp_path / "ours", *tj.load(folder))
    ours = read_bundle(tmp_path / "ours")
    assert ours.tokenizer.decode(ids) == expected
    export_huggingface(ours, tmp_path / "back")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "back").decode(ids) == expected


def test_a_fine_tuned_model_keeps_the_spaces_of_its_targets(marian_folder, change_json, tiny_config):
    change_json(marian_folder / "tokenizer_config.json", clean_up_tokenization_spaces=True)
    config = validated(settings_of(tiny_config, {"training.init_from": marian_folder, "model": {}, "tokenizer": {}}))
    base, tuned = read_bundle(marian_folder).tokenizer, prepare_run(config)[0].bundle.tokenizer
    ids = base.encode_target("Ein Hund .")
    assert (base.decode(ids), tuned.decode(ids)) == ("Ein Hund.", "Ein Hund .")
    assert _ids_fingerprint(base) == _ids_fingerprint(tuned), "they can form an ensemble"


def test_settings_without_effect_are_not_named(marian_folder, change_json):
    change_json(marian_folder / "config.json", prefix=" ", pruned_heads={}, num_beams=4, top_k=50, _num_labels=3)
    change_json(marian_folder / "generation_config.json", epsilon_cutoff=0.01, use_cache=False, stop_strings=None)
    assert warnings_of(read_bundle, marian_folder) == ""


def test_limits_that_would_count_a_prompt_are_named():
    ids, settings = {"eos_id": 1, "start_id": 0}, {"max_length": 30, "no_repeat_ngram_size": 2, "min_new_tokens": 3}
    assert generation_settings.not_followed(settings, ids, True).keys() == {"max_length", "no_repeat_ngram_size"}
    assert not generation_settings.not_followed(settings, ids, False)


@pytest.mark.parity
@pytest.mark.parametrize(
    ("name", "key"),
    [("bart", "activation_dropout"), ("marian", "decoder_layerdrop"), ("t5", "dropout_rate"), ("gpt2", "embd_pdrop")],
)
def test_dropout_that_we_lack_is_named_only_where_training_may_follow(
    saved_peer, change_json, tmp_path, command, name, key
):
    saved_peer(name)
    change_json(tmp_path / name / "config.json", **{key: 0.25})
    assert warnings_of(tj.load, tmp_path / name) == ""
    assert f"{key}=0.25" in command("import", tmp_path / name, tmp_path / "ours").ok().err


def test_fine_tuning_names_dropout_that_we_lack(marian_folder, change_json, tiny_config, command):
    change_json(marian_folder / "config.json", activation_dropout=0.25)
    # The misfit ends the command before anything is compiled.
    result = command("train", tiny_config, f"training.init_from={marian_folder}", "model.d_ff=7")
    assert "activation_dropout=0.25" in result.err


@pytest.mark.parity
def test_t5_takes_its_activation_from_the_key_that_transformers_does(saved_peer, change_json, tmp_path):
    import transformers

    saved_peer("flan-t5")
    change_json(tmp_path / "flan-t5/config.json", feed_forward_proj="relu", dense_act_fn="silu")
    theirs, ours = (
        transformers.AutoConfig.from_pretrained(tmp_path / "flan-t5"),
        tj.load(tmp_path / "flan-t5")[0].config,
    )
    assert (ours.activation, ours.gated) == (theirs.dense_act_fn, theirs.is_gated_act) == ("silu", True)


CHANGES = {
    "beam_size": 7, "n_best": 2, "length_penalty": 1.5, "length_offset": 2.0, "exact_stopping": True, "min_length": 3,
    "max_length": 9, "repetition_penalty": 1.2, "no_repeat_ngram": 3, "temperature": 0.5, "top_k": 5, "top_p": 0.9,
    "seed": 1, "mbr": 4, "max_source_tokens": 20, "early_stopping": False, "renormalize": True, "force_end": True,
    "stop_ids": (5,),
    "score_forced": True,
}  # fmt: skip


# Those two are not for the search.
@pytest.mark.parametrize("option", sorted(vars(tj.DecodingOptions()).keys() - {"summarizes", "text_steps"}))
def test_every_decoding_default_comes_back_from_transformers_format_or_is_named(tmp_path, tokenizer, command, option):
    needs = {"seed": {"top_k": 5}, "score_forced": {"force_end": True}}.get(option, {})
    options = tj.DecodingOptions(**{"length_offset": 0, "score_forced": False, option: CHANGES[option]} | needs)
    tj.save(tmp_path / "ours", *random_model(src_vocab_size=400, tgt_vocab_size=400), tokenizer, options)
    said = command("export", tmp_path / "ours", tmp_path / "theirs", "--format", "huggingface").ok().err
    came_back = getattr(read_bundle(tmp_path / "theirs").decoding, option) == CHANGES[option]
    assert came_back != (f"{option}={CHANGES[option]}" in said)


def test_ctranslate2s_user_is_given_the_arguments_and_told_what_has_none(tokenizer):
    options = tj.DecodingOptions(no_repeat_ngram=3, max_length=9, exact_stopping=True)
    with pytest.warns(UserWarning, match="defaults length_offset=5.0, exact_stopping=True, so"):
        arguments = generation_settings.for_ctranslate2(options, tokenizer)
    assert arguments == "beam_size=4, length_penalty=0.6, max_decoding_length=9, no_repeat_ngram_size=3"
