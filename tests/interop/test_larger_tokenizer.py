"""A pretrained tokenizer with more ids than its model has embeddings."""

import pytest

import transformer_jax as tj

pytestmark = pytest.mark.parity


@pytest.fixture
def peer(saved_peer, tmp_path):
    """A BART of 400 rows, whose tokenizer has <mask> as id 400."""
    model, tokenizer = saved_peer("bart")
    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    tokenizer.backend_tokenizer.save(str(tmp_path / "bart" / "tokenizer.json"))
    assert tokenizer.mask_token_id == model.config.vocab_size
    return model, tokenizer


def test_the_model_translates_as_transformers_does_and_refuses_only_the_spare_token(peer, tmp_path):
    model, theirs = peer
    expected = model.generate(**theirs(["The dog sees a cat."], return_tensors="pt"), max_new_tokens=6)
    tj.save(tmp_path / "saved", *tj.load(tmp_path / "bart"))
    for folder in ("bart", "saved"):
        translator = tj.Translator.load(tmp_path / folder)
        with pytest.warns(UserWarning, match="length cap"):
            assert translator.search(["The dog sees a cat."], max_length=6, raw=True)[0].ids == expected[0, 1:].tolist()
        with pytest.raises(tj.InputError, match=r"line 2: the source has .<mask>., past the model.s vocabulary of 400"):
            translator.translate(["A dog.", "A <mask>."], raw=True)
        for target in ("Ein <mask>.", [5, 400]):
            with pytest.raises(tj.InputError, match="vocabulary of 400"):
                translator.score(["A dog."], [target])


def test_the_model_is_fine_tuned_unless_the_corpus_has_the_spare_token(peer, tmp_path, tiny_config, command):
    train = ("train", tiny_config, "model={}", "tokenizer={}", f"training.init_from={tmp_path / 'bart'}")
    command(*train, "training.max_steps=1").ok()
    assert tj.load(tmp_path / "run")[2].vocab_size == 400
    (tmp_path / "train.de").write_text("Ein <mask>.\n" * 101)
    command(*train, f"output_dir={tmp_path / 'other'}").refused("<mask>", "400")


def test_ordinary_pieces_without_embeddings_are_refused_at_load(peer, tmp_path):
    model, _ = peer
    model.resize_token_embeddings(399)
    model.save_pretrained(tmp_path / "bart")
    with pytest.raises(tj.InputError, match="401 ids, but the model's vocabulary only 399"):
        tj.load(tmp_path / "bart")
