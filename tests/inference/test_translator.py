import random
import warnings

import jax
import numpy as np
import pytest
import sacrebleu

import transformer_jax as tj
from tests import formulas
from tests.models import random_model
from transformer_jax.data.synthetic import synthetic_pairs
from transformer_jax.inference.translator import StaticShapeTranslator

SOURCES, REFERENCES = map(list, zip(*synthetic_pairs(50, seed=5), strict=True))
GLOSSARY = {"Dog": "Köter", "small cat": "Mieze Katze", "cat": "Tier"}
CONTROLS = [{}, {"beam_size": 1}, {"temperature": 1.5, "top_k": 9, "seed": 3}, {"glossary": GLOSSARY}]


def biased(tokenizer, token, size=None):
    """A translator whose likeliest token is always `token`."""
    size = size or tokenizer.vocab_size + 5
    model, variables = random_model(src_vocab_size=size, tgt_vocab_size=size, num_decoder_layers=1, max_len=100)
    variables["params"]["output"]["bias"][token] = 30
    return tj.Translator(model, variables, tokenizer, tj.DecodingOptions(beam_size=1))


@pytest.mark.parametrize("options", CONTROLS, ids=str)
def test_batching_and_order_change_nothing_and_scores_are_those_of_forced_scoring(translator, options):
    together = translator.search(SOURCES, batch_size=7, **options)
    texts, order = [translation.text for translation in together], random.Random(0).sample(range(50), 50)
    assert [translator.translate([source], first_line=n, **options)[0] for n, source in enumerate(SOURCES, 1)] == texts
    if "seed" not in options:  # A sample follows its line's number.
        assert translator.translate([SOURCES[i] for i in order], batch_size=7, **options) == [texts[i] for i in order]
    for result, forced in zip(together, translator.score(SOURCES, [result.ids for result in together]), strict=True):
        assert result.token_scores == pytest.approx(forced.token_scores, abs=1e-4)
        assert result.log_probability == pytest.approx(forced.score, abs=1e-3)


def test_forced_scores_are_the_formulas_and_an_ensemble_averages_probabilities(trained_run):
    members = [tj.load(trained_run, step=step) for step in (80, 240)]
    tokenizer = members[0][2]
    src, labels = tokenizer.encode(SOURCES[0]), tokenizer.encode_target(REFERENCES[1])
    tgt = [tokenizer.start_id, *labels[:-1]]
    each = [
        formulas.softmax(formulas.transformer(m.config, jax.device_get(v["params"]), src, tgt)) for m, v, _ in members
    ]
    ensemble = tj.Translator.ensemble([tj.Translator(*member) for member in members])
    expected = np.log(np.mean(each, axis=0)[range(len(labels)), labels])
    assert ensemble.score(SOURCES[:1], REFERENCES[1:2])[0].token_scores == pytest.approx(expected, abs=1e-4)
    [result] = ensemble.search(SOURCES[:1])
    assert result.token_scores == pytest.approx(ensemble.score(SOURCES[:1], [result.ids])[0].token_scores, abs=1e-4)


def test_an_ensemble_of_different_vocabularies_is_refused(translator, tokenizer):
    with pytest.raises(tj.InputError, match="one vocabulary"):
        tj.Translator.ensemble([translator, biased(tokenizer, 5)])


def test_n_best_is_sorted_and_distinct_and_mbr_picks_the_consensus(translator):
    [result] = translator.n_best(SOURCES[:1], 4)
    assert len({tuple(one.ids) for one in result}) == 4 and result[0].ids == translator.search(SOURCES[:1])[0].ids
    for one in result:
        assert one.score == pytest.approx(one.log_probability / ((5 + len(one.ids)) / 6) ** 0.6, abs=1e-4)
    assert [one.score for one in result] == sorted((one.score for one in result), reverse=True)
    texts = [one.text for one in result]
    gains = {text: np.mean([sacrebleu.sentence_chrf(text, [other]).score for other in texts]) for text in texts}
    [chosen] = translator.search(SOURCES[:1], mbr=4)
    assert (chosen.text, chosen.score) == (max(gains, key=gains.get), pytest.approx(max(gains.values())))


def test_the_seed_and_the_line_change_samples(translator):
    options = CONTROLS[2]
    assert len(set(translator.translate(SOURCES[:1] * 50, batch_size=7, **options))) > 25
    assert translator.translate(SOURCES, batch_size=7, **options) != translator.translate(
        SOURCES, batch_size=7, **options | {"seed": 4}
    )


