"""Language models, BERT and ViT in transformers."""

import io

import jax
import numpy as np
import pytest
import sentencepiece

import transformer_jax as tj
from tests.commands import assert_trees_equal
from tests.models import SIZES, random_ids, random_variables, random_vectors

TIED = {"pre_norm": True, "tie_output": True, "output_bias": False, "share_embeddings": True}
LLAMA = TIED | {"positions": "rotary", "norm": "rms", "gated": True, "activation": "silu", "use_bias": False}
GPT2 = TIED | {"positions": "learned", "activation": "gelu_tanh"}
ODD = {"num_kv_heads": 2, "scale_output": True, "padding_idx": 5, "norm_epsilon": 0.1, "activation": "relu"}
PROMPTS = ["The dog sees a small cat.", "A man"]
TEXTS = [
    *PROMPTS, "", " ", "  two  spaces\tand a tab \n", "line\nbreak\r\n here", "e\u0301 \ufb01 \u00a0猫 🦩",
    "\x1cends\x85", "a <s> b</s><pad> <0x41>", "▁marks▁ ▁", "<tag> in<tag><tag>side", "eeeee ... 1111",
]  # fmt: skip
IDS, MASK = random_ids(2, 24), np.arange(24) < np.array([[24], [9]])


def random_module(kind, options, **attributes):
    sizes = SIZES | {"src_vocab_size": 410, "tgt_vocab_size": 410}
    model = kind(tj.TransformerConfig(**sizes | options), **attributes)
    return model, random_variables(model, *model.example_inputs())


@pytest.fixture
def export(tmp_path, command):
    def run(model, variables, tokenizer=None, format="huggingface"):
        tj.save(tmp_path / "ours", model, variables, tokenizer, tj.DecodingOptions(beam_size=1, max_length=8))
        return command("export", tmp_path / "ours", tmp_path / "theirs", "--format", format)

    return run


@pytest.fixture
def load_peer(tmp_path):
    import transformers

    def load(kind, **options):
        folder = tmp_path / "theirs"
        peer, loading = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True, **options)
        assert not any(loading.values()), loading
        has_tokenizer = (folder / "tokenizer.json").exists()
        return peer, transformers.AutoTokenizer.from_pretrained(folder) if has_tokenizer else None

    return load


def tensor(array):
    import torch

    return torch.tensor(array)


def assert_agree(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), atol=1e-4)


def greedy(apply, variables, tokenizer, prompt, count=8):
    """By whole passes, with no cache."""
    row = np.zeros((1, 32), np.int32)
    row[0, : len(prompt)] = prompt
    for end in range(len(prompt), len(prompt) + count):
        logits = np.array(apply(variables, row))[0, end - 1, : tokenizer.vocab_size]
        logits[[*tokenizer.unused_ids, *[tokenizer.eos_id] * (end == len(prompt))]] = -np.inf
        row[0, end] = logits.argmax()
        if row[0, end] == tokenizer.eos_id:
            break
    return row[0, len(prompt) : end + 1].tolist()


