"""A small tokenizer of each pretrained kind, learned from given texts."""

import io
import json

import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

import transformer_jax as tj
from transformer_jax.data.tokenizers.pretrained import JsonVocabulary, MarianVocabulary

SPECIAL = ["<pad>", "<unk>", "<s>", "</s>", "<mask>"]
IDS = {"pad_id": 0, "start_id": 2, "eos_id": 3, "unused_ids": [], "forced_ids": []}
WITH_UNKNOWNS = ["unigram", "bpe", "wordpiece", "marian"]
KINDS = ["ours", "bytes", *WITH_UNKNOWNS]


def learn(kind, texts, size=400):
    if kind == "ours":
        return tj.Tokenizer.train(texts, size + 260)
    if kind == "marian":
        model = sentencepiece_model(texts, size)
        splitter = sentencepiece.SentencePieceProcessor(model_proto=model)
        vocabulary = {splitter.id_to_piece(token): token for token in range(splitter.vocab_size())}
        files = {"source.spm": model, "target.spm": model, "vocab.json": json.dumps(vocabulary).encode()}
        return tj.Tokenizer(MarianVocabulary(files, IDS))
    options = {"vocab_size": size, "special_tokens": SPECIAL, "show_progress": False}
    if kind == "wordpiece":
        made, trainer = tokenizers.Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer(**options)
        made.normalizer = normalizers.BertNormalizer(lowercase=False)
        made.pre_tokenizer, made.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    elif kind == "bytes":
        made = tokenizers.Tokenizer(models.BPE())
        trainer = trainers.BpeTrainer(**options, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
        made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:
        # This BPE has no unknown token, so what it lacks leaves no trace among the ids.
        made = tokenizers.Tokenizer(models.BPE() if kind == "bpe" else models.Unigram())
        trainer = (
            trainers.BpeTrainer(**options) if kind == "bpe" else trainers.UnigramTrainer(**options, unk_token="<unk>")
        )
        made.normalizer = normalizers.Sequence([normalizers.Nmt(), normalizers.NFKC()])
        made.pre_tokenizer, made.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    made.train_from_iterator(texts, trainer)
    made.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 3)])
    return tj.Tokenizer(JsonVocabulary({"tokenizer.json": made.to_str().encode()}, IDS))


def sentencepiece_model(texts, size):
    """With SentencePiece's defaults: NFKC, and no byte pieces."""
    model, ids = io.BytesIO(), {"pad_id": 0, "unk_id": 1, "bos_id": 2, "eos_id": 3}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, vocab_size=size, hard_vocab_limit=False,
        character_coverage=1.0, minloglevel=2, **ids,
    )  # fmt: skip
    return model.getvalue()
