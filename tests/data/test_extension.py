import functools

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

import transformer_jax as tj
from tests import tokenizer_kinds
from transformer_jax.data.synthetic import synthetic_pairs
from transformer_jax.data.tokenizers.extension import with_missing_pieces, with_tokens

OLD = [text for pair in synthetic_pairs(200) for text in pair]
NEW = ["Der Hund sieht el niño.", "我们看见小猫。", "我们 sehen año"] * 30 + ["稀有"]
KINDS = ["ours", "unigram", "bpe", "marian"]


@functools.cache
def old_and_new(kind):
    old = tokenizer_kinds.learn(kind, OLD, 150)
    return old, with_missing_pieces(old, NEW, NEW[:-1], 50, target=True)


@pytest.mark.parametrize("kind", KINDS)
def test_new_text_is_spelt_in_common_pieces_and_rare_characters(kind):
    old, new = old_and_new(kind)
    rows = new.encode_plain(NEW)
    assert [new.decode(ids) for ids in rows] == NEW
    assert len(rows[1]) <= 3 and new.pieces(rows[-1][-2:]) == ["稀", "有"]
    assert new.pieces(range(old.vocab_size)) == old.pieces(range(old.vocab_size))
    assert tj.Tokenizer.from_description(new.description(), new.files().get).encode_plain(NEW) == rows


@pytest.mark.parametrize("kind", KINDS)
@given(st.text(sorted(set("".join(OLD))), max_size=30))
def test_text_that_had_pieces_keeps_its_ids(kind, text):
    old, new = old_and_new(kind)
    assert new.encode_target(text) == old.encode_target(text)


def test_a_byte_level_tokenizer_lacks_nothing_and_wordpiece_is_refused():
    old, new = old_and_new("bytes")
    assert new is old
    with pytest.raises(tj.InputError, match="cannot add characters to this WordPiece"):
        old_and_new("wordpiece")


@pytest.mark.parametrize("kind", [*KINDS, "bytes"])
def test_a_reserved_token_is_one_piece(kind):
    old = old_and_new(kind)[0]
    new = with_tokens(old, ["[BR]"])
    [ids] = new.encode_plain(["Der[BR]Hund"])
    assert ids.count(old.vocab_size) == 1 and new.decode(ids).replace(" ", "") == "Der[BR]Hund"


def test_reserved_tokens_count_in_a_new_vocabulary_and_odd_ones_are_refused():
    tokenizer = tj.Tokenizer.train(OLD, 320, reserved=["<br>", "a,b", '"q'])
    assert tokenizer.vocab_size == 320 and tokenizer.decode(ids := tokenizer.encode('Der<br>a,b"q')) == 'Der<br>a,b"q'
    assert tokenizer.pieces(ids[-4:-1]) == ["<br>", "a,b", '"q']
    for token in ("a b", "", "</s>", ">>de<<"):
        with pytest.raises(tj.InputError, match="reserved"):
            tj.Tokenizer.train(OLD, 320, reserved=[token])


def test_a_sentencepiece_model_from_elsewhere_keeps_its_ids_and_gains_padding(tmp_path):
    with (tmp_path / "custom.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(OLD), model_writer=file, vocab_size=80, minloglevel=2
        )
    theirs, ours = sentencepiece.SentencePieceProcessor(str(tmp_path / "custom.model")), tj.Tokenizer.load(file.name)
    assert ours.encode_all(OLD) == theirs.encode(OLD, add_eos=True) and ours.pad_id == 80
    (tmp_path / "other").write_text("no model")
    with pytest.raises(tj.InputError, match="cannot read"):
        tj.Tokenizer.load(tmp_path / "other")
