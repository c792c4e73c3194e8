"""A translator whose search is a Python function of the source, so that the right answer is known."""

import functools
import re
from unittest import mock

import numpy as np

import transformer_jax as tj
from transformer_jax.decoding.options import TEXT_STEPS
from transformer_jax.inference import translator as translator_module
from transformer_jax.inference.sentence_search import SentenceSearch
from transformer_jax.inference.text.alignment import Aligner

STEPS = [step for step in TEXT_STEPS if step != "check_language"]  # Many mock models copy.
ALPHABET = "".join(map(chr, range(32, 127))) + " 我很好你呢请访问了解更多猫。？！， मैं ठीक हूँ। आप कैसे हैं? äöüß"


def backwards(text):
    return " ".join(text.upper().split()[::-1])


MODELS = {
    "copies": backwards,
    "drops": lambda text: re.sub(r"X?\d+", "", backwards(text)),
    "repeats": lambda text: f"{text} {text}",
    "is silent": lambda text: "",
    "makes up": lambda text: "<script> & %s {name} </b> " + backwards(text),
}


@functools.cache
def usual_tokenizer():
    return tj.Tokenizer.train([ALPHABET, *["the small dog sees the big cat"] * 20], vocab_size=500)


def by_their_letters(_, pairs):
    for pair in pairs:
        source = [pair.source[start:end].upper() for start, end in pair.source_words]
        same = [[pair.target[start:end].upper() == word for word in source] for start, end in pair.target_words]
        links = np.reshape(same, (-1, len(source))) + 1e-6
        yield links / links.sum(axis=1, keepdims=True)


def search(model, text, tokenizer=None, stored=None, read=None, **arguments):
    """`model` gives a text or a list of hypotheses, and may take `no_repeats`. One that ends in "…" has hit the cap.

    `read` collects what the model reads, with the source prefix.
    """
    tokenizer = tokenizer or usual_tokenizer()

    def hypotheses(self, sentence, sentence_tokenizer):
        if read is not None:
            read.append(f"{sentence_tokenizer.source_prefix} {sentence}".strip())
        takes_it = "no_repeats" in getattr(getattr(model, "__code__", None), "co_varnames", ())
        result = model(sentence, no_repeats=bool(self.options.no_repeat_ngram)) if takes_it else model(sentence)
        return [
            tj.Translation(text, tokenizer.encode_plain([text])[0], 0.0, [], is_cut, None, ("length_cap",) * is_cut)
            for text in ([result] if isinstance(result, str) else result)[: self.options.n_best]
            for is_cut in [text.endswith("…")]
        ]

    def fake_search(self, sentences, tokenizers, *_):
        return [hypotheses(self, *both) for both in zip(sentences, tokenizers, strict=True)]

    sizes = dict.fromkeys(("src_vocab_size", "tgt_vocab_size"), tokenizer.vocab_size)
    with (
        mock.patch.object(SentenceSearch, "__call__", fake_search),
        mock.patch.object(Aligner, "__call__", by_their_letters),
        mock.patch.object(translator_module, "require_cached_decoding"),
        mock.patch.object(translator_module, "DecodingWeights", lambda model, _: mock.Mock(models=(model,))),
    ):
        options = tj.DecodingOptions(**({"text_steps": STEPS} if stored is None else stored))
        translator = tj.Translator(tj.Transformer(tj.TransformerConfig(**sizes)), {"params": {}}, tokenizer, options)
        return translator.search([text], **arguments)[0]


def through(model, text, **arguments):
    return search(model, text, **arguments).text
