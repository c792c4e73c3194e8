"""Fine-tuning throughput of a published T5 on Multi30k, beside transformers, in target tokens per second.

Both train every weight in float32 with Adam and the model's own dropout, on batches of the same number of target
positions. transformers gets length-sorted batches, fused Adam, and `scaled_dot_product_attention`.
"""

import argparse
import functools
import tempfile
from pathlib import Path

import numpy as np
from measuring import backend, in_new_process, print_machine, print_table, worker
from training_speed import HEADER, Repeated, packed_batches, start_our_run, take_turns, tune_like_the_train_command


def read_pairs(settings):
    """The model's config, and the ids of the sources and of the targets."""
    from transformer_jax.data.readers.text import read_aligned
    from transformer_jax.inference.load_model import read_bundle

    bundle = read_bundle(settings.model).with_source_prefix("translate English to German:")
    sources, targets = read_aligned(settings.data / "train.en.gz", settings.data / "train.de.gz")
    return bundle.model.config, bundle.tokenizer.encode_all(sources), bundle.tokenizer.encode_all(targets, target=True)


def start_ours(settings, config, sources, targets, folder):
    tune_like_the_train_command()
    training = {"init_from": settings.model, "max_steps": 10**6, "log_every": settings.steps, "precision": "float32"}
    training |= {"optimizer": "adam", "learning_rate": 1e-4, "label_smoothing": 0}
    batches = packed_batches(settings, config.d_model, sources, targets, 4)
    start_our_run({"output_dir": folder, "training": training}, batches=Repeated(batches))
    return np.sum([[np.count_nonzero(b.src_segments), np.count_nonzero(b.tgt_segments)] for b in batches], axis=0)


def start_peer(settings, sources, targets):
    import torch
    import transformers
    from torch_peer import sorted_batches

    transformers.logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(settings.model, dtype=torch.float32).to(device).train()
    for name, module in model.named_modules():
        if name.endswith("DenseReluDense"):  # Ours has no dropout inside the feed-forward block.
            module.dropout = torch.nn.Identity()
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    batches = sorted_batches(sources, targets, settings.batch_tokens)[: settings.steps]

    def padded(batch, side, value):
        rows = [torch.tensor(pair[side]) for pair in batch]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value).to(device)

    tensors = [(padded(batch, 0, 0), padded(batch, 2, -100)) for batch in batches]

    def train():
        for source, labels in tensors:
            loss = model(source, source != 0, labels=labels, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert loss.isfinite()

    worker.run, worker.peak_bytes = train, lambda: device == "cuda" and torch.cuda.max_memory_allocated()
    train()
    return [sum(len(pair[side]) for batch in batches for pair in batch) for side in (0, 2)]


def main():
    from transformer_jax.training.flops import transformer_flops

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", default="data/multi30k", help="from `download multi30k`")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--batch-tokens", type=int, default=2304, help="the default for Multi30k")
    parser.add_argument("--steps", type=int, default=3, help="in each round")
    parser.add_argument("--rounds", type=int, default=3)
    settings = parser.parse_args(namespace=argparse.Namespace(wmt_lengths=False))
    settings.on_gpu, gflops = in_new_process(backend) == "gpu", print_machine("torch", "transformers")
    config, *pairs = in_new_process(read_pairs, settings)
    with tempfile.TemporaryDirectory() as folder:
        starts = {"ours": (start_ours, settings, config, *pairs, folder), "allocator": (start_peer, settings, *pairs)}
        print_table(HEADER, list(take_turns(starts, settings, functools.partial(transformer_flops, config), gflops)))


if __name__ == "__main__":
    main()
