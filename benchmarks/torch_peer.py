"""The PyTorch side of `training_speed.py`: length-sorted batches, fused Adam, and fused attention where it exists."""

import random

import torch
from torch import nn
from torch_packed_peer import PackedPeer, with_positions

START_ID = 2


class Peer(nn.Module):
    def __init__(self, vocab_size, d_model, num_heads, num_encoder_layers, num_decoder_layers, d_ff):
        super().__init__()
        self.embedding, self.drop = nn.Embedding(vocab_size, d_model), nn.Dropout(0.1)
        nn.init.normal_(self.embedding.weight, std=d_model**-0.5)
        self.stacks = nn.Transformer(d_model, num_heads, num_encoder_layers, num_decoder_layers, d_ff, batch_first=True)
        # The paper has no dropout inside attention or the feed-forward block, and neither has ours.
        for layer in (*self.stacks.encoder.layers, *self.stacks.decoder.layers):
            layer.dropout = nn.Identity()
        for attention in self.modules():
            if isinstance(attention, nn.MultiheadAttention):
                attention.dropout = 0.0
        angles = torch.arange(2048)[:, None] / 10000 ** (torch.arange(0, d_model, 2) / d_model)
        self.register_buffer("positions", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))

    def forward(self, src, tgt, labels):
        x, y = (
            self.drop(self.embedding(ids) * self.embedding.embedding_dim**0.5 + self.positions[: ids.shape[1]])
            for ids in (src, tgt)
        )
        causal = self.stacks.generate_square_subsequent_mask(tgt.shape[1], src.device)
        hidden = self.stacks(
            x, y, tgt_mask=causal, tgt_is_causal=True, src_key_padding_mask=src == 0, memory_key_padding_mask=src == 0
        )
        logits = hidden.flatten(0, 1) @ self.embedding.weight.T
        return nn.functional.cross_entropy(logits, labels.flatten(), ignore_index=0, label_smoothing=0.1)


def sorted_batches(sources, targets, batch_tokens):
    pairs = sorted(zip(sources, targets, strict=True), key=lambda pair: (len(pair[1]), len(pair[0])))
    batches = [[]]
    for src, labels in pairs:
        if (len(batches[-1]) + 1) * len(labels) > batch_tokens:
            batches.append([])
        batches[-1].append((src, [START_ID, *labels[:-1]], labels))
    random.Random(0).shuffle(batches)
    return batches


def trainer(name, sizes, settings, sources, targets, packed_batches):
    """A function that trains on the same batches at each call, their tokens on each side, and a GPU's peak bytes."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "packed":
        model, batches = PackedPeer(settings.vocab_size, **sizes), [*map(with_positions, packed_batches)]
        forward, counted = torch.compile(model, dynamic=False), (3, 4)
    else:
        model = Peer(settings.vocab_size, **sizes)
        batches = [
            [
                nn.utils.rnn.pad_sequence([*map(torch.tensor, side)], batch_first=True)
                for side in zip(*batch, strict=True)
            ]
            for batch in sorted_batches(sources, targets, settings.batch_tokens)[: settings.steps]
        ]
        forward, counted = torch.compile(model, dynamic=True) if name == "compiled" else model, (0, 2)
    batches = [[tensor.to(device) for tensor in batch] for batch in batches]
    optimizer = torch.optim.Adam(model.to(device).parameters(), 1e-4, (0.9, 0.98), 1e-9, fused=True)
    dtype = torch.float16 if settings.precision == "float16" else torch.bfloat16
    scaler = torch.amp.GradScaler(device, enabled=settings.precision == "float16")

    def train():
        for batch in batches:
            with torch.autocast(device, dtype, enabled=settings.precision != "float32"):
                loss = forward(*batch)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert loss.isfinite()

    counts = [sum(int((batch[side] != 0).sum()) for batch in batches) for side in counted]
    return train, counts, lambda: device == "cuda" and torch.cuda.max_memory_allocated()
