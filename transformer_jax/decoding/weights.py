"""The models of a search and their weights, in the form that decodes fastest, on each device that decodes."""

import copy
import math
import threading
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.decoding.steps import Program
from transformer_jax.errors import InputError
from transformer_jax.model.base import Model
from transformer_jax.ops.cpu_decoding import transpose_kernels
from transformer_jax.ops.layer_stack import unstack_layers
from transformer_jax.progress import log
from transformer_jax.runtime import sharding
from transformer_jax.runtime.precision import is_float16, rounded_weights, without_float16

_LOCK = threading.Lock()


class DecodingWeights:
    """The weights of one model or of an ensemble, with the layers unrolled.

    Attributes:
        mesh: The mesh of weights that are sharded or span several hosts. One search then runs on all its devices.
        devices: Without a mesh, the devices that decode independently, each with a copy of the weights. Arrays that
            the user has placed stay on their devices, and others take every local one.
    """

    def __init__(self, model: Model, variables: dict) -> None:
        params, model = variables["params"], model.clone(attention_backend="plain", remat=False, scan_layers=False)
        self.mesh, arrays = sharding.mesh_of(params), jax.tree.leaves(params)
        if self.mesh and all(array.is_fully_replicated and array.is_fully_addressable for array in arrays):
            self.mesh, self.devices = None, [shard.device for shard in arrays[0].addressable_shards]
            params = jax.tree.map(lambda array: array.addressable_data(0), params)
        elif getattr(arrays[0], "committed", False):
            self.devices = [arrays[0].addressable_shards[0].device]
        else:
            self.devices = jax.local_devices()[: jax.device_count()]
        self._hold((model,), ({"params": unstack_layers(rounded_weights(model, params))},))

    def _hold(self, models: tuple, variables: tuple) -> None:
        self._copies, self._is_transposed, self.models = {0: variables}, False, models

    @classmethod
    def joined(cls, members: Sequence["DecodingWeights"]) -> "DecodingWeights":
        joined = copy.copy(members[0])
        if any((member.mesh, member.devices[0]) != (joined.mesh, joined.devices[0]) for member in members):
            raise InputError("the models of an ensemble must be on the same devices")
        joined._hold(sum((member.models for member in members), ()), sum((m._copies[0] for m in members), ()))
        return joined

    def variables(self, index: int = 0) -> tuple[dict, ...]:
        """The models' variables on `devices[index]`. They are copied at first use, so a short input takes one device.

        Kernels are transposed only now, too. By now a loader has let go of them, so they never exist twice.
        """
        with _LOCK:
            if not self._is_transposed and jax.default_backend() == "cpu" and not self.mesh:
                for model, variables in zip(self.models, self._copies[0], strict=True):
                    if model.execution.dtype == jnp.float32:
                        transpose_kernels(variables)
                self._is_transposed = True
            if index not in self._copies:
                self._copies[index] = jax.device_put(self._copies[0], self.devices[index])
            return self._copies[index]

    def bytes_to_copy(self, index: int) -> int:
        """What `devices[index]` has yet to hold. On a mesh, that is the weights that a search gathers."""
        arrays = jax.tree.leaves(self._copies[0])
        if self.mesh:
            in_use = [(array, sharding.gathered_sharding(array.sharding)) for array in arrays]
            return sum(math.prod(to.shard_shape(a.shape)) * a.dtype.itemsize for a, to in in_use if to != a.sharding)
        return 0 if index in self._copies else sum(array.nbytes for array in arrays)

    def program(self, options: DecodingOptions, eos_id: int) -> Program:
        return Program.of(self.models, self.mesh, options, eos_id)

    def fall_back_to_float32(self) -> None:
        """This is permanent, because a model that has overflowed once will do so again."""
        with _LOCK:
            if any(map(is_float16, self.models)):
                log.info("The model has overflowed in float16, so it continues in float32")
                variables = tuple(
                    jax.tree.map(lambda weight: weight.astype(jnp.float32), weights) if is_float16(model) else weights
                    for model, weights in zip(self.models, self._copies[0], strict=True)
                )
                self._hold(tuple(map(without_float16, self.models)), variables)

    def full_pass(self, function: Callable[..., jax.Array], *arrays: np.ndarray, device: int = 0) -> np.ndarray:
        """`function(program, variables, *arrays)`, and once more in float32 if float16 overflows."""
        program = self.program(DecodingOptions(), eos_id=0)
        result = np.asarray(function(program, self.variables(device), *arrays))
        if program.is_float16 and not np.isfinite(result).all():
            self.fall_back_to_float32()
            return self.full_pass(function, *arrays, device=device)
        return result
