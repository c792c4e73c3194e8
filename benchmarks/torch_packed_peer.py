"""The strongest PyTorch peer of `training_speed.py`: our model on our packed batches.

Its shapes are static, and it has `scaled_dot_product_attention`, autocast, fused Adam and `torch.compile`.
"""

import torch
from torch import nn
from torch.nn import functional

DROPOUT, LABEL_SMOOTHING = 0.1, 0.1


class Attention(nn.Module):
    """Self-attention has one matmul for Q, K and V, and cross-attention has one for K and V."""

    def __init__(self, d_model, num_heads, is_cross):
        super().__init__()
        self.d_head = d_model // num_heads
        self.input = nn.Linear(d_model, d_model * (1 if is_cross else 3))
        self.memory = nn.Linear(d_model, 2 * d_model) if is_cross else None
        self.output = nn.Linear(d_model, d_model)

    def forward(self, x, mask, memory=None):
        parts = self.input(x).chunk(3, -1) if memory is None else (self.input(x), *self.memory(memory).chunk(2, -1))
        heads = (part.unflatten(-1, (-1, self.d_head)).transpose(1, 2) for part in parts)
        return self.output(functional.scaled_dot_product_attention(*heads, mask).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, d_model, num_heads, d_ff, in_decoder):
        super().__init__()
        self.self_attention = Attention(d_model, num_heads, False)
        self.cross_attention = Attention(d_model, num_heads, True) if in_decoder else None
        self.feed_forward = nn.Sequential(nn.Linear(d_model, d_ff), nn.ReLU(), nn.Linear(d_ff, d_model))
        self.norms, self.drop = nn.ModuleList(nn.LayerNorm(d_model) for _ in range(2 + in_decoder)), nn.Dropout(DROPOUT)

    def forward(self, x, mask, memory=None, memory_mask=None):
        x = self.norms[0](x + self.drop(self.self_attention(x, mask)))
        if memory is not None:
            x = self.norms[1](x + self.drop(self.cross_attention(x, memory_mask, memory)))
        return self.norms[-1](x + self.drop(self.feed_forward(x)))


class PackedPeer(nn.Module):
    def __init__(self, vocab_size, d_model, num_heads, num_encoder_layers, num_decoder_layers, d_ff):
        super().__init__()
        self.embedding, self.drop = nn.Embedding(vocab_size, d_model), nn.Dropout(DROPOUT)
        nn.init.normal_(self.embedding.weight, std=d_model**-0.5)
        self.bias = nn.Parameter(torch.zeros(vocab_size))
        self.encoder = nn.ModuleList(Layer(d_model, num_heads, d_ff, False) for _ in range(num_encoder_layers))
        self.decoder = nn.ModuleList(Layer(d_model, num_heads, d_ff, True) for _ in range(num_decoder_layers))
        angles = torch.arange(4096)[:, None] / 10000 ** (torch.arange(0, d_model, 2) / d_model)
        self.register_buffer("sinusoids", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))

    def forward(self, src, tgt, labels, src_segments, tgt_segments, src_positions, tgt_positions):
        memory, x = self.embed(src, src_positions), self.embed(tgt, tgt_positions)
        mask = same_sentence(src_segments, src_segments)
        for layer in self.encoder:
            memory = layer(memory, mask)
        mask, memory_mask = same_sentence(tgt_segments, tgt_segments).tril(), same_sentence(tgt_segments, src_segments)
        for layer in self.decoder:
            x = layer(x, mask, memory, memory_mask)
        logits = functional.linear(x.flatten(0, 1), self.embedding.weight, self.bias)
        labels = labels.masked_fill(tgt_segments == 0, -100).flatten()
        return functional.cross_entropy(logits, labels, label_smoothing=LABEL_SMOOTHING)

    def embed(self, ids, positions):
        return self.drop(self.embedding(ids) * self.embedding.embedding_dim**0.5 + self.sinusoids[positions])


def same_sentence(queries, keys):
    """Padding sees every key, so that no row is empty."""
    return (queries[:, None, :, None] == keys[:, None, None, :]) | (queries == 0)[:, None, :, None]


def with_positions(batch):
    """A batch's arrays as tensors, and then each side's positions within its sentences."""
    tensors = [torch.from_numpy(array).long() for array in batch]
    for segments in tensors[3:]:
        index = torch.arange(segments.shape[1])
        tensors.append(index - (index * (segments != segments.roll(1, 1))).cummax(1).values)
    return tensors
