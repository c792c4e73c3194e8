"""umT5, T5Gemma, Pegasus and Llama: tiny random models with tokenizer files of their published kinds."""

import io
import json
import shutil
import warnings

import jax
import numpy as np
import pytest
import sentencepiece

import transformer_jax as tj
from tests.commands import losses
from tests.interop.conftest import ENCODER, ENCODER_DECODER, T5
from tests.models import random_ids, random_model
from transformer_jax.interop import generation_settings
from transformer_jax.interop.families import t5
from transformer_jax.interop.families import t5gemma as t5gemma_family

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore:.*(length cap|unknown token|sacremoses)")]
TEXTS = ["The dog sees a small cat.", "A man.", "The young horse has heard a tired goat again."]
IDS, MASK = random_ids(2, 24) + 4, np.arange(24) < np.array([[24], [9]])
TEMPLATE = "{% for message in messages %}<|start|>{{ message['content'] }}<|end|>{% endfor %}<|start|>"
LLAMA3_ROPE = {
    "rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "original_max_position_embeddings": 32,
    "low_freq_factor": 1.0, "high_freq_factor": 4.0,
}  # fmt: skip
# The caps and the window are small enough to change the result.
GEMMA = ENCODER | {
    "num_key_value_heads": 1, "head_dim": 6, "query_pre_attn_scalar": 3, "sliding_window": 3,
    "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0, "max_position_embeddings": 300,
}  # fmt: skip


def write_spiece(folder, texts):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, vocab_size=120, hard_vocab_limit=False,
        character_coverage=1.0, minloglevel=2, pad_id=0, eos_id=1, unk_id=2, bos_id=-1,
    )  # fmt: skip
    (folder / "spiece.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).vocab_size()


def umt5(transformers, folder, texts):
    size = write_spiece(folder, texts)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "T5Tokenizer", "extra_ids": 0}))
    transformers.T5Tokenizer.from_pretrained(folder).save_pretrained(folder)
    config = transformers.UMT5Config(**T5 | {"num_decoder_layers": 2}, vocab_size=size, tie_word_embeddings=False)
    model = transformers.UMT5ForConditionalGeneration(config)
    model.lm_head.weight = type(model.lm_head.weight)(0.3 * model.lm_head.weight.detach())
    return model


def pegasus(transformers, folder, texts):
    """As in google/pegasus-large, there is only the SentencePiece model."""
    sizes = ENCODER_DECODER | {"vocab_size": write_spiece(folder, texts) + 103, "forced_eos_token_id": 1}
    config = transformers.PegasusConfig(**sizes, scale_embedding=True, activation_function="relu")
    return transformers.PegasusForConditionalGeneration(config)


def t5gemma(transformers, folder, texts):
    """The tokenizer adds no end token, and there are two of those."""
    import tokenizers

    made = tokenizers.SentencePieceBPETokenizer()
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<end_of_turn>"]
    made.train_from_iterator(texts, 150, show_progress=False, special_tokens=special)
    pieces = json.loads(made.to_str())["model"]
    tokenizer = transformers.GemmaTokenizer(pieces["vocab"], [*map(tuple, pieces["merges"])], add_bos_token=True)
    tokenizer.save_pretrained(folder)
    stack = GEMMA | {"vocab_size": len(tokenizer), "eos_token_id": [1, 5]}
    config = transformers.T5GemmaConfig(
        encoder=stack | {"num_hidden_layers": 3}, decoder=stack, vocab_size=len(tokenizer)
    )
    return transformers.T5GemmaForConditionalGeneration(config)


def llama(transformers, folder, texts):
    """A chat model whose template has the start token, as in SmolLM2, with the rotary scaling of Llama 3.1."""
    import tokenizers

    made = tokenizers.ByteLevelBPETokenizer()
    made.train_from_iterator(texts, 300, show_progress=False, special_tokens=["<|text|>", "<|start|>", "<|end|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=made._tokenizer, bos_token="<|start|>", eos_token="<|end|>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    sizes = ENCODER | {"vocab_size": 300, "num_key_value_heads": 1, "max_position_embeddings": 300}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, rope_parameters=dict(LLAMA3_ROPE)))


BUILDERS = {"umt5": umt5, "t5gemma": t5gemma, "pegasus": pegasus, "llama": llama}


@pytest.fixture(scope="module")
def folders(tmp_path_factory, pairs):
    import torch
    import transformers

    root = tmp_path_factory.mktemp("families")
    for family, build in BUILDERS.items():
        (root / family).mkdir()
        torch.manual_seed(0)
        model = build(transformers, root / family, [text for pair in pairs for text in pair])
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.data += 0.3 * torch.randn_like(weight)
        model.save_pretrained(root / family)
    return root