@pytest.mark.parity
@pytest.mark.parametrize(
    ("model_type", "options", "start_token"),
    [
        ("llama", LLAMA, True),
        ("llama", LLAMA | ODD | {"use_bias": True, "tie_output": False, "d_head": 6, "rotary_base": 50.0}, False),
        ("gpt2", GPT2, True),
        ("gpt2", GPT2 | ODD | {"scale_embeddings": False, "scale_attention": False}, False),
    ],
)
def test_a_language_model_has_the_same_logits_and_text(
    export, load_peer, tmp_path, tokenizer, model_type, options, start_token
):
    model, variables = random_module(tj.LanguageModel, options, start_token=start_token)
    export(model, variables, tokenizer).ok()
    (peer, pieces), apply = load_peer("AutoModelForCausalLM"), jax.jit(model.apply)
    assert peer.config.model_type == model_type
    assert_agree(apply(variables, IDS), peer(tensor(IDS)).logits)

    prompts = [[tokenizer.start_id] * start_token + ids for ids in tokenizer.encode_plain(PROMPTS)]
    assert pieces(PROMPTS).input_ids == prompts
    inputs = pieces(PROMPTS, padding=True, return_tensors="pt")
    for row, prompt in zip(peer.generate(**inputs)[:, inputs.input_ids.shape[1] :], prompts, strict=True):
        expected = greedy(apply, variables, tokenizer, prompt)
        assert row[: len(expected)].tolist() == expected

    again, weights, its_tokenizer = tj.load(tmp_path / "theirs")
    assert again.start_token is start_token
    assert its_tokenizer.encode_plain(PROMPTS) == tokenizer.encode_plain(PROMPTS)
    assert_agree(jax.jit(again.apply)(weights, IDS), peer(tensor(IDS)).logits)


def trained_elsewhere(pairs, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text for pair in pairs for text in pair), model_writer=model, vocab_size=400,
        hard_vocab_limit=False, byte_fallback=True, pad_id=3, minloglevel=2, **options,
    )  # fmt: skip
    return tj.Tokenizer(model.getvalue())


@pytest.mark.parity
@pytest.mark.parametrize("algorithm", ["bpe", "unigram"])
@pytest.mark.parametrize("has_user_symbols", [False, True])
def test_the_exported_tokenizer_has_the_same_ids_and_text(export, load_peer, pairs, algorithm, has_user_symbols):
    sentences = [text for pair in pairs for text in pair]
    tokenizer = tj.Tokenizer.train(sentences, 400, algorithm=algorithm)
    if has_user_symbols:
        rules = {"normalization_rule_name": "identity", "user_defined_symbols": ["<tag>"]}
        tokenizer = trained_elsewhere(pairs, model_type=algorithm, **rules)
    export(*random_module(tj.LanguageModel, LLAMA), tokenizer).ok()
    _, pieces = load_peer("AutoModelForCausalLM")
    expected = [[tokenizer.start_id, *ids] for ids in tokenizer.encode_plain(TEXTS + sentences)]
    assert pieces(TEXTS + sentences).input_ids == expected
    assert pieces.batch_decode(expected, skip_special_tokens=True) == [*map(tokenizer.decode, expected)]


def test_a_tokenizer_with_other_rules_is_refused(export, tmp_path, pairs):
    export(*random_module(tj.LanguageModel, LLAMA), trained_elsewhere(pairs)).refused("SentencePiece", "differently")
    assert not (tmp_path / "theirs").exists()


@pytest.mark.parity
@pytest.mark.parametrize("start_token", [False, True])
def test_an_imported_gpt2_goes_back_as_it_came(saved_peer, export, load_peer, tmp_path, start_token):
    original, original_pieces = saved_peer("gpt2")
    model, variables, tokenizer = tj.load(tmp_path / "gpt2")
    assert not model.start_token
    model = model.clone(start_token=start_token)
    export(model, variables, tokenizer).ok()
    peer, pieces = load_peer("AutoModelForCausalLM")
    assert_agree(original(tensor(IDS)).logits.detach(), peer(tensor(IDS)).logits)
    assert pieces(TEXTS).input_ids == [[2] * start_token + ids for ids in original_pieces(TEXTS).input_ids]
    # Saving it anew in transformers keeps the start token too.
    pieces.save_pretrained(tmp_path / "theirs")
    again, weights, _ = tj.load(tmp_path / "theirs")
    assert again == model
    assert_trees_equal(weights, variables)


