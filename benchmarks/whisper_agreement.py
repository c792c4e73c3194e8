"""Whisper beside transformers, on a table's clips: the features, the logits, and the times at which words start.

It also counts how many synthetic sounds without speech give any text, and how many clips in noise give none.
"""

import argparse
from pathlib import Path

import numpy as np
from measuring import print_table
from whisper_speed import RATE, read_table

import transformer_jax as tj


def sounds_without_speech(length):
    random, time = np.random.default_rng(1), np.arange(length) / RATE
    white = random.normal(size=length)
    pink, brown = (np.fft.irfft(np.fft.rfft(white) / np.arange(1, length // 2 + 2) ** power) for power in (0.5, 1))
    clicks = np.convolve(random.random(length) < 2e-4, white[:800] * np.exp(-np.arange(800) / 100))[:length]
    notes = 220 * 2 ** (random.integers(0, 12, 100)[(2 * time).astype(int)] / 12)
    melody = np.sin(2 * np.pi * notes * time) * np.exp(-5 * (time % 0.5))
    sounds = [
        white,
        pink,
        brown,
        np.sin(2 * np.pi * 50 * time),
        pink * (1.2 + np.sin(2 * time)),
        white * (time % 3 < 1),
    ]
    return [0 * white, *(level * x / abs(x).max() for x in (*sounds, clicks, melody) for level in (0.01, 0.5))]


def main():
    import jax
    import torch
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Whisper model in transformers' format")
    parser.add_argument("table", type=Path, help="a CSV file with the columns audio and text")
    parser.add_argument("--clips", type=int, default=16)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    clips, _ = read_table(args.table, args.clips)
    peer = transformers.WhisperForConditionalGeneration.from_pretrained(args.model, attn_implementation="eager").eval()
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(args.model)
    model, variables, tokenizer = tj.load(args.model)
    transcriber, apply = tj.Transcriber(model, variables, tokenizer), jax.jit(model.apply)
    asked = {"language": "en"} if peer.generation_config.is_multilingual else {}

    features, logits, exact, starts = [], [], [], []
    for clip, transcript in zip(clips, transcriber.search(clips, language="en"), strict=True):
        inputs = extractor(clip, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)
        theirs = inputs["input_features"]
        features.append(abs(model.features(clip[None]) - theirs.mT.numpy()).max())
        with torch.inference_mode():
            output = peer.generate(**inputs, **asked, return_token_timestamps=True, return_dict_in_generate=True)
            ids, ends = output["sequences"][:, : model.config.max_len], output["token_timestamps"][0].tolist()
            if len(logits) < 4:
                ours = apply(variables, theirs.mT.numpy(), ids.numpy())
                logits.append(abs(ours - (single := peer(theirs, decoder_input_ids=ids).logits.numpy())).max())
                double = peer.double()(theirs.double(), decoder_input_ids=ids).logits.numpy()
                exact.append([abs(np.asarray(ours) - double).max(), abs(single - double).max(), abs(double).max()])
                peer.float()
        # As in transformers' pipeline, a word starts at the time of the token before it.
        their_starts = [
            ends[i] for i, piece in enumerate(tokenizer.pieces(ids[0, 1:].tolist())) if piece[0] == "\u0120"
        ]
        our_starts = [word.start for segment in transcript.segments for word in segment.words]
        if len(our_starts) == len(their_starts):
            starts += list(1000 * abs(np.subtract(our_starts, their_starts)))

    sounds = sounds_without_speech(min(20 * RATE, model.window_samples))
    noisy = [clip + np.random.default_rng(0).normal(0, clip.std(), len(clip)) for clip in clips]
    texts = transcriber.transcribe([*sounds, *noisy], language="en")
    median, tail = np.percentile(starts or [np.nan], [50, 90])
    ours, theirs, largest = np.max(exact, axis=0)
    print_table(
        ["Check", "Result"],
        [
            ("Features: largest difference", f"{max(features):.1e}"),
            ("Logits: largest difference", f"{max(logits):.1e}, of logits up to {largest:.0f}"),
            ("Logits: ours, and transformers', against float64", f"{ours:.1e}, and {theirs:.1e}"),
            ("Word starts: median difference", f"{median:.0f} ms, and 90% within {tail:.0f} ms ({len(starts)} words)"),
            ("Sounds without speech that give text", f"{sum(map(bool, texts[: len(sounds)]))} of {len(sounds)}"),
            ("Clips in equally loud noise that give none", f"{texts[len(sounds) :].count('')} of {len(clips)}"),
        ],
    )


if __name__ == "__main__":
    main()
