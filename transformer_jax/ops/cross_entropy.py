"""Cross-entropy with label smoothing, and the KL divergence from a teacher: alone, and fused with the output layer."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from transformer_jax.errors import InputError
from transformer_jax.ops.matmul import project
from transformer_jax.ops.mesh_axes import TENSOR_AXIS, axes_that_split, axes_that_split_rows, device_count

# For each device. Matmuls of this size run at full speed, and take half a gigabyte in bfloat16.
_LOGITS_IN_A_CHUNK = 2**28
# A chunk's gradients are taken before the loss scale is known. This weight on each token keeps them in float16's range.
_FLOAT16_TOKEN_WEIGHT = 2.0**8
_IMPOSSIBLE_LOGIT = -1e9

Losses = tuple[Float[Array, ""], dict[str, Float[Array, ""]]]  # The loss to minimize, and its terms by name.


def token_losses(
    logits: Float[Array, "*batch vocab"], labels: Int[Array, "*batch"], label_smoothing: float = 0.0
) -> Float[Array, "*batch"]:
    """Each token's cross-entropy with a target that spreads `label_smoothing` evenly over the vocabulary."""
    logits = logits.astype(jnp.float32)
    # The log-softmax is `logits - logsumexp`. Picking the label's logit by index would make the gradient
    # a scatter into zeros as large as the logits; this sum fuses with the others.
    return jax.nn.logsumexp(logits, axis=-1) - (_target(labels, logits.shape[-1], label_smoothing) * logits).sum(-1)


def cross_entropy(
    logits: Float[Array, "*batch vocab"],
    labels: Int[Array, "*batch"],
    mask: Shaped[Array, "*batch"] | None = None,
    *,
    label_smoothing: float = 0.0,
) -> Float[Array, ""]:
    """The mean loss of the tokens where `mask` is true or non-zero, in float32; 0 if there are none.

    A negative label, such as -100, is left out. A label past the vocabulary gives NaN.
    """
    labels = _for_each_token("labels", labels, logits)
    is_real = counted(labels, _for_each_token("mask", True if mask is None else mask, logits))
    losses = jnp.where(is_real, token_losses(logits, labels, label_smoothing), 0)
    return losses.sum() / jnp.maximum(is_real.sum(), 1) + _nan_if_past(logits.shape[-1], labels, is_real)


def kl_divergence(
    logits: Float[Array, "*batch vocab"],
    teacher_logits: Float[Array, "*batch teacher_vocab"],
    mask: Shaped[Array, "*batch"] | None = None,
    *,
    temperature: float = 1.0,
) -> Float[Array, ""]:
    """The mean of KL(teacher || student) over the tokens where `mask` is true or non-zero; 0 if there are none.

    Both models' logits are divided by `temperature`, and the result is multiplied by its square, which keeps the size
    of the gradient. The teacher gets no gradient. Either model may have unused logits after those of the vocabulary.
    """
    is_real = _for_each_token("mask", True if mask is None else mask, logits).astype(bool)
    divergences, _ = _divergences_and_gradients(logits, jax.lax.stop_gradient(teacher_logits), temperature)
    return jnp.where(is_real, divergences, 0).sum() / jnp.maximum(is_real.sum(), 1)


def counted(labels: Array, mask: Array) -> Bool[Array, "*batch"]:
    return jnp.asarray(mask, bool) & (labels >= 0)


def output_cross_entropy(
    x: Float[Array, "batch length d_model"],
    kernel: Float[Array, "d_model vocab"],
    bias: Float[Array, "vocab"] | None,
    labels: Int[Array, "batch length"],
    mask: Shaped[Array, "batch length"],
    label_smoothing: float = 0.0,
    dtype: DTypeLike | None = None,
) -> Float[Array, ""]:
    """`cross_entropy(x @ kernel + bias, ...)`, with the logits computed a chunk at a time in the dtype of `x`.

    It saves the memory of the logits. `dtype` is the compute dtype of the matmul, by default that of `x`.
    """
    return output_losses(x, kernel, bias, labels, mask, label_smoothing, x.dtype if dtype is None else dtype)[0]


