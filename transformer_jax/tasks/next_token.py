"""The loss of the text tasks: the cross-entropy of the next token, and distillation from a teacher."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax

from transformer_jax.data.batching.batches import Batch, field_of
from transformer_jax.errors import InputError
from transformer_jax.model.base import Model
from transformer_jax.model.transformer import OutputOperands, Transformer
from transformer_jax.model.variants.decoder_only import LanguageModel
from transformer_jax.ops.cross_entropy import (
    Losses,
    TeacherOutput,
    counted,
    cross_entropy,
    kl_divergence,
    mix_losses,
    output_losses,
)
from transformer_jax.registry import register
from transformer_jax.runtime.precision import dtypes_of
from transformer_jax.tasks.task import separable_loss
from transformer_jax.tasks.teacher import Teacher

BALANCE_WEIGHT = 0.01


@register("loss", "cross_entropy")
@separable_loss
def next_token_loss(
    model: Model,
    variables: dict,
    batch: Any,
    key: jax.Array | None,
    label_smoothing: float = 0.0,
    balance_weight: float = 0.0,
    teacher: Teacher | None = None,
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The default loss, for a `Batch` or a dict with its keys. A `key` turns dropout on.

    If `src_segments` is None, each row is one pair whose source has no padding, and attention needs no mask.

    Returns the mean over real target tokens plus the auxiliary losses of a mixture of experts, and metrics in which
    `loss` is the cross-entropy alone. With a `teacher`, the mean mixes the cross-entropy with the `kl_divergence`,
    which is a metric too.
    """
    # In validation, other fields may be there for the loss that trains.
    if key is not None and isinstance(batch, Mapping) and (unread := sorted(batch.keys() - Batch._fields)):
        warnings.warn(f"batch[{unread[0]!r}] has no effect: only a custom loss can read it", stacklevel=1)
    batch, train = _as_batch(batch, model), key is not None
    rngs = None if key is None else {"dropout": key}
    apply: Any = functools.partial(model.apply, variables, rngs=rngs, mutable="losses")
    if teacher is not None:
        _check_teacher(teacher, model)
    if _fuses_output_layer(model, teacher):
        operands, sown = apply(batch, train, method=_output_operands)
        loss, metrics = _fused_losses(operands, model, batch, label_smoothing, teacher)
    else:
        logits, sown = _logits(apply, batch, train)
        loss, metrics = _plain_losses(logits, batch, label_smoothing, teacher)
    auxiliary = jax.tree.leaves(sown)
    if not auxiliary and balance_weight not in (0, BALANCE_WEIGHT):
        warnings.warn("balance_weight has no effect: the model has no experts", stacklevel=1)
    return loss + balance_weight * sum(auxiliary) / max(1, len(auxiliary)), metrics


def _as_batch(tree: Any, model: Model) -> Batch:
    batch = Batch(*(field_of(tree, name) for name in Batch._fields))
    decoder_only = not getattr(model, "has_encoder", True)
    if decoder_only and batch.src is not None:
        raise InputError("a language model takes no src; make_batches(None, texts, ...) makes its batches")
    needed = [name for name in Batch._fields if not (decoder_only and name.startswith("src"))]
    # Forgetting the key must not pass for saying that the sources have no padding.
    has_full_sources = "src_segments" in tree if isinstance(tree, Mapping) else hasattr(tree, "src_segments")
    needed = [name for name in needed if not (name == "src_segments" and has_full_sources)]
    if missing := [name for name in needed if getattr(batch, name) is None]:
        raise InputError(
            f"the batch has no {missing[0]}; this loss takes a Batch or a dict with {', '.join(needed)}, "
            "and other batches need a custom loss"
        )
    return batch


def _packing(batch: Batch) -> dict[str, Any]:
    """An encoder-decoder's segment arguments. In an unpacked row, causality already hides the target's padding."""
    is_packed = batch.src_segments is not None
    return {"src_segments": batch.src_segments, "tgt_segments": batch.tgt_segments if is_packed else None}


def _check_teacher(teacher: Teacher, student: Model) -> None:
    if not isinstance(teacher, Teacher):
        raise InputError(f"this loss needs its teacher as a tj.Teacher, not a {type(teacher).__name__}")
    kind = Transformer if getattr(student, "has_encoder", True) else LanguageModel
    if not isinstance(teacher.model, kind | type(student)):
        raise InputError(
            f"the teacher reads the student's batches, so it must be a {kind.__name__}, "
            f"not a {type(teacher.model).__name__}"
        )


# From whole logits, which any model gives.


def _logits(apply: Callable, batch: Batch, train: bool) -> Any:
    if batch.src is None:
        return apply(batch.tgt, segments=batch.tgt_segments, train=train)
    return apply(batch.src, batch.tgt, **_packing(batch), train=train)


def _plain_losses(logits: jax.Array, batch: Any, label_smoothing: float, teacher: Teacher | None) -> Losses:
    loss = cross_entropy(logits, batch.labels, batch.tgt_segments, label_smoothing=label_smoothing)
    if teacher is None:
        return loss, {"loss": loss}
    is_real = counted(batch.labels, batch.tgt_segments)
    divergence = kl_divergence(logits, _logits(teacher, batch, False), is_real, temperature=teacher.temperature)
    return mix_losses(loss, divergence, teacher.weight), {"loss": loss, "kl_divergence": divergence}


# With the output layer inside the loss, so that the logits of a whole batch are never stored.


def _fuses_output_layer(model: Model, teacher: Teacher | None) -> bool:
    if teacher is None:
        return _has_linear_output(model) and dtypes_of(model)[1].itemsize == 2
    return _has_linear_output(model) and _has_linear_output(teacher.model)


def _has_linear_output(model: Model) -> bool:
    """The fused loss bypasses these methods, so a subclass that overrides one must compute its logits itself."""
    names = ("apply", "__call__", "decode", "logits")
    base = Transformer if getattr(model, "has_encoder", True) else LanguageModel
    inherits = all(getattr(type(model), name, None) is getattr(base, name, None) for name in names)
    return inherits and not model.config.logit_softcap


def _output_operands(model: Any, batch: Batch, train: bool) -> OutputOperands:
    if batch.src is None:
        return model.output_operands(model.hidden_states(batch.tgt, None, batch.tgt_segments, train))
    memory = model.encode(batch.src, None, src_segments=batch.src_segments, train=train)
    return model.output_operands(model.hidden_states(batch.tgt, memory, **_packing(batch), train=train))


def _fused_losses(
    operands: OutputOperands, model: Model, batch: Any, label_smoothing: float, teacher: Teacher | None
) -> Losses:
    teacher_output = None
    if teacher is not None:
        x, kernel, bias = teacher(batch, False, method=_output_operands)
        teacher_output = TeacherOutput(
            x, kernel, bias, dtypes_of(teacher.model)[0], teacher.weight, teacher.temperature
        )
    dtype = dtypes_of(model)[0]
    return output_losses(*operands, batch.labels, batch.tgt_segments, label_smoothing, dtype, teacher_output)