def load_peer(folder):
    import transformers

    is_llama = json.loads((folder / "config.json").read_text())["model_type"] == "llama"
    kind = transformers.AutoModelForCausalLM if is_llama else transformers.AutoModelForSeq2SeqLM
    model, loading = kind.from_pretrained(folder, output_loading_info=True, attn_implementation="eager")
    assert not any(loading.values()), loading
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def their_outputs(peer):
    import torch

    with torch.no_grad():
        if not peer.config.is_encoder_decoder:
            return peer(torch.tensor(IDS))
        inputs = {"decoder_input_ids": torch.tensor(IDS[::-1].copy()), "output_hidden_states": True}
        return peer(torch.tensor(IDS), torch.tensor(MASK), **inputs)


def assert_same_logits(model, variables, peer):
    inputs = (IDS, IDS[::-1], MASK) if model.has_encoder else (IDS,)
    np.testing.assert_allclose(jax.jit(model.apply)(variables, *inputs), their_outputs(peer).logits, atol=1e-4)


def changed_copy(folder, tmp_path, section=None, **settings):
    copy = shutil.copytree(folder, tmp_path / "changed")
    config = json.loads((copy / "config.json").read_text())
    (config[section] if section else config).update(settings)
    (copy / "config.json").write_text(json.dumps(config))
    return copy


@pytest.mark.parametrize("family", BUILDERS)
def test_ids_logits_and_hidden_states_agree_and_survive_an_export(folders, tmp_path, command, family):
    peer, pieces = load_peer(folders / family)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*output may differ")
        model, variables, tokenizer = tj.load(folders / family)
    assert tokenizer.encode_all(TEXTS) == pieces(TEXTS).input_ids
    assert_same_logits(model, variables, peer)
    if model.has_encoder:
        assert tokenizer.encode_target("A man.") == [*pieces("A man.", add_special_tokens=False).input_ids, 1]
    if family == "t5gemma":  # Its layers differ in their windows.
        scanned = model.clone(scan_layers=True)
        _, states = jax.jit(lambda: scanned.apply(variables, IDS, MASK, method="encode", return_hidden_states=True))()
        for ours, theirs in zip(states, their_outputs(peer).encoder_hidden_states, strict=True):
            np.testing.assert_allclose(ours[MASK], theirs.numpy()[MASK], atol=1e-4)

    command("import", folders / family, tmp_path / "ours").ok()
    command("export", tmp_path / "ours", tmp_path / "theirs", "--format", "huggingface").ok()
    exported, exported_pieces = load_peer(tmp_path / "theirs")
    assert type(exported) is type(peer) and tj.load(tmp_path / "theirs")[0] == model
    np.testing.assert_allclose(their_outputs(exported).logits, their_outputs(peer).logits, atol=1e-5)
    assert exported_pieces(TEXTS).input_ids == pieces(TEXTS).input_ids
    assert exported_pieces.chat_template == pieces.chat_template
    assert exported.generation_config.eos_token_id == peer.generation_config.eos_token_id


@pytest.mark.slow
@pytest.mark.parametrize(("family", "beams"), [("umt5", 3), ("t5gemma", 3), ("llama", 1)])
def test_cached_search_gives_the_same_tokens(folders, family, beams):
    peer, pieces = load_peer(folders / family)
    texts = TEXTS
    if family == "llama":
        texts = pieces.apply_chat_template([[{"role": "user", "content": text}] for text in TEXTS], tokenize=False)
    inputs = [pieces([text], return_tensors="pt", return_token_type_ids=False) for text in texts]
    expected = [peer.generate(**row, num_beams=beams, max_new_tokens=12, min_new_tokens=2)[0] for row in inputs]
    options = {"beam_size": beams, "max_length": 12, "min_length": 2}
    if family == "llama":
        new = [ids[row.input_ids.shape[1] :] for ids, row in zip(expected, inputs, strict=True)]
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*control token")
            written = tj.generate(*tj.load(folders / family), texts, **options)
        assert written == pieces.batch_decode(new, skip_special_tokens=True)
    else:
        results = tj.Translator.load(folders / family).search(texts, raw=True, keep_special_tokens=True, **options)
        assert [result.ids for result in results] == [ids[1:].tolist() for ids in expected]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["t5gemma", "llama"])
def test_a_fine_tuned_model_is_exported_as_its_family(folders, tiny_config, tmp_path, command, family):
    task = ["task=language_model", "data.train=train.en"] if family == "llama" else []
    settings = ["model={}", f"training.init_from={folders / family}", "training.max_steps=15", *task]
    command("train", tiny_config, *settings).ok()
    assert losses(tmp_path / "run")[-1] < losses(tmp_path / "run")[0] - 0.3
    command("export", tmp_path / "run", tmp_path / "theirs", "--format", "huggingface").ok()
    peer, _ = load_peer(tmp_path / "theirs")
    assert peer.config.model_type == family
    assert_same_logits(*tj.load(tmp_path / "run")[:2], peer)