@pytest.mark.parity
def test_an_imported_bert_goes_back_as_it_came(saved_peer, export, load_peer, tmp_path):
    original, original_pieces = saved_peer("bert")
    model, variables, tokenizer = tj.load(tmp_path / "bert")
    export(model, variables, tokenizer).ok()
    peer, pieces = load_peer("AutoModel")
    inputs = pieces(PROMPTS, PROMPTS[::-1], padding=True, return_tensors="pt")
    assert inputs.token_type_ids.any() and pieces(TEXTS).input_ids == original_pieces(TEXTS).input_ids
    assert_agree(original.bert(**inputs).pooler_output.detach(), peer(**inputs).pooler_output)
    again, weights, _ = tj.load(tmp_path / "theirs")
    assert again == model
    assert_trees_equal(weights, variables)


@pytest.mark.parity
def test_a_bert_built_here_has_the_same_hidden_states(export, load_peer, tokenizer):
    model, variables = random_module(tj.Bert, ODD | {"positions": "learned"}, num_token_types=3, has_pooler=False)
    export(model, variables, tokenizer).ok()
    peer, pieces = load_peer("AutoModel", add_pooling_layer=False)
    assert pieces(TEXTS).input_ids == tokenizer.encode_all(TEXTS)
    expected = peer(tensor(IDS), tensor(MASK), token_type_ids=tensor(IDS % 3)).last_hidden_state
    assert_agree(jax.jit(model.apply)(variables, IDS, MASK, IDS % 3), expected)


@pytest.mark.parity
@pytest.mark.parametrize("labels", [("cat", "dog", "goat"), ()])
def test_vit_has_the_same_outputs_and_imports_again(export, load_peer, tmp_path, labels):
    options = ODD | {"positions": "learned", "pre_norm": True}
    model, variables = random_module(tj.Vit, options, image_size=12, patch_size=4, channels=2, labels=labels)
    export(model, variables).ok()
    peer, _ = (
        load_peer("AutoModelForImageClassification") if labels else load_peer("AutoModel", add_pooling_layer=False)
    )
    images = random_vectors(2, 12, 12, 2)
    expected = peer(tensor(images).permute(0, 3, 1, 2))[0]
    assert_agree(jax.jit(model.apply)(variables, images), expected)
    again, weights, _ = tj.load(tmp_path / "theirs")
    assert again.labels == labels
    assert_agree(jax.jit(again.apply)(weights, images), expected)


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        (tj.LanguageModel, LLAMA | {"norm": "layer"}, ["Llama", "model.norm=layer (it needs rms)"]),
        (tj.LanguageModel, LLAMA | {"output_bias": True}, ["model.output_bias=True"]),
        (tj.LanguageModel, LLAMA | {"scale_attention": False}, ["model.scale_attention=False"]),
        (tj.LanguageModel, LLAMA | {"num_experts": 2}, ["model.num_experts=2"]),
        (tj.LanguageModel, LLAMA | {"num_heads": 3, "d_head": 4}, ["model.num_heads=3"]),
        (tj.LanguageModel, GPT2 | {"tie_output": False}, ["GPT-2", "model.tie_output=False"]),
        (tj.LanguageModel, GPT2 | {"positions": "sinusoidal"}, ["model.positions=sinusoidal"]),
        (tj.LanguageModel, GPT2 | {"final_norm": False, "d_head": 6}, ["model.final_norm=False", "model.d_head=6"]),
        (tj.Bert, {"positions": "learned", "pre_norm": True}, ["BERT", "model.pre_norm=True"]),
    ],
)
def test_what_no_family_can_express_is_refused_by_its_option(export, tmp_path, tokenizer, kind, options, words):
    export(*random_module(kind, options), tokenizer).refused(*words)
    assert not (tmp_path / "theirs").exists()


def test_a_language_model_needs_its_tokenizer_and_transformers(export, tmp_path, tokenizer):
    model, variables = random_module(tj.LanguageModel, LLAMA)
    export(model, variables).refused("without its tokenizer")
    export(model, variables, tokenizer, "ctranslate2").refused("LanguageModel", "--format huggingface")
    assert not (tmp_path / "theirs").exists()
