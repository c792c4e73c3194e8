"""The teacher of token-level distillation (Hinton et al., 2015), and what it must have in common with its student."""

import itertools
from typing import Any

from flax import struct
from jax.sharding import Mesh

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import InputError
from transformer_jax.model.base import Model
from transformer_jax.runtime import sharding


class Teacher(struct.PyTreeNode):
    """A fixed model to distill from. It is a pytree of its variables, so it can be an argument of a step.

    Attributes:
        model, variables: As `load` gives them.
        weight: The weight of the KL divergence from the teacher. The cross-entropy with the labels has the rest.
        temperature: As in `kl_divergence`.
    """

    model: Model = struct.field(pytree_node=False)
    variables: dict
    weight: float = struct.field(pytree_node=False, default=0.5)
    temperature: float = struct.field(pytree_node=False, default=1.0)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        """`model.apply(variables, ...)`."""
        return self.model.apply(self.variables, *inputs, **options)


def gather_teacher_on_use(teacher: Any, mesh: Mesh | None, rules: sharding.Rules | None) -> Any:
    """Under FSDP, makes a `Teacher` all-gather each weight when a layer reads it. Other pytrees stay as they are."""
    if mesh is None or not isinstance(teacher, Teacher):
        return teacher
    stored = sharding.shardings(teacher.variables, mesh, sharding.SHARDING_RULES if rules is None else rules)
    return teacher.replace(variables=sharding.all_gather_on_use(teacher.model, teacher.variables, stored))


def require_same_vocabulary(teacher: Bundle, student: Bundle, name: str) -> None:
    """The teacher reads the student's batches, so each id must stand for the same token in both."""
    if difference := _difference(teacher, student):
        raise InputError(
            f"training.teacher ({name}) must have the student's vocabulary, but {difference}. Set training.init_from "
            "to the teacher or to a model with its tokenizer, or leave training.init_from and tokenizer.path unset"
        )


def require_same_prefix(teacher: Bundle, student: Bundle, name: str) -> None:
    prefix = teacher.tokenizer and teacher.tokenizer.source_prefix
    if prefix and student.tokenizer and prefix != student.tokenizer.source_prefix:
        raise InputError(
            f"training.teacher ({name}) was trained with the source prefix {prefix!r}, and it reads the student's "
            "sources; set data.source_prefix to that prefix"
        )


def _difference(teacher: Bundle, student: Bundle) -> str | None:
    if student.tokenizer is None:
        sizes = [bundle.model.config.tgt_vocab_size for bundle in (teacher, student)]
        return None if sizes[0] == sizes[1] else f"it has {sizes[0]:,} ids and the student has {sizes[1]:,}"
    if teacher.tokenizer is None:
        return "it was saved without a tokenizer"
    tokenizers = (teacher.tokenizer, student.tokenizer)
    for side, pair in (("target", tokenizers), ("source", [tokenizer.source_side for tokenizer in tokenizers])):
        for token, pieces in enumerate(itertools.zip_longest(*map(_all_pieces, pair))):
            if pieces[0] != pieces[1]:
                in_teacher, in_student = ("unused" if piece is None else repr(piece) for piece in pieces)
                return f"{side} id {token} is {in_teacher} in the teacher and {in_student} in the student"
    for name in ("start_id", "eos_id"):
        ids = [getattr(tokenizer.target, name) for tokenizer in tokenizers]
        if ids[0] != ids[1]:
            return f"its {name} is {ids[0]} and the student's is {ids[1]}"
    if teacher.tokenizer.languages.convention != student.tokenizer.languages.convention:
        return "the two models use language tags differently"
    return None


def _all_pieces(tokenizer: Tokenizer) -> list[str]:
    return tokenizer.pieces(range(tokenizer.vocab_size))