@pytest.mark.parametrize(
    "fields",
    [
        t5.UMT5.blocks,
        t5gemma_family.BLOCKS | {"share_embeddings": True, "rotary_scaling": 2.0, "logit_softcap": 5},
    ],
    ids=["umt5", "t5gemma"],
)
def test_a_model_built_here_is_exported_with_its_tokenizer(tmp_path, tokenizer, command, fields):
    model, variables = random_model(**fields, src_vocab_size=400, tgt_vocab_size=400)
    tj.save(tmp_path / "ours", model, variables, tokenizer)
    command("export", tmp_path / "ours", tmp_path / "theirs", "--format", "huggingface").ok()
    peer, pieces = load_peer(tmp_path / "theirs")
    assert pieces(TEXTS).input_ids == tokenizer.encode_all(TEXTS)
    assert peer._shift_right(pieces(TEXTS[:1], return_tensors="pt").input_ids)[0, 0] == tokenizer.start_id
    assert_same_logits(model, variables, peer)


def test_the_rope_settings_of_transformers_4_agree(folders, tmp_path):
    settings = {"rope_parameters": None, "rope_theta": 70, "rope_scaling": {"type": "linear", "factor": 2.0}}
    folder = changed_copy(folders / "llama", tmp_path, **settings)
    assert_same_logits(*tj.load(folder)[:2], load_peer(folder)[0])


def test_a_pegasus_keeps_positions_that_are_not_sinusoids(folders, tmp_path, command):
    peer, _ = load_peer(folders / "pegasus")
    peer.model.decoder.embed_positions.weight.data *= 2
    peer.save_pretrained(shutil.copytree(folders / "pegasus", tmp_path / "changed"))
    command("export", tmp_path / "changed", tmp_path / "theirs", "--format", "huggingface").ok()
    assert_same_logits(*tj.load(tmp_path / "theirs")[:2], peer)


@pytest.mark.parametrize(
    ("family", "section", "settings", "named"),
    [
        ("llama", None, {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", None, {"rope_parameters": LLAMA3_ROPE | {"rope_type": "yarn"}}, "yarn"),
        ("llama", None, {"rope_parameters": LLAMA3_ROPE | {"high_freq_factor": 2.0}}, "high_freq_factor"),
        ("llama", None, {"attention_bias": True}, "attention_bias"),
        ("t5gemma", "encoder", {"hidden_size": 32}, "hidden_size"),
        ("t5gemma", "decoder", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters"),
        ("t5gemma", "decoder", {"layer_types": ["full_attention"] * 2}, "layer_types"),
        ("t5gemma", "decoder", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
    ],
)
def test_what_the_model_lacks_is_refused_by_name(folders, tmp_path, family, section, settings, named):
    with pytest.raises(tj.InputError, match=f"{named}.* not supported"):
        tj.load(changed_copy(folders / family, tmp_path, section, **settings))


def test_a_chat_is_trained_on_with_its_special_tokens_and_one_start_token(folders):
    _, _, tokenizer = tj.load(folders / "llama")
    chat = "<|start|>A man.<|end|><|start|>Ein Mann."
    batch = next(tj.make_batches(None, [chat], tokenizer, batch_tokens=64))
    assert batch.tgt[batch.tgt_segments != 0].tolist() == tokenizer.encode(chat)


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_llama_2s_tokenizer_adds_the_spaces_that_it_adds_in_transformers(folders, tmp_path, settings):
    import tokenizers
    import transformers
    from tokenizers import decoders, normalizers

    folder, pieces = changed_copy(folders / "llama", tmp_path), ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a"]
    made = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    )
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    made.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
    made.add_special_tokens(pieces[:3])
    made.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"} | settings))
    ours, theirs = tj.load(folder)[2], transformers.AutoTokenizer.from_pretrained(folder)
    texts = ["a b", " a", "a</s>a b", "<s>a"]
    assert ours.encode_all(texts) == theirs(texts).input_ids
    assert ours.decode([6, 3, 5]) == theirs.decode([6, 3, 5])


def test_a_llama_with_only_a_sentencepiece_file_is_told_how_to_convert_it(folders, tmp_path):
    folder = changed_copy(folders / "llama", tmp_path)
    (folder / "tokenizer.json").rename(folder / "tokenizer.model")
    with pytest.raises(tj.InputError, match="AutoTokenizer"):
        tj.load(folder)


def test_a_maximum_length_that_is_the_whole_context_leaves_room_for_a_prompt():
    ids = generation_settings.special_ids({"eos_token_id": 2}, {})
    assert generation_settings.decoding_options({"max_length": 64}, ids, 64, False, has_prompt=True).max_length is None
