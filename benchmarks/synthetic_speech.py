"""A Whisper model with random weights, and synthetic audio in which each word is a tone. Neither needs a download."""

import itertools
import string
import wave

import numpy as np

RATE = 16_000
WORDS = ("one", "two", "red", "blue")
LANGUAGES = ("en", "de", "zh")


def whisper_tokenizer(vocab_size=400, is_multilingual=True):
    """Bytes, `WORDS` in both cases, and filler up to `vocab_size`, followed by Whisper's special tokens."""
    import tokenizers

    from transformer_jax.data.tokenizers.languages import Languages
    from transformer_jax.data.tokenizers.pretrained import JsonVocabulary
    from transformer_jax.data.tokenizers.tokenizer import Tokenizer

    names = ["endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe", "startoflm", "startofprev"]
    special = [f"<|{name}|>" for name in (*names, "nospeech", "notimestamps")]
    words = [f"\u0120{form}" for word in WORDS for form in (word, word.title(), word.upper())]
    merges = list(dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word))))
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    filler = ("\u0120q" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    pieces += itertools.islice(filler, vocab_size - len(pieces) - len(special) - is_multilingual)
    pieces += [""] * is_multilingual  # As in the published vocabularies.
    built = tokenizers.Tokenizer(tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    built.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    built.decoder = tokenizers.decoders.ByteLevel()
    built.add_special_tokens(special)
    end = len(pieces)
    ids = {"pad_id": end, "eos_id": end, "start_id": end + 1, "unused_ids": [], "forced_ids": []}
    tokenizer = Tokenizer(JsonVocabulary({"tokenizer.json": built.to_str().encode()}, ids))
    languages = Languages(tag="<|{}|>", sources=LANGUAGES) if is_multilingual else Languages(sources=("en",))
    return tokenizer.replace(languages=languages)


def random_whisper(d_model=32, layers=(1, 1), vocab_size=400, max_len=48, seconds=2, is_multilingual=True, **fields):
    """The model, its variables, its tokenizer and its decoding defaults, as `tj.save` takes them."""
    import jax

    import transformer_jax as tj
    from transformer_jax.interop.families.whisper import BLOCKS

    config = tj.TransformerConfig(
        **dict.fromkeys(("src_vocab_size", "tgt_vocab_size"), vocab_size),
        **{"d_model": d_model, "d_ff": 4 * d_model, "num_heads": max(2, d_model // 64), "max_len": max_len},
        **{"num_encoder_layers": layers[0], "num_decoder_layers": layers[1]},
        **{"dropout": 0.0, "activation": "gelu", "tie_output": True, **BLOCKS},
    )
    model, random = tj.Whisper(config, source_positions=50 * seconds, **fields), np.random.default_rng(0)

    def draw(path, like):  # With NumPy, because compiling `init` would take longer than a small model's whole use.
        spread = like.shape[0] ** -0.5 if path[-1].key == "kernel" else 0.2 if like.ndim > 1 else 0.02
        return (path[-1].key == "scale") + spread * random.standard_normal(like.shape, np.float32)

    variables = jax.tree.map_with_path(draw, jax.eval_shape(model.init, jax.random.key(0), *model.example_inputs()))
    options = tj.DecodingOptions(beam_size=1, length_penalty=1.0, length_offset=0.0, score_forced=False)
    return model, variables, whisper_tokenizer(vocab_size, is_multilingual), options


def spoken(words, gap=0.2, rate=RATE):
    """Each word is a tone of 0.2 seconds, between pauses of `gap` seconds in all."""
    time, pause = np.arange(rate // 5) / rate, np.zeros(int(gap * rate / 2))
    tones = (np.sin(2 * np.pi * 300 * 2 ** WORDS.index(word) * time) * np.hanning(len(time)) / 2 for word in words)
    return np.concatenate([part for tone in tones for part in (pause, tone, pause)]).astype(np.float32)


def write_wav(path, samples, rate=RATE):
    """`samples` is `[length]` or `[length, channels]`."""
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.size // max(1, len(samples)) or 1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 2**15).round().astype("<i2").tobytes())
    return path


def write_clips(table, count, seed=0, style=str):
    """A table of `count` clips of one to four words, whose files lie beside it."""
    random, lines = np.random.default_rng(seed), ["audio,text\n"]
    for number in range(count):
        words = random.choice(WORDS, random.integers(1, 5)).tolist()
        path = write_wav(table.with_name(f"{table.stem}-{number}.wav"), spoken(words, random.uniform(0.1, 0.25)))
        lines.append(f"{path.name},{style(' '.join(words))}\n")
    table.write_text("".join(lines))
    return table
