"""What the engine's compiled code depends on."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.ops.products import true_precision
from transformer_jax.ops.transposed_kernels import as_usual
from transformer_jax.runtime.precision import is_float16

_WIDE = 512
# A GPU waits for the host to read a while loop's condition, but not in a loop whose trip count is known.
_STEPS_PER_CHECK = {"gpu": 4}


@dataclasses.dataclass(frozen=True)
class Program:
    """All but the shapes. Equal programs share their compilations.

    `matmul_precision` is the caller's setting of JAX's default, which other threads do not see. The search looks
    whether to pause once in `steps_per_check` steps.
    """

    models: tuple[Any, ...]
    options: DecodingOptions
    eos_id: int
    mesh: Mesh | None = None
    matmul_precision: str | None = None
    steps_per_check: int = 1

    @classmethod
    def of(cls, models: tuple, mesh: Mesh | None, options: DecodingOptions, eos_id: int) -> "Program":
        """Without the options that reach the search as data, so that those cause no compilation."""
        static = dataclasses.replace(
            options,
            beam_size=options.width,
            n_best=options.width,
            temperature=1.0 if options.samples else None,
            top_k=None,
            top_p=None,
            max_length=None,
            seed=0,
            mbr=0,
            max_source_tokens=2,
            summarizes=False,
            text_steps=None,
        )
        steps = _STEPS_PER_CHECK.get(jax.default_backend(), 1)
        return cls(models, static, eos_id, mesh, jax.default_matmul_precision.value, steps)

    @property
    def is_float16(self) -> bool:
        return any(map(is_float16, self.models))

    @property
    def has_encoder(self) -> bool:
        return self.models[0].has_encoder

    @property
    def max_len(self) -> int:
        return min(model.config.max_len for model in self.models)

    @property
    def is_wide(self) -> bool:
        """If so, its products cost far more than the host's work, and its cache is large."""
        return self.models[0].config.d_model >= _WIDE

    def most_idle(self, slots: int) -> int:
        """So many slots may wait for a sentence while steps go on, so that the host is needed less often."""
        return slots // (16 if self.is_wide else 8)

    def apply(self, variables: tuple, method: Any, *arguments: Sequence, **options: Any) -> list[Any]:
        """`method` of each model. Each of `arguments` has a value for each model."""
        results = []
        for model, own, *values in zip(self.models, variables, *arguments, strict=True):
            with (
                jax.default_matmul_precision(self.matmul_precision),
                true_precision(model.dtype),
                as_usual(own) as usual,
            ):
                results.append(model.apply(usual, *values, method=method, **options))
        return results


def mean_probability(logits: list[Array], in_columns: bool = False) -> Array:
    """The log of an ensemble's mean probability. `in_columns` is as in `top_k`."""

    def log_total(own: Array) -> Array:
        rows = own.reshape(-1, own.shape[-1])
        total = jax.nn.logsumexp(rows.T, axis=0) if in_columns else jax.nn.logsumexp(own, axis=-1)
        return total.reshape(*own.shape[:-1], 1)

    # With `log_softmax`, XLA would fuse the output layer's product into it, and run three times slower on a CPU.
    log_probs = [own - log_total(own) for own in logits]
    return log_probs[0] if len(logits) == 1 else jax.nn.logsumexp(jnp.stack(log_probs), axis=0) - jnp.log(len(logits))
