"""A feed-forward block that is a sparse mixture of experts (Shazeer et al., 2017)."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.feed_forward import FeedForward
from transformer_jax.ops.execution import Module
from transformer_jax.ops.matmul import Linear
from transformer_jax.registry import register


class MixtureOfExperts(Module):
    """The sum of each token's `experts_per_token` likeliest experts, each weighted by the router's probability for it.

    There is no capacity limit, so no token is dropped or affects another's output. Applied with
    `mutable="losses"`, any module that contains it also returns the load-balancing loss of Fedus et
    al. (2022), which is 1 when the load is even.

    Attributes:
        expert: The block that each expert is a copy of. Its weights gain a leading axis of `num_experts`.
        num_experts: How many experts there are.
        experts_per_token: How many of them a token is routed to.
    """

    expert: FeedForward
    num_experts: int
    experts_per_token: int = 2

    @nn.compact
    def __call__(
        self, x: Float[Array, "*batch d_model"], is_real: Bool[Array, "*#batch"] | None = None, *, train: bool = False
    ) -> Float[Array, "*batch d_model"]:
        """Tokens where `is_real` is false are not routed, and give zeros."""
        tokens = x.reshape(-1, x.shape[-1])
        is_real = jnp.broadcast_to(True if is_real is None else is_real, x.shape[:-1]).reshape(-1, 1)
        router = Linear(
            self.num_experts, use_bias=False, dtype=jnp.float32, activation_dtype=jnp.float32, name="router"
        )
        probabilities = nn.softmax(router(tokens)) * is_real
        gates, chosen = jax.lax.top_k(probabilities, self.experts_per_token)
        chosen = jnp.where(is_real, chosen, self.num_experts).ravel()
        loads = jnp.bincount(chosen, length=self.num_experts)
        if not self.is_initializing():
            count = jnp.maximum(is_real.sum(), 1)
            balance = (loads / (count * self.experts_per_token)) @ (probabilities.sum(axis=0) / count)
            self.sow("losses", "balance", self.num_experts * balance)

        dtype, activation_dtype = self.expert.execution.dtypes_for(x)
        expert = self.expert.clone(parent=None, name=None, dtype=dtype, activation_dtype=activation_dtype)

        def init_experts(key: Array) -> dict:
            return jax.vmap(expert.init, (0, None))(jax.random.split(key, self.num_experts), tokens[:1])["params"]

        weights = self.param("experts", init_experts)
        rows, block_experts, block_size = _arrange_in_blocks(chosen, loads)
        blocks = jnp.zeros((len(block_experts) * block_size, x.shape[-1]), x.dtype)
        blocks = blocks.at[rows].set(jnp.repeat(tokens, self.experts_per_token, axis=0), mode="drop")
        outputs: Any = jax.vmap(expert.apply)(
            {"params": jax.tree.map(lambda weight: jnp.asarray(weight)[block_experts], weights)},
            blocks.reshape(len(block_experts), block_size, -1),
        )
        outputs = jnp.take(outputs.reshape(blocks.shape), rows, axis=0, fill_value=0)
        mixed = (gates[..., None] * outputs.reshape(*gates.shape, -1)).sum(axis=1)
        return mixed.reshape(x.shape).astype(outputs.dtype)


@register("feed_forward", "experts")
def mixture(config: TransformerConfig, num_experts: int) -> MixtureOfExperts:
    return MixtureOfExperts(FeedForward.from_config(config), num_experts, config.experts_per_token)


def _arrange_in_blocks(
    chosen: Int[Array, "choices"], loads: Int[Array, "experts"]
) -> tuple[Int[Array, "choices"], Int[Array, "blocks"], int]:
    """Groups the (token, expert) pairs, or choices, into equal blocks of one expert each. Padding goes out of bounds.

    Returns each choice's row, each block's expert and the block size. However uneven the routing, there are at most
    1.5 rows per choice, so the cost is proportional to `experts_per_token`. `lax.ragged_dot` would need no padding,
    but on a CPU it runs every expert on every token.
    """
    choices, experts = chosen.shape[0], len(loads)
    block_size = 1 + choices // (2 * experts)
    blocks = (choices + experts * (block_size - 1)) // block_size
    if jax.export.is_symbolic_dim(blocks):  # JAX cannot reason about that quotient, so take its upper bound.
        blocks = 3 * experts
    needed = -(-loads // block_size)
    first_block = jnp.cumsum(needed) - needed
    index_in_expert = jnp.argsort(jnp.argsort(chosen)) - (jnp.cumsum(loads) - loads)[chosen]
    rows = jnp.where(chosen < experts, first_block[chosen] * block_size + index_in_expert, blocks * block_size)
    return rows, jnp.repeat(jnp.arange(experts), needed, total_repeat_length=blocks), block_size
