"""One model for several directions. The third language is German with every word in capitals."""

import collections
import itertools
import json

import numpy as np
import pytest
import sacrebleu
from flax.traverse_util import flatten_dict

import transformer_jax as tj
from tests.commands import records, write_pairs
from transformer_jax.config.loading import settings_of, validated
from transformer_jax.data.batching.batches import Batcher
from transformer_jax.data.batching.encoded import EncodedCorpus, Sentences
from transformer_jax.data.synthetic import synthetic_pairs
from transformer_jax.training.setup import prepare_run

GERMAN = {"source": "train.en", "target": "train.de", "source_lang": "en", "target_lang": "de"}
LOUD = {"source": "loud.en", "target": "loud.de", "source_lang": "en", "target_lang": "loud"}


@pytest.fixture
def settings(tiny_config, tmp_path, pairs):
    write_pairs(tmp_path / "loud", [(source, target.upper()) for source, target in pairs[200:225]])
    return lambda **keys: settings_of(tiny_config, {key.replace("__", "."): value for key, value in keys.items()})


def prepared(settings):
    return prepare_run(validated(settings))[0]


def first_tokens(setup, count):
    """How often each piece opens a source."""
    actual = collections.Counter()
    for rows in itertools.islice(setup.task.batches(setup.bundle.tokenizer, 0), count):
        batch = rows.take(np.arange(rows.rows))
        opens = np.diff(batch.src_segments, prepend=0) > 0
        actual.update(setup.bundle.tokenizer.source_side.pieces(batch.src[opens]))
    return actual


@pytest.mark.parametrize(("temperature", "share"), [(None, 25 / 227), (2, 5 / (5 + 2 * 101**0.5)), (1000, 1 / 3)])
def test_directions_are_drawn_by_size_and_temperature(settings, tmp_path, temperature, share):
    train = [GERMAN | {"both_ways": True}, LOUD]
    setup = prepared(settings(data__train=train, data__sampling_temperature=temperature))
    tags = first_tokens(setup, 100)
    assert tags.keys() == {">>de<<", ">>en<<", ">>loud<<"}
    assert tags[">>loud<<"] / tags.total() == pytest.approx(share, abs=0.02)


def test_held_out_pairs_are_trained_on_in_neither_direction(settings, tmp_path):
    setup = prepared(settings(data__train=[GERMAN | {"both_ways": True}, LOUD], data__split__valid=30))
    corpora = setup.task.corpora
    assert list(corpora.valid) == ["en-de", "de-en", "en-loud"]
    assert list(corpora.valid["de-en"]) == [pair[::-1] for pair in corpora.valid["en-de"]]
    held, trained = (set(itertools.chain(*part)) for part in (corpora.valid.values(), corpora.train))
    assert held and not held & trained


def test_one_direction_needs_no_tag_and_languages_choose_the_columns(settings, tmp_path, pairs):
    (tmp_path / "pairs.tsv").write_text("de\ten\n" + "".join(f"{target}\t{source}\n" for source, target in pairs[:50]))
    setup = prepared(settings(data__train={"path": "pairs.tsv", "source_lang": "en", "target_lang": "de"}))
    assert setup.task.corpora.train[0].first == pairs[0]
    assert not any(piece.startswith(">>") for piece in first_tokens(setup, 2))
    assert setup.bundle.tokenizer.with_languages("eng", None).target_languages == ("de",)
    with pytest.raises(tj.InputError, match="no target language 'fr'; it has de"):
        setup.bundle.tokenizer.with_languages(None, "fr")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"data__train": [GERMAN, LOUD | {"target_lang": None}]}, "loud.en has no target_lang"),
        ({"data__train__both_ways": True}, "both_ways needs"),
        ({"data__train": [GERMAN, LOUD | {"weight": 2}], "data__sampling_temperature": 2}, "cannot be combined"),
        ({"data__valid": [GERMAN, GERMAN]}, "two sets .* en-de"),
        ({"tokenizer__shared": False, "model__share_embeddings": True}, "one for each side"),
        ({"tokenizer__shared": False, "tokenizer__path": "one.model"}, "two models"),
    ],
)
def test_what_is_unclear_is_refused(settings, keys, words):
    with pytest.raises(tj.InputError, match=words):
        prepared(settings(**keys))


def test_each_corpus_may_start_the_decoder_with_its_own_id():
    corpora = [EncodedCorpus(*[Sentences.from_lists([[token, 3]] * 5)] * 2) for token in (7, 8)]
    batcher = Batcher(corpora, 64, [17, 18])
    batch = batcher.build(*next(batcher.plan())[:2])
    real = batch.tgt_segments > 0
    assert set(zip(batch.tgt[real], batch.labels[real], strict=True)) == {(17, 7), (7, 3), (18, 8), (8, 3)}


