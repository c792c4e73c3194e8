import json
import shutil
from pathlib import Path

import pytest
import safetensors.numpy

import transformer_jax as tj
from tests import damage
from tests.commands import assert_trees_equal
from tests.models import random_model

RELEASED = Path(__file__).parents[1] / "released/format-1/run"


@pytest.fixture
def folder(tmp_path, tokenizer):
    sizes = dict.fromkeys(("src_vocab_size", "tgt_vocab_size"), tokenizer.vocab_size)
    tj.save(tmp_path / "model", *random_model(**sizes), tokenizer)
    return tmp_path / "model"


def edit(folder, section, **values):
    description = json.loads((folder / "config.json").read_text())
    description[section] |= values
    (folder / "config.json").write_text(json.dumps(description, indent=4, sort_keys=True))


@pytest.mark.parametrize("corrupt", [damage.zero, damage.change_bytes])
def test_changed_weights_are_refused_by_every_way_of_loading(folder, tmp_path, command, tiny_config, corrupt):
    for place in (folder, shutil.copytree(RELEASED / "model", tmp_path / "released")):
        corrupt(place / "model.safetensors")
        with pytest.raises(tj.InputError, match=r"model\.safetensors is damaged"):
            tj.load(place)
        for arguments in (
            ["translate", place],
            ["import", place, tmp_path / "copy"],
            ["export", place, tmp_path / "copy", "--format", "huggingface"],
            ["train", tiny_config, f"training.init_from={place}"],
        ):
            command(*arguments).refused(place / "model.safetensors", "damaged", "copy it again")
    assert not (tmp_path / "copy").exists()


def test_a_changed_header_is_refused_or_changes_nothing(folder):
    intact, expected = (folder / "model.safetensors").read_bytes(), tj.load(folder)
    for place in range(0, int.from_bytes(intact[:8], "little"), 151):
        (folder / "model.safetensors").write_bytes(intact[:place] + bytes([intact[place] ^ 1]) + intact[place + 1 :])
        try:
            model, variables, _ = tj.load(folder)
        except tj.InputError as error:
            assert "model.safetensors" in str(error)
        else:
            assert model == expected[0]
            assert_trees_equal(variables, expected[1])


@pytest.mark.parametrize("change", [{"num_heads": 2}, {"activation": "gelu"}, {"scale_embeddings": False}])
def test_a_config_that_fits_the_shapes_but_is_not_the_saved_one_is_refused(folder, command, change):
    edit(folder, "model", **change)
    command("translate", folder).refused("config.json", f"model.{next(iter(change))}", "undo")


def test_a_save_that_was_killed_between_its_files_is_refused(folder, tmp_path):
    model, variables, tokenizer = tj.load(folder)
    tj.save(tmp_path / "next", tj.Transformer(tj.TransformerConfig(**vars(model.config) | {"num_heads": 2})), variables)
    shutil.copy(tmp_path / "next/config.json", folder)
    with pytest.raises(tj.InputError, match=r"model\.num_heads 2, but model\.safetensors was saved with 4"):
        tj.load(folder)
    tj.save(folder, model, variables, tokenizer)
    assert tj.load(folder)[0] == model


def test_entries_that_do_not_affect_the_weights_may_be_edited_by_hand(folder):
    edit(folder, "decoding", beam_size=7)
    edit(folder, "model", max_len=99, dropout=0.3)
    edit(folder, "tokenizer", source_prefix="say:")
    model, _, tokenizer = tj.load(folder)
    assert (model.config.max_len, tokenizer.source_prefix, tokenizer.decoding.beam_size) == (99, "say:", 7)


def test_weights_that_another_tool_wrote_load_and_are_said_to_lack_a_checksum(folder, command):
    safetensors.numpy.save_file(safetensors.numpy.load_file(folder / "model.safetensors"), folder / "model.safetensors")
    assert "no checksum is stored" in command("check", folder).ok().out


@pytest.mark.parametrize("corrupt", [damage.remove, damage.cut])
def test_a_folder_without_its_config_is_refused_and_can_be_saved_to_again(folder, command, corrupt):
    saved = tj.load(folder)
    corrupt(folder / "config.json")
    command("translate", folder).refused("config.json")
    tj.save(folder, *saved)
    assert_trees_equal(tj.load(folder)[1], saved[1])
