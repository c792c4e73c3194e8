"""Real pretrained weights against transformers: the largest difference in the outputs, and the generated text."""

import sys
import warnings

import jax
import numpy as np
import torch
import transformers
from measuring import print_table

import transformer_jax as tj

TEXTS = [
    "Attention Is All You Need",
    "A man in a blue shirt is standing on a ladder and cleaning a window.",
    "Two dogs run through the snow, and a child watches them.",
    "The committee will publish its report on Thursday.",
]


def encoder_decoder(name, model, variables, tokenizer, inputs):
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    ids, mask = inputs.input_ids, inputs.attention_mask
    ours = jax.jit(model.apply)(variables, ids.numpy(), ids.numpy(), mask.numpy())
    peer_tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [f"translate English to German: {text}" if "t5" in name else text for text in TEXTS]
    outputs = peer.generate(**peer_tokenizer(texts, padding=True, return_tensors="pt"), num_beams=1, max_new_tokens=40)
    written = tj.Translator.load(name).translate(texts, raw=True, beam_size=1, max_length=40)
    return (
        ours,
        peer(ids, mask, decoder_input_ids=ids).logits,
        written,
        peer_tokenizer.batch_decode(outputs, skip_special_tokens=True),
    )


def bert(name, model, variables, tokenizer, inputs):
    ids = tokenizer.encode(TEXTS[0])
    print(f"{name}: {ids} gives {list(jax.eval_shape(model.apply, variables, np.array([ids])).shape)}\n")
    ours = jax.jit(model.apply)(variables, inputs.input_ids.numpy(), inputs.attention_mask.numpy())
    return ours, transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state, [], []


def language_model(name, model, variables, tokenizer, inputs):
    """A chat model gets each text through its template, and also searches with beams."""
    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    peer_tokenizer, texts, widths = transformers.AutoTokenizer.from_pretrained(name), TEXTS, [1]
    if peer_tokenizer.chat_template:
        chats = [[{"role": "user", "content": text}] for text in TEXTS]
        texts, widths = peer_tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True), [1, 3]
    prompts, written, expected = [torch.tensor([ids]) for ids in peer_tokenizer(texts).input_ids], [], []
    for beams in widths:
        written += tj.generate(model, variables, tokenizer, texts, max_length=20, beam_size=beams)
        outputs = [peer.generate(ids, max_new_tokens=20, num_beams=beams)[0, ids.shape[1] :] for ids in prompts]
        expected += map(tokenizer.decode, outputs)
    return jax.jit(model.apply)(variables, prompts[1].numpy()), peer(prompts[1]).logits, written, expected


def vit(name, model, variables, tokenizer, inputs):
    images = np.random.RandomState(0).uniform(-1, 1, (2, model.image_size, model.image_size, 3)).astype(np.float32)
    peer = transformers.AutoModelForImageClassification.from_pretrained(name)
    return (jax.jit(model.apply)(variables, images), peer(torch.tensor(images).permute(0, 3, 1, 2)).logits, [], [])


RUNS = {"bert": bert, "gpt2": language_model, "llama": language_model, "vit": vit}
MODELS = (
    "google-t5/t5-small",
    "google/flan-t5-small",
    "facebook/bart-base",
    "google-bert/bert-base-uncased",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google/vit-base-patch16-224",
)


@torch.no_grad()
def compare(name):
    model, variables, tokenizer = tj.load(name)
    inputs = None
    if tokenizer:
        assert tokenizer.encode_all(TEXTS) == transformers.AutoTokenizer.from_pretrained(name)(TEXTS).input_ids
        ids, mask = (torch.tensor(array).long() for array in tokenizer.encode_batch(TEXTS))
        inputs = transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask})
    run = RUNS.get(transformers.AutoConfig.from_pretrained(name).model_type, encoder_decoder)
    ours, theirs, written, expected = run(name, model, variables, tokenizer, inputs)
    same = f"{sum(a == b for a, b in zip(written, expected, strict=True))} of {len(written)}" if written else ""
    difference = abs(np.asarray(ours) - theirs.numpy()).max()
    return name, f"{difference:.1e}", f"{difference / theirs.abs().max():.1e}", same


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    header = ["Model", "Largest difference", "Relative to the largest output", "Equal texts"]
    print_table(header, [compare(name) for name in sys.argv[1:] or MODELS])


if __name__ == "__main__":
    main()
