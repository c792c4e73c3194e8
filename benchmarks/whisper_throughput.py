"""Whisper's throughput on one device beside transformers, with random weights and synthetic audio.

Every window is full, and gets a fixed number of tokens by greedy search. The times include the features. On a GPU,
both compute in 16 bits.
"""

import argparse
import statistics

import numpy as np
from measuring import missing, new_process, print_machine, print_table, timed, worker
from synthetic_speech import RATE, WORDS, random_whisper, spoken

SIZES = {
    "toy": {"d_model": 32, "layers": (1, 1), "vocab_size": 400, "max_len": 48, "seconds": 2, "num_mel_bins": 80},
    "turbo": {
        "d_model": 1280,
        "layers": (32, 4),
        "vocab_size": 51866,
        "max_len": 448,
        "seconds": 30,
        "num_mel_bins": 128,
    },
}


def start_ours(size, recordings, tokens):
    import jax

    import transformer_jax as tj
    from transformer_jax.runtime.precision import with_precision

    model, variables, tokenizer, options = random_whisper(**size)
    device = jax.local_devices()[0]
    transcriber = tj.Transcriber(
        with_precision(model, "auto", device), jax.device_put(variables, device), tokenizer, options
    )
    worker.run = lambda: transcriber.transcribe(
        recordings, language="en", raw=True, min_length=tokens, max_length=tokens
    )
    worker.run()


def start_transformers(size, recordings, tokens):
    import torch
    import transformers

    width, (encoder, decoder) = size["d_model"], size["layers"]
    config = transformers.WhisperConfig(
        **{"vocab_size": size["vocab_size"], "d_model": width, "num_mel_bins": size["num_mel_bins"]},
        **{"encoder_layers": encoder, "decoder_layers": decoder, "max_source_positions": 50 * size["seconds"]},
        **{f"{stack}_attention_heads": max(2, width // 64) for stack in ("encoder", "decoder")},
        **{f"{stack}_ffn_dim": 4 * width for stack in ("encoder", "decoder")},
        **{"pad_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 1, "begin_suppress_tokens": None},
    )
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    with torch.device(device):
        model = transformers.WhisperForConditionalGeneration(config).to(dtype).eval()
    extractor = transformers.WhisperFeatureExtractor(size["num_mel_bins"], chunk_length=size["seconds"])

    @torch.inference_mode()
    def run():
        features = extractor(recordings, sampling_rate=RATE, return_tensors="pt", device=device)["input_features"]
        start = torch.ones((len(recordings), 4), dtype=torch.long, device=device)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        # The plain search, because Whisper's would take random tokens for timestamps and start over.
        return transformers.GenerationMixin.generate(
            model, features.to(device, dtype), decoder_input_ids=start, **lengths
        ).tolist()

    worker.run = run
    run()


def seconds_of_a_round():
    return timed(worker.run)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="turbo")
    parser.add_argument("--windows", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=100, help="for each window")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print_machine("torch", "transformers")
    size, random, starts = SIZES[args.size], np.random.default_rng(0), {"ours": start_ours}
    recordings = [spoken(random.choice(WORDS, size["seconds"] * 5 // 2)) for _ in range(args.windows)]
    if reason := missing("torch", "transformers"):
        print(f"transformers is left out: {reason}")
    else:
        starts["transformers"] = start_transformers
    rows = []
    for name, start in starts.items():
        with new_process() as process:
            process.submit(start, size, recordings, args.tokens).result()
            seconds = [process.submit(seconds_of_a_round).result() for _ in range(args.rounds)]
        speeds = [args.windows * size["seconds"] / taken for taken in seconds]
        rows.append((name, f"{statistics.median(speeds):,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f})"))
    print_table(["Engine", "Times real time"], rows)


if __name__ == "__main__":
    main()
