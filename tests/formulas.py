"""The model from its formulas, in float64 NumPy, for one unpadded sentence at a time."""

import math

import numpy as np

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
}


def softmax(x):
    exponentials = np.exp(x - x.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def linear(p, x):
    return np.asarray(x, np.float64) @ p["kernel"] + p.get("bias", 0)


def sinusoids(length, d):
    def entry(position, column):
        return (math.cos if column % 2 else math.sin)(position / 10000 ** ((column - column % 2) / d))

    return np.array([[entry(position, column) for column in range(d)] for position in range(length)])


def norm(c, p, x):
    x = np.asarray(x, np.float64)
    if c.norm == "rms":
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + c.norm_epsilon) * p["scale"]
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + c.norm_epsilon) * p["scale"] + p["bias"]


def rotated(x, base):
    half = x.shape[1] // 2
    turned = (x[:, :half] + 1j * x[:, half:]) * np.exp(1j * np.outer(range(len(x)), base ** (-np.arange(half) / half)))
    return np.hstack([turned.real, turned.imag])


def bucket(c, offset, bidirectional):
    count = c.relative_buckets // 2 if bidirectional else c.relative_buckets
    distance, near = abs(offset) if bidirectional else max(-offset, 0), count // 2
    if distance >= near:
        distance = near + int(math.log(distance / near, c.relative_max_distance / near) * (count - near))
    return min(distance, count - 1) + (count if bidirectional and offset > 0 else 0)


def attention(c, p, x, memory, mask=True, bias=None, rotary=False):
    """The output and each head's weights."""
    width, heads, weights = c.d_head or c.d_model // c.num_heads, [], []
    for head in range(c.num_heads):
        group = head // (c.num_heads // (c.num_kv_heads or c.num_heads))
        q = linear(p["query"], x)[:, head * width :][:, :width]
        k, v = (linear(p[name], memory)[:, group * width :][:, :width] for name in ("key", "value"))
        if rotary:
            q, k = rotated(q, c.rotary_base), rotated(k, c.rotary_base)
        scores = q @ k.T / (math.sqrt(width) if c.scale_attention else 1) + (0 if bias is None else bias[..., head])
        weights.append(softmax(np.where(mask, scores, -np.inf)))
        heads.append(weights[-1] @ v)
    return linear(p["output"], np.hstack(heads)), np.stack(weights)


def feed_forward(c, p, x):
    if "experts" in p:
        return np.stack([mixture(c, p, token) for token in x])
    activate, hidden = ACTIVATIONS[c.activation], linear(p["hidden"], x)
    return linear(p["output"], activate(linear(p["gate"], x)) * hidden if c.gated else activate(hidden))


def mixture(c, p, token):
    probabilities = softmax(linear(p["router"], token))
    total = 0
    for e in np.argsort(-probabilities)[: c.experts_per_token]:
        expert = {
            layer: {name: weight[e] for name, weight in stacked.items()} for layer, stacked in p["experts"].items()
        }
        total += probabilities[e] * feed_forward(c, expert, token)
    return total


def layer(c, p, x, memory=None, bias=None):
    """A decoder layer if there is a memory, else an encoder layer."""
    mask = True if memory is None else np.tri(len(x), dtype=bool)
    blocks = {
        "self_attention": lambda p, x: attention(c, p, x, x, mask, bias, c.positions == "rotary")[0],
        "cross_attention": lambda p, x: attention(c, p, x, memory)[0],
        "feed_forward": lambda p, x: feed_forward(c, p, x),
    }
    for name, block in blocks.items():
        if name in p and c.pre_norm:
            x = x + block(p[name], norm(c, p[f"{name}_norm"], x))
        elif name in p:
            x = norm(c, p[f"{name}_norm"], x + block(p[name], x))
    return x


def stack(c, p, x, memory=None):
    bias, places = None, range(len(x))
    if c.positions == "relative":
        bias = p["relative_bias"]["embedding"][
            np.array([[bucket(c, k - q, memory is None) for k in places] for q in places])
        ]
    for index in range(c.num_encoder_layers if memory is None else c.num_decoder_layers):
        x = layer(c, p[f"layers_{index}"], x, memory, bias)
    return norm(c, p["final_norm"], x) if c.final_norm or (c.pre_norm and c.final_norm is None) else x


def table(c, p, side):
    rows = np.array((p["shared_embedding"] if c.share_embeddings else p[side]["tokens"])["embedding"], np.float64)
    if c.padding_idx is not None:
        rows[c.padding_idx] = 0
    return rows


def embed(c, p, side, ids):
    x, waves = (
        table(c, p, side)[ids] * (math.sqrt(c.d_model) if c.scale_embeddings else 1),
        sinusoids(len(ids), c.d_model),
    )
    if c.positions == "learned":
        x = x + p[side]["positions"]["embedding"][: len(ids)]
    x = x + {"sinusoidal": waves, "sines_then_cosines": np.hstack([waves[:, ::2], waves[:, 1::2]])}.get(c.positions, 0)
    return norm(c, p[side]["norm"], x) if c.embedding_norm else x


def transformer(c, p, src, tgt):
    memory = stack(c, p["encoder"], embed(c, p, "src_embedding", src))
    x = stack(c, p["decoder"], embed(c, p, "tgt_embedding", tgt), memory)
    kernel = table(c, p, "tgt_embedding").T if c.tie_output else p["output"]["kernel"]
    return x / (math.sqrt(c.d_model) if c.scale_output else 1) @ kernel + (p["output"]["bias"] if c.output_bias else 0)
