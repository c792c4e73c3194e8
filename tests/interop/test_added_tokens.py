import json

import pytest

import transformer_jax as tj
from transformer_jax.data.tokenizers.spelling import check_spelling

pytestmark = pytest.mark.parity

TEXTS = ["[NAME] sees a cat.", "The dog sees [NAME], <x>[NAME]S and[NAME].", ">>de<< A <x> dog", "[NAM", ""]


@pytest.fixture
def extended(saved_peer, tmp_path):
    def build(name, rows):
        model, tokenizer = saved_peer(name)
        tokenizer.add_tokens(["[NAME]", "[NAME]S"])
        tokenizer.add_tokens(["<x>"], special_tokens=True)
        model.resize_token_embeddings(rows, mean_resizing=False)
        model.save_pretrained(tmp_path / name)
        return tokenizer, tmp_path / name

    return build


@pytest.mark.parametrize("only_the_older_files", [False, True])
def test_marians_added_tokens_are_those_of_transformers_after_saving_and_export_too(
    extended, only_the_older_files, tmp_path, command
):
    import transformers

    theirs, folder = extended("marian", 403)
    theirs.save_pretrained(tmp_path / "files")
    (folder / "added_tokens.json").write_bytes((tmp_path / "files/added_tokens.json").read_bytes())
    if only_the_older_files:
        (folder / "special_tokens_map.json").write_text(json.dumps({"additional_special_tokens": ["<x>"]}))
    else:
        (folder / "tokenizer_config.json").write_bytes((tmp_path / "files/tokenizer_config.json").read_bytes())
    expected = theirs(TEXTS)["input_ids"]
    assert transformers.MarianTokenizer.from_pretrained(folder)(TEXTS)["input_ids"] == expected
    command("import", folder, tmp_path / "saved").ok()
    command("export", tmp_path / "saved", tmp_path / "out", "--format", "huggingface").ok()
    for ours in (tj.load(path)[2] for path in (folder, tmp_path / "saved")):
        assert ours.encode_all(TEXTS) == expected and ours.encode("[NAME]") == [400, ours.eos_id]
        assert [*map(ours.decode, expected)] == theirs.batch_decode(expected, skip_special_tokens=True)
        assert not check_spelling(TEXTS[:2], ours, target=False).lost
    assert transformers.MarianTokenizer.from_pretrained(tmp_path / "out")(TEXTS)["input_ids"] == expected


def test_tokens_that_tokenizer_json_lacks_are_added_and_those_without_embeddings_are_refused(extended):
    theirs, folder = extended("t5", 402)
    listed = {token: added.__getstate__() for token, added in theirs.added_tokens_decoder.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": listed}))
    ours = tj.load(folder)[2]
    assert ours.encode("A [NAME]S, [NAME].") == theirs("A [NAME]S, [NAME].")["input_ids"]
    with pytest.raises(tj.InputError, match="<x>, whose id 402"):
        ours.encode("A <x>")
