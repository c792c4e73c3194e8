import pytest
import sacrebleu
from sacrebleu.tokenizers import tokenizer_ja_mecab, tokenizer_spm

import transformer_jax as tj
from transformer_jax.inference.evaluation import evaluate, paired_p_values


def test_chinese_is_scored_by_characters_and_unspaced_text_warns_otherwise():
    outputs, references = ["我喜欢这只小狗。"], ["我很喜欢这只小狗。"]
    report = evaluate(outputs, references)
    assert report["bleu"] == sacrebleu.corpus_bleu(outputs, [references], tokenize="zh").score > 50
    assert "tok:zh" in report["bleu_signature"]
    with pytest.warns(UserWarning, match="few spaces"):
        evaluate(outputs, references, tokenize="13a")


def test_a_tokenizer_that_needs_an_extra_names_it(monkeypatch):
    monkeypatch.setattr(tokenizer_ja_mecab, "MeCab", None)
    with pytest.raises(tj.InputError, match=r"sacrebleu\[ja\]"):
        evaluate(["犬が走る。"], ["犬が走る。"], tokenize="ja-mecab")


def test_spbleu_takes_the_pieces_of_its_model(tokenizer, pairs, tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/flores200sacrebleuspm").write_bytes(tokenizer.files()["tokenizer.model"])
    monkeypatch.setattr(tokenizer_spm, "SACREBLEU_DIR", str(tmp_path))
    monkeypatch.setattr(tokenizer_spm, "download_file", None)
    outputs, references = ([pair[1] for pair in part] for part in (pairs[:20], [*pairs[:10], *pairs[30:40]]))
    report = evaluate(outputs, references, tokenize="flores200")
    assert report["bleu"] == sacrebleu.corpus_bleu(outputs, [references], tokenize="flores200").score
    assert "tok:flores200" in report["bleu_signature"]


def test_intervals_and_the_paired_test_tell_real_differences_from_none(pairs):
    references = [target for _, target in pairs[:100]]
    good, alike, bad = (
        [r if index % n != k else "nichts" for index, r in enumerate(references)] for n, k in ((5, 0), (5, 1), (2, 0))
    )
    assert 2 < evaluate(good, references, confidence=True)["bleu_interval"] < 20
    assert max(paired_p_values(good, bad, references).values()) < 0.01
    assert min(paired_p_values(good, alike, references).values()) > 0.3
    assert paired_p_values(good, good, references) == {"bleu_p_value": 1, "chrf_p_value": 1}