class TeacherOutput(struct.PyTreeNode):
    """A teacher's logits as `x @ kernel + bias` with a matmul in `dtype`, and the settings of their KL divergence."""

    x: Float[Array, "batch length teacher_d_model"]
    kernel: Float[Array, "teacher_d_model teacher_vocab"]
    bias: Float[Array, "teacher_vocab"] | None
    dtype: DTypeLike = struct.field(pytree_node=False)
    weight: float = struct.field(pytree_node=False)
    temperature: float = struct.field(pytree_node=False)


def mix_losses(with_labels: Array, with_teacher: Array, teacher_weight: float) -> Array:
    return (1 - teacher_weight) * with_labels + teacher_weight * with_teacher


def output_losses(
    x: Float[Array, "batch length d_model"],
    kernel: Float[Array, "d_model vocab"],
    bias: Float[Array, "vocab"] | None,
    labels: Int[Array, "batch length"],
    mask: Shaped[Array, "batch length"],
    label_smoothing: float,
    dtype: DTypeLike,
    teacher: TeacherOutput | None = None,
) -> Losses:
    """`output_cross_entropy`, mixed with the `kl_divergence` from a teacher, whose logits are chunked in the same way.

    The terms are named "loss" and "kl_divergence". They are for logging, and have no gradient.
    """
    parts = device_count(axes_that_split_rows(len(x)))
    tokens, columns = (
        labels.size // parts,
        kernel.shape[1] / device_count(axes_that_split((TENSOR_AXIS,), kernel.shape[1])),
    )
    count = math.ceil(tokens * columns * (1 if teacher is None else 2) / _LOGITS_IN_A_CHUNK)

    def in_chunks(array: Array) -> Array:
        """Each device has a part of every chunk. XLA would copy the logits to make their rows a multiple of 8."""
        parts_of_rows = array.reshape(parts, tokens, *array.shape[2:])
        padded = jnp.pad(parts_of_rows, [(0, 0), (0, -tokens % (8 * count))] + [(0, 0)] * (array.ndim - 2))
        return padded.reshape(parts, count, -1, *array.shape[2:]).swapaxes(0, 1).reshape(count, -1, *array.shape[2:])

    is_real = counted(labels, mask)
    total = jnp.maximum(is_real.sum(), 1)
    scale = total * _FLOAT16_TOKEN_WEIGHT if x.dtype == jnp.float16 else 1
    weights = (is_real * scale / total).astype(jnp.float32)
    teacher = teacher and jax.lax.stop_gradient(teacher.replace(x=in_chunks(teacher.x)))
    sums = _chunked(label_smoothing, dtype, in_chunks(x), kernel, bias, in_chunks(labels), in_chunks(weights), teacher)
    nan_or_zero = _nan_if_past(kernel.shape[1], labels, is_real)
    loss, terms = jax.tree.map(lambda value: value / scale + nan_or_zero, sums)
    return loss, jax.lax.stop_gradient(terms)


def _for_each_token(name: str, values: ArrayLike, logits: Array) -> Array:
    try:
        return jnp.broadcast_to(jnp.asarray(values), logits.shape[:-1])
    except ValueError:
        shapes = f"{list(logits.shape[:-1])}, one for each row of logits, not {list(jnp.shape(values))}"
        raise InputError(f"{name} must have shape {shapes}") from None


def _nan_if_past(vocab_size: int, labels: Array, is_real: Array) -> Array:
    """No error can be raised under `jit`. On a mesh, a count joins the other sums in one collective."""
    return jnp.where((is_real & (labels.astype(jnp.int32) >= vocab_size)).sum() > 0, jnp.nan, 0)


def _target(labels: Array, vocab_size: int, label_smoothing: float) -> Array:
    is_label = jnp.arange(vocab_size) == labels[..., None]
    return jnp.where(is_label, 1 - label_smoothing, 0) + label_smoothing / vocab_size


