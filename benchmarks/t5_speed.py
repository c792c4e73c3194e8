"""Pretraining throughput of `configs/t5-base.yaml` on one device, beside transformers' T5 of the same sizes.

Ours is the whole run, which reads Multi30k's text and corrupts it. The peers get batches of random ids of the same
shape, which are on the device already. They have `scaled_dot_product_attention`, autocast and fused AdamW, because
PyTorch has no fused Adafactor. Its moments add 2 GB. The peer "compiled" also has `torch.compile`.
"""

import argparse
import functools
import tempfile
from pathlib import Path

from measuring import backend, in_new_process, print_machine, print_table, worker
from training_speed import HEADER, start_our_run, take_turns, tune_like_the_train_command

CONFIG = Path(__file__).parents[1] / "configs" / "t5-base.yaml"


def start_ours(config, tokens):
    tune_like_the_train_command()
    start_our_run(config)
    return tokens


def start_peer(name, ours, shape, steps, tokens):
    import torch
    import transformers

    config = transformers.T5Config(
        vocab_size=ours.tgt_vocab_size,
        d_model=ours.d_model,
        d_kv=ours.head_width,
        d_ff=ours.d_ff,
        num_layers=ours.num_encoder_layers,
        num_decoder_layers=ours.num_decoder_layers,
        num_heads=ours.num_heads,
        dropout_rate=ours.dropout,
        feed_forward_proj="gated-gelu_pytorch_tanh",  # One kernel, where T5 1.1's "gelu_new" takes several.
        decoder_start_token_id=0,
    )
    device, (rows, *lengths) = "cuda" if torch.cuda.is_available() else "cpu", shape
    with torch.device(device):
        model = transformers.T5ForConditionalGeneration(config).train()
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())  # T5 1.1 does not tie it.
        batches = [[torch.randint(2, config.vocab_size, (rows, length)) for length in lengths] for _ in range(steps)]

    def loss_of(source, labels):
        return model(source, labels=labels, use_cache=False).loss

    forward = torch.compile(loss_of, dynamic=False) if name == "compiled" else loss_of
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def train():
        for batch in batches:
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = forward(*batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert loss.isfinite()

    worker.run, worker.peak_bytes = train, lambda: device == "cuda" and torch.cuda.max_memory_allocated()
    train()
    return tokens


def main():
    from transformer_jax.config.loading import read_settings, validated
    from transformer_jax.config.resolve import resolve
    from transformer_jax.data.batching.span_corruption import Counts, Denoiser
    from transformer_jax.training.flops import transformer_flops

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", default="data/multi30k", help="from `download multi30k`")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="such as training.attention=plain")
    parser.add_argument("--steps", type=int, default=8, help="in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", nargs="*", choices=["eager", "compiled"], default=["compiled"])
    args = parser.parse_args()
    args.on_gpu, gflops = in_new_process(backend) == "gpu", print_machine("torch", "transformers")
    with tempfile.TemporaryDirectory() as folder:
        overrides = [f"output_dir={folder}", f"data.train={args.data / 'train.de.gz'}", "data.split.valid=0"]
        settings = read_settings(str(CONFIG), [*overrides, f"training.log_every={args.steps}", *args.set])
        config = resolve(validated(settings))
        vocabulary = dict.fromkeys(("src_vocab_size", "tgt_vocab_size"), config.tokenizer.vocab_size)
        model, source = config.architecture(**vocabulary), config.data.max_length
        target = Counts.for_source(source, Denoiser()).target_length
        rows = config.training.batch_tokens_per_device // target
        tokens = args.steps * rows * source, args.steps * rows * target
        starts = {"ours": (start_ours, settings, tokens)}
        starts |= {name: (start_peer, name, model, (rows, source, target), args.steps, tokens) for name in args.peers}
        print_table(HEADER, list(take_turns(starts, args, functools.partial(transformer_flops, model), gflops)))


if __name__ == "__main__":
    main()
