import dataclasses
import json

import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests import formulas
from tests.models import VARIANTS, random_model
from transformer_jax.checkpoints.description import Bundle
from transformer_jax.interop.ctranslate2_export import export_ctranslate2
from transformer_jax.interop.families.t5 import BLOCKS as T5_BLOCKS
from transformer_jax.interop.huggingface_export import export_huggingface

SOURCE, TARGET = "The dog sees a small cat again.", "Der Hund sieht wieder eine kleine Katze."
MODELS = VARIANTS | {
    "paper": {"num_kv_heads": 2},
    "shared": {"share_embeddings": True, "tie_output": True, "padding_idx": 0, "output_bias": False},
    "pre_norm": {"pre_norm": True},
    "bart": {"positions": "learned", "embedding_norm": True, "activation": "gelu"},
    "t5": T5_BLOCKS | {"tie_output": True, "scale_output": True},
    "gated_t5": T5_BLOCKS | {"gated": True, "activation": "gelu_tanh", "d_head": 6},
}


@pytest.fixture
def export(tmp_path, tokenizer, command):
    """Exports a random model; returns the command's result and the formula's log-probabilities of the target."""

    def run(name, format, *flags):
        model, variables = random_model(**MODELS[name] | {"src_vocab_size": 400, "tgt_vocab_size": 400})
        tj.save(tmp_path / "ours", model, variables, tokenizer)
        labels = tokenizer.encode_target(TARGET)
        logits = formulas.transformer(
            model.config, variables["params"], tokenizer.encode(SOURCE), [tokenizer.start_id, *labels[:-1]]
        )
        result = command("export", tmp_path / "ours", tmp_path / "theirs", "--format", format, *flags)
        return result, np.log(formulas.softmax(logits))[range(len(labels)), labels]

    return run


@pytest.mark.parity
@pytest.mark.parametrize("name", ["paper", "shared", "pre_norm_tied", "bart", "t5", "gated_t5", "relative", "rotary"])
def test_ctranslate2_gives_the_formulas_scores_from_plain_pieces(export, tmp_path, name):
    import ctranslate2
    import sentencepiece

    result, expected = export(name, "ctranslate2")
    result.ok()
    [pieces_file] = (tmp_path / "theirs").glob("*.model")
    source, target = sentencepiece.SentencePieceProcessor(str(pieces_file)).encode([SOURCE, TARGET], out_type=str)
    [scored] = ctranslate2.Translator(str(tmp_path / "theirs")).score_batch([source], [target])
    np.testing.assert_allclose(scored.log_probs, expected, atol=2e-4)


@pytest.mark.parity
@pytest.mark.parametrize("name", ["paper", "t5"])
def test_an_int8_export_is_what_ctranslate2_makes_of_the_float_one(export, tmp_path, tokenizer, command, name):
    import ctranslate2

    result, expected = export(name, "ctranslate2", "--quantization", "int8")
    result.ok()
    command("export", tmp_path / "ours", tmp_path / "float", "--format", "ctranslate2").ok()
    source, target = (tokenizer.pieces(ids) for ids in tokenizer.encode_plain([SOURCE, TARGET]))

    def scores(folder, **options):
        return ctranslate2.Translator(str(tmp_path / folder), **options).score_batch([source], [target])[0].log_probs

    assert ctranslate2.Translator(str(tmp_path / "theirs")).compute_type.startswith("int8")
    np.testing.assert_allclose(scores("float"), expected, atol=2e-4)
    np.testing.assert_allclose(scores("theirs"), scores("float", compute_type="int8"), atol=1e-4)


def test_only_ctranslate2_is_quantized(tmp_path, command):
    result = command("export", "any", tmp_path / "theirs", "--format", "huggingface", "--quantization", "int8")
    result.refused("--quantization needs --format ctranslate2")