def _divergences_and_gradients(logits: Array, teacher_logits: Array, temperature: float) -> tuple[Array, Array]:
    """Each token's term of `kl_divergence`, and that term's gradient with respect to `logits`."""
    # Models with one tokenizer may pad their embedding matrices differently, as T5 does from 32,100 to 32,128 rows.
    teacher_logits = teacher_logits[..., : logits.shape[-1]].astype(jnp.float32)
    padding = [(0, 0)] * (logits.ndim - 1) + [(0, logits.shape[-1] - teacher_logits.shape[-1])]
    log_teacher = jax.nn.log_softmax(jnp.pad(teacher_logits, padding, constant_values=_IMPOSSIBLE_LOGIT) / temperature)
    log_student = jax.nn.log_softmax(logits.astype(jnp.float32) / temperature)
    teacher = jnp.exp(log_teacher)
    divergences = jnp.where(teacher == 0, 0, teacher * (log_teacher - log_student)).sum(-1)
    return temperature**2 * divergences, temperature * (jnp.exp(log_student) - teacher)


def _row_sums(logits: Array, terms: Array) -> tuple[Array, Array]:
    return jax.nn.logsumexp(logits, axis=-1), terms.sum(axis=-1)


@jax.custom_jvp
def _in_one_pass(logits: Array, terms: Array) -> tuple[Array, Array]:
    """`_row_sums` with a running maximum (Milakov and Gimelshein, 2018), which reads the logits only once."""

    def join(first: tuple, second: tuple) -> tuple:
        top = jnp.maximum(first[0], second[0])
        return top, first[1] * jnp.exp(first[0] - top) + second[1] * jnp.exp(second[0] - top), first[2] + second[2]

    empty = (jnp.finfo(jnp.float32).min, jnp.float32(0), jnp.float32(0))
    top, total, sums = jax.lax.reduce((logits, jnp.ones_like(logits), terms), empty, join, (logits.ndim - 1,))
    return top + jnp.log(total), sums


_in_one_pass.defjvp(functools.partial(jax.jvp, _row_sums))


def _losses_and_gradients(
    label_smoothing: float,
    dtype: DTypeLike,
    x: Array,
    kernel: Array,
    bias: Array | None,
    labels: Array,
    weights: Array,
    teacher: TeacherOutput | None,
) -> tuple[Losses, tuple]:
    """A chunk's gradients are taken together with its logits, so the logits are neither saved nor recomputed."""

    def add_chunk(totals: tuple, chunk: tuple) -> tuple[tuple, Array]:
        x, labels, weights, teacher_x = chunk
        rounded, vjp = jax.vjp(functools.partial(project, dtype=dtype, result_dtype=x.dtype), x, kernel, bias)
        logits = rounded.astype(jnp.float32)
        target = _target(labels, kernel.shape[1], label_smoothing)
        log_total, expected = jax.lax.platform_dependent(logits, target * logits, cuda=_in_one_pass, default=_row_sums)
        terms, d_logits = {"loss": log_total - expected}, jnp.exp(logits - log_total[..., None]) - target
        if teacher:
            teacher_logits = project(teacher_x, teacher.kernel, teacher.bias, teacher.dtype, teacher_x.dtype)
            terms["kl_divergence"], d_kl = _divergences_and_gradients(logits, teacher_logits, teacher.temperature)
            d_logits = mix_losses(d_logits, d_kl, teacher.weight)
        sums = {name: jnp.where(weights != 0, weights * term, 0).sum() for name, term in terms.items()}
        x_gradient, *gradients = vjp((weights[..., None] * d_logits).astype(x.dtype))
        return jax.tree.map(jnp.add, totals, (sums, *gradients)), x_gradient

    no_terms = dict.fromkeys(["loss", "kl_divergence"] if teacher else ["loss"], jnp.float32(0))
    zeros = jax.tree.map(jnp.zeros_like, (no_terms, kernel, bias))
    (terms, *gradients), x_gradient = jax.lax.scan(add_chunk, zeros, (x, labels, weights, teacher and teacher.x))
    loss = mix_losses(terms["loss"], terms["kl_divergence"], teacher.weight) if teacher else terms["loss"]
    return (loss, terms), (x_gradient, *gradients)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _chunked(label_smoothing: float, dtype: DTypeLike, *arguments: Any) -> Losses:
    return _losses_and_gradients(label_smoothing, dtype, *arguments)[0]


def _backward(_: float, __: DTypeLike, gradients: tuple, cotangents: Losses) -> tuple:
    scaled = jax.tree.map(lambda gradient: (cotangents[0] * gradient).astype(gradient.dtype), gradients)
    return *scaled, None, None, None


_chunked.defvjp(_losses_and_gradients, _backward)
