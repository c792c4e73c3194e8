"""One model in three libraries, each as `translate(sentences, beam_size, batch_size)` from text to text.

On a GPU, each runs in 16 bits. With a `length`, every output has that many tokens, which random weights need.
"""

import functools
import os
import warnings
from pathlib import Path


def export(model, folder, formats):
    """Exports the model in each format, and returns its source prefix."""
    from transformer_jax.inference.load_model import read_bundle
    from transformer_jax.interop.ctranslate2_export import export_ctranslate2
    from transformer_jax.interop.huggingface_export import export_huggingface

    bundle = read_bundle(model)
    for name in formats:
        (export_huggingface if name == "huggingface" else export_ctranslate2)(bundle, Path(folder, name))
    return bundle.tokenizer.source_prefix


def sees_a_gpu(engine):
    if engine == "transformers":
        import torch

        return torch.cuda.is_available()
    import ctranslate2

    return ctranslate2.get_cuda_device_count() > 0


def ours(model, folder, prefix, length=None):
    import transformer_jax as tj

    warnings.simplefilter("ignore")
    translator = tj.Translator.load(model, source_prefix=prefix)
    fixed = {"min_length": length, "max_length": length} if length else {}

    def translate(sentences, beams, batch):
        return translator.translate(sentences, raw=True, beam_size=beams, batch_size=batch, **fixed)

    return translate


def exported_tokenizer(folder):
    """Functions from texts to their pieces, and from one text's pieces back. An extended T5 has only tokenizer.json."""
    import sentencepiece
    import tokenizers

    if file := next(folder.glob("*.model"), None):
        processor = sentencepiece.SentencePieceProcessor(str(file))
        return functools.partial(processor.encode, out_type=str), processor.decode
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return (
        lambda texts: [encoding.tokens for encoding in tokenizer.encode_batch(texts, add_special_tokens=False)],
        lambda pieces: tokenizer.decode([token for token in map(tokenizer.token_to_id, pieces) if token is not None]),
    )


def ctranslate2(model, folder, prefix, length=None, compute_type=None, workers=1):
    import ctranslate2

    folder = Path(folder, "ctranslate2")
    encode, decode = exported_tokenizer(folder)
    threads = {"inter_threads": workers, "intra_threads": os.cpu_count() // workers}
    device, usual_type = ("cuda", "float16") if ctranslate2.get_cuda_device_count() else ("cpu", "float32")
    translator = ctranslate2.Translator(str(folder), device, compute_type=compute_type or usual_type, **threads)

    def translate(sentences, beams, batch):
        sources = encode([f"{prefix} {sentence}".strip() for sentence in sentences])
        cap = length or max(map(len, sources)) * 3 // 2 + 50
        limits = {"min_decoding_length": length or 1, "max_decoding_length": cap}
        # CTranslate2 sorts by length itself.
        results = translator.translate_batch(sources, beam_size=beams, max_batch_size=batch, **limits)
        return [decode(result.hypotheses[0]) for result in results]

    return translate


def ctranslate2_workers(*arguments):
    """A batch on each core, instead of all cores on one batch."""
    return ctranslate2(*arguments, workers=os.cpu_count())


def ctranslate2_int8(*arguments):
    return ctranslate2(*arguments, compute_type="int8")


def transformers(model, folder, prefix, length=None):
    import torch
    import transformers

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(Path(folder, "huggingface"))
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(Path(folder, "huggingface"))
    peer = peer.to("cuda", torch.float16) if torch.cuda.is_available() else peer

    @torch.inference_mode()
    def translate(sentences, beams, batch):
        texts, outputs = [f"{prefix} {sentence}".strip() for sentence in sentences], {}
        lengths = [len(ids) for ids in tokenizer(texts).input_ids]
        order = sorted(range(len(texts)), key=lengths.__getitem__)
        for start in range(0, len(order), batch):
            chosen = order[start : start + batch]
            inputs = tokenizer([texts[index] for index in chosen], padding=True, return_tensors="pt").to(peer.device)
            cap = length or lengths[chosen[-1]] * 3 // 2 + 50
            ids = peer.generate(**inputs, num_beams=beams, min_new_tokens=length, max_new_tokens=cap).tolist()
            outputs.update(zip(chosen, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True))
        return [outputs[index] for index in range(len(texts))]

    return translate