def test_prefixes_start_outputs_and_glossary_terms_follow_whole_source_words(translator):
    outputs = translator.translate(SOURCES[:3], prefixes=["Übermorgen sieht", "", "Ein"], batch_size=7)
    assert outputs[0].startswith("Übermorgen sieht") and outputs[2].startswith("Ein")
    assert outputs[1] == translator.translate(SOURCES[1:2])[0]
    sources = ["The DOG sees a small cat.", "A cat hears the man.", "The dogged man sees a goat."]
    both, one, none = translator.translate(sources, glossary=GLOSSARY, batch_size=7)
    assert "Köter" in both and "Mieze Katze" in both and "Tier" not in both and "Tier" in one
    assert [none] == translator.translate(sources[2:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"glossary": GLOSSARY, "top_k": 3}, "glossary cannot be combined with sampling"),
        ({"glossary": GLOSSARY, "beam_size": 1}, "glossary cannot be combined with beam_size 1"),
        ({"glossary": GLOSSARY, "no_repeat_ngram": 2}, "glossary cannot be combined with no_repeat_ngram"),
        ({"prefixes": ["a", "b"]}, "1 sentences but 2 prefixes"),
        ({"prefixes": ["ein Hund " * 5], "max_length": 4}, "line 1: its prefix"),
        ({"n_best": 2}, "call n_best"),
        ({"batch_size": 0}, "batch_size"),
    ],
)
def test_options_that_do_not_go_together_are_refused(translator, options, message):
    with pytest.raises(tj.InputError, match=message):
        translator.translate(["A dog."], **options)


def test_no_sentences_blank_sentences_and_one_string(translator):
    assert translator.translate([]) == [] and translator.translate(iter(["", " \t"])) == ["", " \t"]
    assert translator.translate(["", " \t"], raw=True) == ["", ""]
    with pytest.raises(tj.InputError, match="one string"):
        translator.translate("one string")


def test_the_length_limit_follows_each_source_and_is_flagged_and_counted(tokenizer):
    sources = ["A dog.", "", "The man sees a cat. " * 9]
    with pytest.warns(UserWarning, match=r"2 of 3 translations hit the length cap \(lines 1, 3\)"):
        result = biased(tokenizer, 300).search(sources, batch_size=1, raw=True)
    assert [len(one.ids) for one in result] == [len(tokenizer.encode(sources[0])) * 3 // 2 + 50, 0, 100]
    assert [one.hit_cap for one in result] == [True, False, True]


@pytest.mark.parametrize("piece", ["<0x0A>", "<0x0D>", "<0xC3>", "<pad>", "<unk>", "</s>", None])
def test_whatever_a_model_prefers_its_output_is_one_valid_line_of_real_tokens(tokenizer, piece):
    pieces = tokenizer.pieces(range(tokenizer.vocab_size))
    translator = biased(tokenizer, pieces.index(piece) if piece else len(pieces))
    with warnings.catch_warnings(action="ignore"):
        [result] = translator.search(["A dog."], max_length=6, raw=True)
        assert not set(translator.translate(["A dog."], max_length=6)[0]) & set("\r\n")
    assert not set(result.text.encode()) & set(b"\r\n") and result.ids[0] != tokenizer.eos_id
    assert max(result.ids) < tokenizer.vocab_size and not set(result.ids) & set(tokenizer.unused_ids)


def test_a_tokenizer_larger_than_the_model_and_a_model_of_nans_are_refused(tokenizer):
    with pytest.raises(tj.InputError, match="400 ids"):
        tj.Translator(*random_model(), tokenizer)
    model, variables = random_model(src_vocab_size=tokenizer.vocab_size, tgt_vocab_size=tokenizer.vocab_size)
    broken = tj.Translator(model, jax.tree.map(lambda weight: weight * np.nan, variables), tokenizer)
    with pytest.raises(tj.InputError, match="NaN"):
        broken.translate(["A dog."], max_length=6)


@pytest.mark.parametrize("axes", [{"data": 4}, {"fsdp": 2, "tensor": 2}], ids=str)
def test_a_mesh_translates_thirteen_sentences_in_order(trained_run, translator, use_devices, axes):
    use_devices(4)
    on_mesh = StaticShapeTranslator.load(trained_run, mesh=tj.make_mesh(**axes))
    assert on_mesh.translate(SOURCES[:13], batch_size=8) == translator.translate(SOURCES[:13], batch_size=7)


@pytest.mark.slow
def test_bfloat16_translates_nearly_as_float32_does_from_half_the_memory(trained_run, translator, pairs):
    sources, half = [source for source, _ in pairs[:20]], tj.Translator.load(trained_run, precision="bfloat16")
    result = half.search(sources)
    assert sum(output.text == text for output, text in zip(result, translator.translate(sources), strict=True)) >= 16
    exact = translator.score(sources, [output.ids for output in result])
    assert 0 < max(abs(a.log_probability - b.log_probability) for a, b in zip(result, exact, strict=True)) < 0.3
    assert {leaf.dtype.name for leaf in jax.tree.leaves(half._weights.variables()) if leaf.ndim == 2} == {"bfloat16"}
    with pytest.raises(tj.InputError, match="precision must be one of"):
        tj.Translator.load(trained_run, precision="float8")
