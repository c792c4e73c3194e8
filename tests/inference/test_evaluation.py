import pytest
import sacrebleu
from sacrebleu.tokenizers import tokenizer_ja_mecab, tokenizer_spm

import transformer_jax as tj
from transformer_jax.inference.evaluation import evaluate, paired_p_values


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("reference", "name"),
    [
        ("我很喜欢这只小狗。", "zh"),
        ("请在 Visual Studio Code 的 Settings 中打开这个文件。", "zh"),
        ("私はこの小さな犬がとても好きです。", "char"),
        ("나는 이 작은 개를 아주 좋아합니다.", "char"),
        ("ฉันชอบสุนัขตัวเล็กตัวนี้มาก ขอบคุณครับ", "char"),
        ("ខ្ញុំចូលចិត្តឆ្កែតូចនេះណាស់", "char"),
        ("ይህን፡ትንሽ፡ውሻ፡በጣም፡እወዳለሁ።", "char"),
        ("Donaudampfschiff", "char"),
        ("Мне очень нравится эта маленькая собака на улице", "13a"),
        ("The word for a dog is 犬 in Japan and 개 in Korea", "13a"),
    ],
)
def test_the_tokenizer_suits_the_script(reference, name):
    report = evaluate([reference[:-1]], [reference])
    assert report["bleu"] == sacrebleu.corpus_bleu([reference[:-1]], [[reference]], tokenize=name).score > 80
    assert f"tok:{name}|" in report["bleu_signature"]


def test_a_tokenizer_that_is_asked_for_is_used_even_if_it_does_not_suit():
    with pytest.warns(UserWarning, match="does not split"):
        assert "tok:13a" in evaluate(["犬が走る。"], ["犬が走る。"], tokenize="13a")["bleu_signature"]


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
