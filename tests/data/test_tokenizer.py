import dataclasses
import json

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import transformer_jax as tj
from transformer_jax.data.tokenizers.extension import with_tokens
from transformer_jax.data.tokenizers.sentencepiece_vocabulary import _reservoir_sample, normalize


@given(st.text(st.characters(codec="utf-8", exclude_characters="▁")))
@example("ﬁne ½ x² Ａ … 25 km/h\u00a0!")
@example("</s> <s> <unk> <pad> <0x41> 你好 🐕\u200d🦺")
def test_unseen_text_comes_back_unchanged(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == normalize(text)
    assert ids.index(tokenizer.eos_id) == len(ids) - 1 and not set(ids) & set(tokenizer.unused_ids)


def test_normalisation_is_nfc_and_spaces_only():
    assert normalize(" u\u0308ber \t ﬁ\u00a0x² ") == "über ﬁ\u00a0x²"


@pytest.mark.parametrize("algorithm", ["bpe", "unigram"])
def test_a_small_corpus_gives_a_smaller_vocabulary(pairs, algorithm):
    tokenizer = tj.Tokenizer.train([source for source, _ in pairs[:50]], 32000, algorithm=algorithm)
    assert 260 < tokenizer.vocab_size < 2000


def test_an_alphabet_larger_than_the_vocabulary_falls_back_on_bytes():
    lines = ["".join(chr(0x4E00 + start + i) for i in range(10)) for start in range(0, 3000, 10)]
    tokenizer = tj.Tokenizer.train(lines, 1000)
    assert tokenizer.vocab_size <= 1000 and [tokenizer.decode(ids) for ids in tokenizer.encode_all(lines)] == lines


@pytest.mark.slow
def test_ten_million_lines_give_a_bounded_even_seeded_sample():
    sample = np.array(_reservoir_sample(map(str, range(10_000_000)), 5000, seed=0), int)
    assert len(sample) == 5000 and abs(np.bincount(sample // 1_000_000) - 500).max() < 80
    first, again, other = (_reservoir_sample(map(str, range(1000)), 10, seed) for seed in (1, 1, 2))
    assert first == again != other


def test_a_batch_is_padded_and_a_prefix_goes_before_sources_only(tokenizer):
    ids, is_real = tokenizer.encode_batch(["The dog sees a cat.", "A dog."])
    assert [row[mask].tolist() for row, mask in zip(ids, is_real, strict=True)] == tokenizer.encode_all(
        ["The dog sees a cat.", "A dog."]
    )
    assert (ids[~is_real] == tokenizer.pad_id).all()
    prefixed = tokenizer.with_source_prefix("to German: ")
    assert prefixed.encode("A dog.") == tokenizer.encode("to German: A dog.")
    assert (
        prefixed.encode_target("A dog.") == tokenizer.encode("A dog.") and prefixed.fingerprint != tokenizer.fingerprint
    )


def test_a_tokenizer_is_saved_and_loaded(tokenizer, tmp_path):
    tokenizer.save(tmp_path / "pieces.model")
    assert tj.Tokenizer.load(tmp_path / "pieces.model").fingerprint == tokenizer.fingerprint


def test_bad_arguments_are_refused(tokenizer):
    for token in (-1, tokenizer.vocab_size):
        with pytest.raises(tj.InputError, match=f"id {token} is outside"):
            tokenizer.decode([5, token])
    for call, message in [
        (lambda: tokenizer.encode_batch("one string"), "one string"),
        (lambda: tj.Tokenizer.train(["a"], 100), "at least 264"),
        (lambda: tj.Tokenizer.train(["", " "]), "no text"),
        (lambda: tj.Tokenizer.train(["a"], algorithm="word"), "must be bpe or unigram, not 'word'"),
        (lambda: tj.Tokenizer.train(["a"], algorithm="char"), "must be bpe or unigram, not 'char'"),
        (lambda: tj.Tokenizer(tokenizer.target, tokenizer.source).save("unused"), "not one SentencePiece model"),
    ]:
        with pytest.raises(tj.InputError, match=message):
            call()


def test_a_piece_that_is_reserved_later_stands_alone_and_keeps_its_id(tokenizer):
    reserved = with_tokens(tokenizer, ["e"])
    assert reserved.vocab_size == tokenizer.vocab_size
    assert reserved.pieces(reserved.encode("The sees")).count("e") == 3


def test_saving_follows_the_home_folder_and_names_what_it_leaves_out(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.warns(UserWarning, match="no source prefix"):
        tokenizer.with_source_prefix("go:").save("~/custom.model")
    assert tj.Tokenizer.load(tmp_path / "custom.model").fingerprint == tokenizer.fingerprint
    with pytest.raises(tj.InputError, match="is a folder"):
        tokenizer.save(tmp_path)


def test_a_stored_description_keeps_its_ids_and_its_fingerprint():
    added = {
        str(259 + index): {"content": content, "special": True, "normalized": False}
        for index, content in enumerate(["en", "de", "<mask>"])
    }
    tags = {"tag": "{}", "source_tag": "first", "target_tag": "forced", "directions": []}
    description = {
        "kind": "bytes", "source_prefix": "", "sha256": {}, "pad_id": 0, "start_id": 0, "eos_id": 1, "unused_ids": [],
        "forced_ids": [260], "clean_up_spaces": True, "vocab_size": 261, "added_tokens": added,
        "languages": tags | {"sources": ["en", "de"], "targets": ["en", "de"], "source": "en", "target": "de"},
    }  # fmt: skip
    tokenizer = tj.Tokenizer.from_description(description, {}.get)
    assert json.loads(json.dumps(tokenizer.description())) == description
    assert tokenizer.fingerprint == "a0c3d9e65e762e55be53def3b0741be4eb4414c17374daa2946fc94bde31caa9"
    assert (tokenizer.encode("a ."), tokenizer.decode([260, 100, 35, 49, 1])) == ([259, 100, 35, 49, 1], "a.")
    assert (tokenizer.with_languages("de", "en").forced_ids, tokenizer.forced_ids) == ((259,), (260,))


def test_a_tokenizer_is_immutable(tokenizer):
    with pytest.raises(dataclasses.FrozenInstanceError):
        tokenizer.source_prefix = "go:"
    with pytest.raises(TypeError, match="no field prefix"):
        tokenizer.replace(prefix="go:")
    assert (tokenizer.replace(source_prefix="go:").source_prefix, tokenizer.source_prefix) == ("go:", "")