@pytest.mark.parity
@pytest.mark.filterwarnings("ignore:.*sacremoses")
@pytest.mark.parametrize("name", ["paper", "shared", "pre_norm", "bart", "t5", "gated_t5"])
def test_transformers_gives_the_formulas_scores_and_the_folder_imports_again(export, tmp_path, tokenizer, name):
    import transformers

    result, expected = export(name, "huggingface")
    result.ok()
    peer, loading = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "theirs", output_loading_info=True)
    assert not any(loading.values()), loading
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "theirs")(
        [SOURCE], text_target=[TARGET], return_tensors="pt"
    )
    log_probs = peer(**inputs).logits[0].log_softmax(-1).detach().numpy()
    np.testing.assert_allclose(log_probs[range(len(expected)), inputs.labels[0]], expected, atol=2e-4)

    model, variables, _ = tj.load(tmp_path / "theirs")
    logits = formulas.transformer(
        model.config, jax.device_get(variables["params"]), tokenizer.encode(SOURCE), [tokenizer.start_id]
    )
    np.testing.assert_allclose(np.log(formulas.softmax(logits))[0], log_probs[0], atol=2e-4)


@pytest.mark.parity
@pytest.mark.filterwarnings("ignore:.*sacremoses")
def test_a_trained_models_greedy_text_is_the_same_in_both(trained_run, translator, pairs, tmp_path, command):
    import ctranslate2
    import transformers

    sources = [source for source, _ in pairs[:40]]
    expected = translator.translate(sources, raw=True, beam_size=1, batch_size=7)
    for format in ("huggingface", "ctranslate2"):
        command("export", trained_run, tmp_path / format, "--format", format).ok()
    pieces = transformers.AutoTokenizer.from_pretrained(tmp_path / "huggingface")
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "huggingface")
    outputs = peer.generate(**pieces(sources, padding=True, return_tensors="pt"), num_beams=1)
    assert pieces.batch_decode(outputs, skip_special_tokens=True) == expected
    actual = ctranslate2.Translator(str(tmp_path / "ctranslate2")).translate_batch(
        [*map(pieces.tokenize, sources)], beam_size=1
    )
    assert [pieces.convert_tokens_to_string(one.hypotheses[0]) for one in actual] == expected


@pytest.mark.parametrize(
    ("name", "format", "option"),
    [
        ("experts", "ctranslate2", "model.num_experts=5"),
        ("learned", "ctranslate2", "model.final_norm=True"),
        ("learned", "huggingface", "model.final_norm=True"),
        ("rotary", "huggingface", "model.sandwich_norm=False"),
        ("relative", "huggingface", "model.scale_embeddings=True"),
    ],
)
def test_a_model_that_the_format_cannot_express_is_refused_by_its_option(export, tmp_path, name, format, option):
    export(name, format)[0].refused(option)
    assert not (tmp_path / "theirs").exists()


@pytest.mark.parametrize("write", [export_huggingface, export_ctranslate2])
def test_an_option_that_no_export_knows_is_refused_unless_at_its_default(tmp_path, tokenizer, write):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class LaterConfig(tj.TransformerConfig):
        mixer: str = "usual"

    model, variables = random_model(src_vocab_size=400, tgt_vocab_size=400)
    changed = tj.Transformer(LaterConfig(**vars(model.config), mixer="mine"))
    with pytest.raises(tj.InputError, match=r"cannot express model.mixer=mine \(it needs usual\);"):
        write(Bundle(changed, variables, tokenizer), tmp_path / "new" / "theirs")
    assert not (tmp_path / "new").exists()


def test_options_without_effect_do_not_stand_in_the_way(tmp_path, tokenizer):
    ignored = {"token_dropout": 0.1, "final_norm": False, "d_head": 4, "rotary_base": 7.0, "experts_per_token": 1}
    model, variables = random_model(src_vocab_size=400, tgt_vocab_size=400, **ignored)
    export_huggingface(Bundle(model, variables, tokenizer), tmp_path / "theirs")
    assert json.loads((tmp_path / "theirs/config.json").read_text())["model_type"] == "marian"


@pytest.mark.parametrize("write", [export_huggingface, export_ctranslate2])
@pytest.mark.parametrize("base", [tj.Transformer, tj.LanguageModel, tj.Gpt2, tj.Bert, tj.Vit])
def test_a_subclass_is_refused_by_name(tmp_path, tokenizer, write, base):
    class Mine(base):
        pass

    with pytest.raises(tj.InputError, match="a Mine;"):
        write(Bundle(Mine(tj.TransformerConfig()), {"params": {}}, tokenizer), tmp_path / "theirs")
    assert not (tmp_path / "theirs").exists()
