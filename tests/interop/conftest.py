"""Tiny random models, built and saved by transformers."""

import json

import pytest

import transformer_jax as tj
from tests.models import random_model
from transformer_jax.checkpoints.description import Bundle
from transformer_jax.interop.huggingface_export import export_huggingface

ENCODER_DECODER = {
    "d_model": 16, "encoder_layers": 2, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2,
    "encoder_ffn_dim": 24, "decoder_ffn_dim": 24, "max_position_embeddings": 100, "forced_eos_token_id": None,
}  # fmt: skip
T5 = {
    "d_model": 16,
    "d_kv": 6,
    "d_ff": 24,
    "num_layers": 2,
    "num_decoder_layers": 1,
    "num_heads": 2,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 16,
}
ENCODER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
IDS = {"vocab_size": 400, "pad_token_id": 0, "eos_token_id": 3, "bos_token_id": 2}
PEERS = {
    "t5": ("T5ForConditionalGeneration", T5 | IDS | {"decoder_start_token_id": 0}),
    "flan-t5": (
        "T5ForConditionalGeneration",
        T5 | IDS | {"decoder_start_token_id": 0, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    ),
    "bart": ("BartForConditionalGeneration", ENCODER_DECODER | IDS | {"decoder_start_token_id": 3}),
    "marian": (
        "MarianMTModel",
        ENCODER_DECODER | IDS | {"decoder_start_token_id": 0, "scale_embedding": True, "activation_function": "swish"},
    ),
    "bert": ("BertForPreTraining", ENCODER | IDS),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64} | IDS),
    "llama": ("LlamaForCausalLM", ENCODER | IDS | {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    "vit": ("ViTForImageClassification", ENCODER | {"image_size": 12, "patch_size": 4, "num_labels": 5}),
}


@pytest.fixture
def change_json():
    def change(path, **settings):
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))

    return change


@pytest.fixture
def marian_folder(tmp_path, tokenizer):
    """A tiny random model in transformers' format, made without PyTorch."""
    model, variables = random_model(src_vocab_size=400, tgt_vocab_size=400)
    export_huggingface(Bundle(model, variables, tokenizer, tj.DecodingOptions(length_offset=0)), tmp_path / "marian")
    return tmp_path / "marian"


@pytest.fixture
def saved_peer(tmp_path, tokenizer, pairs):
    """Returns a transformers model and its tokenizer, which lie in `tmp_path / name`."""
    import tokenizers
    import torch
    import transformers

    def build(name, **saving):
        folder, (class_name, settings) = tmp_path / name, PEERS[name]
        torch.manual_seed(0)
        model = getattr(transformers, class_name)(getattr(transformers, class_name).config_class(**settings)).eval()
        if name == "flan-t5":
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        for weight in [*model.parameters(), *(b for key, b in model.named_buffers() if key == "final_logits_bias")]:
            if weight.requires_grad or weight.shape[0] == 1:
                weight.data += 0.3 * torch.randn_like(weight)
        if name == "bart":
            model.generation_config.update(forced_bos_token_id=2, no_repeat_ngram_size=2)
        if name == "marian":
            model.generation_config.update(bad_words_ids=[[0]], num_beams=3)
        model.save_pretrained(folder, **saving)
        if name == "vit":
            return model, None
        if name == "marian":
            pieces = tokenizer.pieces(range(400))
            (folder / "vocab.json").write_text(json.dumps({p: i for i, p in enumerate(pieces[:4] + pieces[:3:-1])}))
            tokenizer.save(folder / "source.spm")
            tokenizer.save(folder / "target.spm")
            return model, transformers.MarianTokenizer.from_pretrained(folder)
        pieces = tokenizers.ByteLevelBPETokenizer()
        pieces.train_from_iterator(
            (text for pair in pairs for text in pair),
            400,
            show_progress=False,
            special_tokens=["<pad>", "<unk>", "<s>", "</s>"],
        )
        template = {"bart": "<s> $A </s>", "gpt2": "$A", "llama": "<s> $A"}.get(name, "$A </s>")
        pieces.post_processor = tokenizers.processors.TemplateProcessing(
            template, special_tokens=[("<s>", 2), ("</s>", 3)]
        )
        pieces.save(str(folder / "tokenizer.json"))
        return model, transformers.PreTrainedTokenizerFast(
            tokenizer_file=str(folder / "tokenizer.json"),
            pad_token="<pad>",
            model_input_names=["input_ids", "attention_mask"],
        )

    return build