@pytest.mark.slow
def test_a_model_learns_three_directions_with_a_vocabulary_for_each_side(settings, tmp_path, command):
    pairs = synthetic_pairs(1500)
    write_pairs(tmp_path / "train", pairs)
    write_pairs(tmp_path / "loud", [(source, target.upper()) for source, target in pairs])
    valid = {"source": "valid.en", "target": "valid.de"}
    config = settings(
        data__train=[GERMAN | {"both_ways": True}, LOUD],
        data__valid=[GERMAN | valid | {"both_ways": True}, LOUD | valid | {"name": "quiet"}],
        tokenizer={"vocab_size": 600, "shared": False},
        model__d_model=32,
        training__max_steps=200,
        training__batch_tokens=512,
        decoding__max_length=24,
    )
    run, scores = tmp_path / "run", tj.train(config).scores
    assert scores["valid_bleu"] == pytest.approx(
        np.mean([scores[f"valid_{n}_bleu"] for n in ("en-de", "de-en", "quiet")])
    )
    assert scores["valid_quiet_loss"] > scores["valid_en-de_loss"] + 1 and records(run, "valid_de-en_chrf")
    files = ["--source", tmp_path / "valid.de", "--reference", tmp_path / "valid.en", "--json", "-o", tmp_path / "out"]
    report = json.loads(command("evaluate", run, *files, "--source-lang", "deu", "--target-lang", "en").ok().out)
    outputs, references = ((tmp_path / name).read_text().splitlines() for name in ("out", "valid.en"))
    assert (
        scores["valid_de-en_bleu"]
        == report["bleu"]
        == pytest.approx(sacrebleu.corpus_bleu(outputs, [references]).score)
    )

    translator, sources = tj.Translator.load(run), [source for source, _ in pairs[:10]]
    targets = np.array(["de", "loud"] * 5)
    mixed = translator.translate(sources, source_lang="en", target_lang=targets)
    assert [text.isupper() for text in mixed] == list(targets == "loud")
    assert mixed[::2] == translator.translate(sources, source_lang="en", target_lang="de")[::2]
    with pytest.raises(tj.InputError, match="not trained on de to loud"):
        translator.translate(sources[:1], source_lang="de", target_lang="loud")
    with pytest.raises(tj.InputError, match="line 2: the model has no target language 'fr'"):
        translator.translate(sources[:2], source_lang="en", target_lang=["de", "fr"])
    command("translate", run, "--source-lang", "en").refused("--target-lang", "de, en, loud")
    command("attention", run, sources[0], "-o", tmp_path / "a.html", "--source-lang=en", "--target-lang=de").ok()
    assert "into de, en, loud" in command("check", run).ok().out
    command("train", run, "data.train.1.target_lang=other").refused("languages in data.train")
    assert "finished" in command("train", run).ok().err


@pytest.mark.slow
def test_a_model_trained_here_gains_characters_and_a_second_target_with_lora(
    settings, trained_run, pairs, tmp_path, command
):
    write_pairs(tmp_path / "loud", [(source, "猫" if "cat" in source.split() else "别的") for source, _ in pairs])
    config = settings(data__train=[GERMAN, LOUD], model={}, tokenizer={}, training__init_from=trained_run)
    with pytest.raises(tj.InputError, match=r"no tags .* tokenizer\.extend"):
        tj.train(config)
    config = settings_of(config, {"tokenizer.extend": True, "training.lora.rank": 2, "data.split.valid": 0})
    first, (_, old_weights, old) = prepare_run(validated(config))[1], tj.load(trained_run)
    run = tj.train(config)
    [cat], [new] = old.encode_plain(["cat"]), run.tokenizer.encode_plain(["猫"])
    old_table, start, table = (
        np.asarray(next(value for path, value in flatten_dict(params).items() if path[-1] == "embedding"))
        for params in (old_weights["params"], first, run.variables["params"])
    )
    assert cat[-1] in np.argsort(np.linalg.norm(old_table - start[new[-1]], axis=1))[:3]
    assert np.array_equal(table[: old.vocab_size], old_table) and not np.array_equal(table, start)
    assert run.tokenizer.with_languages(None, "de").encode(pairs[0][0])[1:] == old.encode(pairs[0][0])
    assert "no effect" not in command("train", tmp_path / "run", "training.max_steps=7").ok().err
    assert tj.train(config, overrides={"training.max_steps": 7}).step == 7
