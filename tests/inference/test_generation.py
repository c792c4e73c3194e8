import functools

import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests.custom_blocks import BLOCKS
from tests.models import SIZES, VARIANTS, random_model, random_variables
from transformer_jax.data.tokenizers.tokenizer import pad

PROMPTS = ["The dog sees a", "", "The"]


def language_model(tokenizer, kind=tj.LanguageModel, **options):
    """It writes only whole words, whose spaces are easily lost."""
    sizes = SIZES | {"src_vocab_size": tokenizer.vocab_size, "tgt_vocab_size": tokenizer.vocab_size}
    model = kind(tj.TransformerConfig(**sizes | options))
    variables = random_variables(model, *model.example_inputs())
    if "bias" in variables["params"].get("output", {}):
        pieces = tokenizer.pieces(range(tokenizer.vocab_size))
        variables["params"]["output"]["bias"] += [20 * (piece[0] == "▁" != piece) for piece in pieces]
    return model, variables, tokenizer


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (tj.Gpt2, VARIANTS["learned"] | {"scale_embeddings": False, "tie_output": True, "output_bias": False}),
        (tj.LanguageModel, VARIANTS["rotary"]),
        (tj.LanguageModel, VARIANTS["relative"] | VARIANTS["experts"]),
        (tj.LanguageModel, BLOCKS["alibi"]),
        (tj.LanguageModel, BLOCKS["layers"]),
    ],
    ids=["gpt2", "rotary", "relative", "alibi", "layers"],
)
def test_prompts_of_several_lengths_go_on_as_the_full_pass_says(kind, options, tokenizer):
    model, variables, _ = language_model(tokenizer, kind, **options)
    start, apply = [tokenizer.start_id], jax.jit(model.apply)
    rows = [start * model.start_token + ids or [*start] for ids in tokenizer.encode_plain(PROMPTS)]
    for _ in range(4):
        logits = np.array(apply(variables, pad(rows, 0, 16)[0]))
        logits[..., [*tokenizer.unused_ids, tokenizer.eos_id]] = -np.inf
        rows = [[*ids, int(row[len(ids) - 1].argmax())] for ids, row in zip(rows, logits, strict=True)]
    actual = tj.generate(model, variables, tokenizer, PROMPTS, max_length=4, min_length=4, beam_size=1)
    assert [prompt + text for prompt, text in zip(PROMPTS, actual, strict=True)] == [*map(tokenizer.decode, rows)]


def test_beams_over_a_growing_cache_give_what_the_plain_search_does(tokenizer):
    model, variables, _ = language_model(tokenizer, num_decoder_layers=1, max_len=100, **VARIANTS["rotary"])
    prompts, options = [*PROMPTS, "The dog sees a cat. " * 4], {"max_length": 50, "min_length": 50, "beam_size": 3}
    rows = [[tokenizer.start_id, *ids] for ids in tokenizer.encode_plain(prompts)]
    ids, is_real = pad(rows, 0)

    @jax.jit
    def search(variables):
        cache = model.apply(variables, ids, is_real.sum(axis=1) - 1, 100, method="prefill")
        step, last = functools.partial(model.apply, variables, method="decode_step"), np.array([r[-1] for r in rows])
        return tj.beam_search(step, cache, last, eos_id=tokenizer.eos_id, banned_ids=tokenizer.unused_ids, **options)

    expected = [tokenizer.decode(row[0].tolist()) for row in search(variables).tokens]
    actual = tj.generate(model, variables, tokenizer, prompts, batch_size=2, **options)
    assert [text.strip() for text in actual] == expected


def test_the_command_writes_a_line_for_each_prompt_whatever_the_batch_size(tokenizer, tmp_path, command):
    parts = language_model(tokenizer, num_decoder_layers=1)
    tj.save(tmp_path / "lm", *parts)
    prompts, flags = ["The dog"] * 4 + ["", "A "], ("--top-k", 20, "--seed", 3, "--max-length", 5)
    expected = tj.generate(*parts, prompts, top_k=20, seed=3, max_length=5)
    assert len(set(expected)) == 6 and [text[0] == " " for text in expected] == [True] * 4 + [False] * 2
    result = command("generate", tmp_path / "lm", *flags, "--batch-size", 2, stdin="\n".join(prompts).encode())
    assert result.ok().out.splitlines() == expected
    result = command(
        "generate", tmp_path / "lm", *flags, "--batch-size", 2, "--prompt", "The dog", "--prompt", "The dog"
    )
    assert result.ok().out.splitlines() == expected[:2]


def test_unsupported_and_ignored_options_get_a_message(tokenizer, tmp_path, command):
    tj.save(tmp_path / "lm", *language_model(tokenizer))
    tj.save(tmp_path / "translator", *random_model())
    command("translate", tmp_path / "lm").refused("cannot translate", "`generate`")
    command("generate", tmp_path / "translator").refused("Transformer", "`translate`")
    for flags, words in {
        ("--beam-size", 2, "--top-k", 3): "cannot be combined",
        ("--batch-size", 0): "at least 1",
        ("--prompt", "A", "--input", "file"): "either",
        ("--prompt", "", "--prompt", "The dog", "--max-length", 40): "line 2: a prompt of",
    }.items():
        command("generate", tmp_path / "lm", *flags).refused(words)
    ignored = ("--seed", 1, "--beam-size", 1, "--length-penalty", 1, "--max-length", 2, "--prompt", "A")
    said = command("generate", tmp_path / "lm", *ignored).ok().err
    assert "seed has no effect" in said and "length_penalty has no effect" in said
