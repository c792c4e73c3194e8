"""Tiny random models of the multilingual families, with transformers' tokenizer classes."""

import io
import json
from typing import Any, NamedTuple

import sentencepiece

from tests.interop.conftest import ENCODER_DECODER, T5

FAMILIES = ["nllb", "m2m100", "mbart", "mbart50", "mt5", "madlad", "byt5", "marian", "marian-separate"]
# English, German and French.
CODES = {
    "nllb": ("eng_Latn", "deu_Latn", "fra_Latn"),
    "m2m100": ("en", "de", "fr"),
    "mbart": ("en_XX", "de_DE", "fr_XX"),
    "mbart50": ("en_XX", "de_DE", "fr_XX"),
}
TAGS = {"madlad": "<2{}>", "marian": ">>{}<<", "marian-separate": ">>{}<<"}
FAIRSEQ = ENCODER_DECODER | {"scale_embedding": True, "decoder_start_token_id": 2}
GATED = T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "decoder_start_token_id": 0}


class Peer(NamedTuple):
    family: str
    model: Any
    tokenizer: Any

    @classmethod
    def load(cls, family, folder):
        import transformers

        model, loading = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, output_loading_info=True)
        assert not any(loading.values()), loading
        return cls(family, model, transformers.AutoTokenizer.from_pretrained(folder))

    def languages(self, target):
        """The arguments that our functions need."""
        if self.family in CODES:
            return {"source_lang": "en", "target_lang": target}
        return {"target_lang": target} if self.family in TAGS else {}

    def inputs(self, source, text, target):
        """As each family's documentation makes them, with the arguments of `generate` that choose the language."""
        if self.family not in CODES:
            source = f"{TAGS[self.family].format(target)} {source}" if self.family in TAGS else source
            return self.tokenizer([source], text_target=[text], return_tensors="pt"), {}
        english, german, french = CODES[self.family]
        self.tokenizer.src_lang, self.tokenizer.tgt_lang = english, {"de": german, "fr": french}[target]
        tag = f"__{target}__" if self.family == "m2m100" else self.tokenizer.tgt_lang
        argument = "decoder_start_token_id" if self.family == "mbart" else "forced_bos_token_id"
        inputs = self.tokenizer([source], text_target=[text], return_tensors="pt")
        return inputs, {argument: self.tokenizer.convert_tokens_to_ids(tag)}


def save_peer(family, folder, pairs):
    import torch
    import transformers

    folder.mkdir()
    class_name, settings = BUILDERS[family](folder, [text for pair in pairs for text in pair])
    torch.manual_seed(0)
    model = getattr(transformers, class_name)(getattr(transformers, class_name).config_class(**settings))
    if "T5" in class_name:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return Peer.load(family, folder)


def _pieces(path, texts, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, vocab_size=120, hard_vocab_limit=False,
        character_coverage=1.0, minloglevel=2, **options,
    )  # fmt: skip
    path.write_bytes(model.getvalue())
    made = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [made.id_to_piece(token) for token in range(made.vocab_size())]


def _write_vocab(path, pieces):
    path.write_text(json.dumps({piece: token for token, piece in enumerate(dict.fromkeys(pieces))}))
    return len(set(pieces))


def _nllb(folder, texts):
    import tokenizers
    import transformers

    made = tokenizers.SentencePieceBPETokenizer()
    made.train_from_iterator(texts, 150, show_progress=False, special_tokens=["<s>", "<pad>", "</s>", "<unk>"])
    model = json.loads(made.to_str())["model"]
    tokenizer = transformers.NllbTokenizer(model["vocab"], [tuple(merge) for merge in model["merges"]])
    tokenizer.save_pretrained(folder)
    return "M2M100ForConditionalGeneration", FAIRSEQ | {"vocab_size": len(tokenizer)}


def _m2m100(folder, texts):
    """As on the Hub, no file names the class, and one lists the tags without their ids."""
    from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES

    tags = [f"__{code}__" for code in FAIRSEQ_LANGUAGE_CODES["m2m100"]]
    (folder / "special_tokens_map.json").write_text(json.dumps({"additional_special_tokens": tags}))
    pieces = _pieces(folder / "sentencepiece.bpe.model", texts, model_type="bpe")
    size = _write_vocab(folder / "vocab.json", ["<s>", "<pad>", "</s>", "<unk>", *pieces[:2:-1]])
    return "M2M100ForConditionalGeneration", FAIRSEQ | {"vocab_size": size + 100}


def _mbart50(folder, texts):
    """As on the Hub, there is no tokenizer.json."""
    size = len(_pieces(folder / "sentencepiece.bpe.model", texts)) + 2 + 52
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "MBart50Tokenizer"}))
    return "MBartForConditionalGeneration", FAIRSEQ | {"vocab_size": size}


def _mbart(folder, texts):
    import transformers

    _pieces(folder / "sentencepiece.bpe.model", texts)
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "sentencepiece.bpe.model"))
    (folder / "sentencepiece.bpe.model").unlink()
    scored = [(pieces.id_to_piece(token), pieces.get_score(token)) for token in range(3, pieces.vocab_size())]
    special = [(piece, 0.0) for piece in ("<s>", "<pad>", "</s>", "<unk>")]
    tokenizer = transformers.MBartTokenizer(special + scored)
    tokenizer.save_pretrained(folder)
    return "MBartForConditionalGeneration", FAIRSEQ | {"vocab_size": len(tokenizer), "decoder_start_token_id": None}


def _mt5(folder, texts, **options):
    size = len(_pieces(folder / "spiece.model", texts, pad_id=0, eos_id=1, unk_id=2, bos_id=-1, **options))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "T5Tokenizer", "extra_ids": 0}))
    return "MT5ForConditionalGeneration", GATED | {"vocab_size": size}


def _madlad(folder, texts):
    import transformers

    _, settings = _mt5(folder, texts, user_defined_symbols=["<2de>", "<2fr>", "<2zh_Hant>", "<2back_translated>"])
    transformers.T5Tokenizer.from_pretrained(folder).save_pretrained(folder)
    return "T5ForConditionalGeneration", settings


def _byt5(folder, texts):
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "ByT5Tokenizer", "extra_ids": 125}))
    return "T5ForConditionalGeneration", GATED | {"vocab_size": 384}


def _marian(folder, texts, separate=False):
    source, target = _pieces(folder / "source.spm", texts[::2])[3:], _pieces(folder / "target.spm", texts[1::2])[3:]
    special = ["</s>", "<unk>", "<pad>"]
    size = _write_vocab(folder / "vocab.json", [*special, ">>de<<", ">>fr<<", *source, *(() if separate else target)])
    settings = {"vocab_size": size, "pad_token_id": 2, "decoder_start_token_id": 2, "eos_token_id": 0}
    if separate:
        target_size = _write_vocab(folder / "target_vocab.json", special + target)
        settings |= {"decoder_vocab_size": target_size, "share_encoder_decoder_embeddings": False}
    (folder / "tokenizer_config.json").write_text(json.dumps({"separate_vocabs": separate}))
    return "MarianMTModel", ENCODER_DECODER | settings


BUILDERS = {
    "nllb": _nllb, "m2m100": _m2m100, "mbart": _mbart, "mbart50": _mbart50, "mt5": _mt5, "madlad": _madlad,
    "byt5": _byt5, "marian": _marian, "marian-separate": lambda folder, texts: _marian(folder, texts, separate=True),
}  # fmt: skip
