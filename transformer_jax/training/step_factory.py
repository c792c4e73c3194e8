"""How a run's model runs on its devices: its precision and kernels, its optimizer, its teacher and its step."""

import dataclasses
import functools
import hashlib
import json
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from transformer_jax import registry
from transformer_jax.checkpoints.checksums import checksums
from transformer_jax.config.schema import RunConfig, Training
from transformer_jax.errors import InputError
from transformer_jax.model.base import Model
from transformer_jax.runtime import sharding
from transformer_jax.runtime.attention_choice import choose_attention
from transformer_jax.runtime.mesh import auto_mesh
from transformer_jax.runtime.precision import (
    dtype_in_use,
    is_float16,
    precision_name,
    with_fields,
    with_training_precision,
    without_float16,
)
from transformer_jax.tasks.task import Task
from transformer_jax.tasks.teacher import Teacher
from transformer_jax.training.compiled_step import CompiledStep
from transformer_jax.training.loss import Loss, with_extra
from transformer_jax.training.optimizer import Schedule, make_optimizer
from transformer_jax.training.state import StateMaker
from transformer_jax.training.step import TrainStep, make_train_step

# The model's execution settings, each with the key of the training section that decides it.
_EXECUTION_KEYS = {
    "dtype": "precision",
    "activation_dtype": "precision",
    "attention_backend": "attention",
    "remat": "remat",
    "scan_layers": "scan_layers",
}
_UNSET = (None, False, "auto", jax.numpy.float32)


def fit_to_device(
    model: Model, training: Training, mesh: Mesh, lengths: Sequence[tuple[int, int]], overflowed: bool = False
) -> tuple[Model, str]:
    """The model with the run's dtype, attention back end, rematerialization and scan; and a description of those."""
    switches, device = {"remat": training.remat, "scan_layers": bool(training.scan_layers)}, jax.local_devices()[0]
    if lacking := [name for name, is_on in switches.items() if is_on and not hasattr(model, name)]:
        raise InputError(f"training.{lacking[0]} needs a field of that name, which {type(model).__name__} lacks")
    fitted = with_training_precision(model, training.precision, device)
    fitted = without_float16(fitted) if overflowed else fitted
    backend, attention = choose_attention(fitted, training.attention, mesh, device, lengths)
    fitted = with_fields(fitted, attention_backend=backend, **switches)
    for field, key in _EXECUTION_KEYS.items():
        if hasattr(model, field) and getattr(model, field) not in (*_UNSET, getattr(fitted, field)):
            warnings.warn(f"the model's {field} has no effect in this run; set training.{key}", stacklevel=1)
    return fitted, f"{precision_name(fitted)}, {attention}" + ", scanned layers" * switches["scan_layers"]


class StepFactory:
    """Builds a run's optimizer, state and step. `train` and `Run.train_step` share it, so their steps are the same.

    Attributes:
        model: The model as it runs.
        description: Its precision and attention back end, in words.
    """

    def __init__(
        self,
        config: RunConfig,
        model: Model,
        mesh: Mesh,
        rules: sharding.Rules,
        row_lengths: Sequence[tuple[int, int]],
        overflowed: bool,
    ) -> None:
        self.config, self.mesh, self.rules, training = config, mesh, rules, config.training
        self._fit_to_device = functools.partial(
            fit_to_device, mesh=auto_mesh(mesh), lengths=row_lengths, overflowed=overflowed
        )
        self.model, self.description = self._fit_to_device(model, training)
        self.schedule = Schedule(training, model.config.d_model)
        self.optimizer = make_optimizer(training, model.config.d_model, self.schedule)
        self.state_maker = StateMaker(model, training, config.seed, self.optimizer, mesh, rules, is_float16(self.model))

    def place_teacher(self, task: Task, record: dict | None) -> tuple[Any, str | None]:
        """The task's teacher on the devices, and a hash of its weights, which must equal that in a stored `record`."""
        teacher = task.teacher()
        fingerprint = None if teacher is None else hash_of(checksums(teacher))
        if record:
            _require_same_teacher(record.get("teacher"), fingerprint, self.config.output_dir)
        if not isinstance(teacher, Teacher):
            return jax.device_put(teacher, sharding.shardings(teacher, self.mesh, self.rules)), fingerprint

        # The teacher has no backward pass and no dropout, and its architecture may rule out the student's kernel.
        attention = "plain" if self.config.training.attention == "plain" else "auto"
        training = self.config.training.model_copy(
            update={"remat": False, "scan_layers": False, "attention": attention}
        )
        config = dataclasses.replace(teacher.model.config, attention_dropout=0.0)
        model, _ = self._fit_to_device(teacher.model.clone(config=config), training)

        def place(path: tuple, weight: np.ndarray, target: jax.sharding.Sharding) -> jax.Array:
            dtype = dtype_in_use(model, path)
            return jax.device_put(weight.astype(np.float32 if dtype is None else dtype), target).block_until_ready()

        targets = sharding.shardings(teacher, self.mesh, self.rules)
        return jax.tree.map_with_path(place, teacher, targets).replace(model=model), fingerprint

    def make_step(
        self, task: Task, model: Model, optimizer: optax.GradientTransformation, **placement: Any
    ) -> TrainStep:
        training = self.config.training
        return make_train_step(
            model,
            optimizer,
            label_smoothing=training.label_smoothing,
            seed=self.config.seed,
            average_decay=training.average_decay or 0.0,
            balance_weight=training.balance_weight,
            loss=with_extra(training_loss(task), self.config.extra),
            **placement,
        )

    def compiled_step(
        self, task: Task, teacher: Any, optimizer: optax.GradientTransformation | None = None
    ) -> CompiledStep:
        step = self.make_step(task, self.model, optimizer or self.optimizer, mesh=self.mesh, rules=self.rules)
        return CompiledStep(step, self.model, self.state_maker.abstract(), teacher)


def training_loss(task: Task) -> Loss:
    return registry.look_up("loss", name) if (name := task.config.training.loss) else task.loss


def hash_of(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _require_same_teacher(stored: str | None, current: str | None, output_dir: str) -> None:
    if stored != current:
        change = "had no teacher" if not stored else "had a teacher" + " with other weights" * bool(current)
        raise InputError(
            f"cannot resume {output_dir}: it {change}; undo the change to training.teacher, or choose a new "
            "output_dir (training.init_from starts a new run from these weights)"
        )
