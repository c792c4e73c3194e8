"""From a blueprint to all that a run needs on the devices, ready for the first step."""

import dataclasses
from typing import Any

import jax
from jax.sharding import Mesh

from transformer_jax.checkpoints.shapes import count_weights
from transformer_jax.config.schema import Training
from transformer_jax.data.batching.encoded import Trainable
from transformer_jax.model.transformer import Transformer
from transformer_jax.progress import log, progress_bar
from transformer_jax.runtime import memory
from transformer_jax.runtime.attention_choice import choose_attention
from transformer_jax.runtime.precision import precision_name, with_training_precision
from transformer_jax.tasks.corpora import make_batcher
from transformer_jax.tasks.feeds import Feed
from transformer_jax.training.compiling import CompiledStep, compile_step
from transformer_jax.training.optimizer import make_optimizer
from transformer_jax.training.start import Blueprint
from transformer_jax.training.state import StateMaker, restore
from transformer_jax.training.step import TrainState, make_train_step


@dataclasses.dataclass
class Assembly:
    """`best` is a resumed run's best weights so far; `summary` has a line for the model and for each batch shape."""

    feed: Feed
    step: CompiledStep
    state: TrainState
    best: dict | None
    summary: dict[str, str]


def assemble(blueprint: Blueprint, corpora: list[Trainable], mesh: Mesh) -> Assembly:
    config, bundle, training = blueprint.config, blueprint.bundle, blueprint.config.training
    assert bundle.tokenizer
    batcher = make_batcher(config, corpora, bundle.tokenizer, bundle.model.config)
    feed = Feed(batcher, mesh, training.micro_batch_tokens or training.batch_tokens)
    model, how = fit_to_device(bundle.model, training, feed, jax.local_devices()[0])
    axes = ", ".join(f"{axis} {size}" for axis, size in mesh.shape.items())
    description = f"{count_weights(model):,} parameters on {mesh.size} x {jax.devices()[0].device_kind} ({axes}); {how}"
    log.info("Model: %s", description)

    optimizer = make_optimizer(training, model.config.d_model)
    maker = StateMaker(config, bundle, optimizer, mesh)
    like = maker.abstract()
    if model.scan_layers:  # The state and the best weights are copied into the other form to be saved or restored.
        needed = 2 * memory.bytes_on_a_device((like, like.params))
        memory.check_memory(needed, "saving scanned layers", "set training.scan_layers=false, or raise mesh.fsdp")
    step = make_train_step(
        model,
        optimizer,
        label_smoothing=training.label_smoothing,
        seed=config.seed,
        average_decay=training.average_decay or 0.0,
        balance_weight=training.balance_weight,
        mesh=mesh,
    )
    log.info("Compiling the step")
    with progress_bar("Compiling", None):
        compiled, feed = compile_step(step, model, like, feed, _share_of_memory(blueprint))
        state, best = restore(blueprint.checkpoint, like) if blueprint.checkpoint else (maker.fresh(like), None)
    bundle.variables.clear()  # The first weights are on the devices now, and need no room on the host.
    for name, text in (batches := _batch_summary(feed)).items():
        log.info("%s: %s", name, text)
    return Assembly(feed, compiled, state, best, {"Model": description} | batches)


def fit_to_device(model: Transformer, training: Training, feed: Feed, device: Any) -> tuple[Transformer, str]:
    """The model as it will run, and words that say how."""
    model = with_training_precision(model, training.precision, device)
    lengths = [shape[1:] for shape in feed.batcher.shapes]
    backend, attention = choose_attention(model, training.attention, feed.mesh, device, lengths)
    model = model.clone(attention_backend=backend, remat=training.remat, scan_layers=bool(training.scan_layers))
    return model, f"{precision_name(model)}, {attention}" + ", scanned layers" * model.scan_layers


def _share_of_memory(blueprint: Blueprint) -> float | None:
    """A size that is given stands. One that a run has trained with stands if it can, for dropout follows it."""
    if blueprint.micro_batch_is_given:
        return None
    # A new run leaves room for the best weights, validation and saving; on a CPU, for the corpus and the system too.
    return 1.0 if blueprint.checkpoint else 0.5 if jax.default_backend() == "cpu" else 0.75


def _batch_summary(feed: Feed) -> dict[str, str]:
    lines = {}
    for name, shape in zip(("Batches", "Batches with long pairs"), reversed(feed.batcher.shapes), strict=False):
        (rows, source, target), count = shape, feed.micro_batches(shape)
        lines[name] = f"{rows} rows of {source} source and {target} target slots, in {count} micro-batch(es)"
    return lines
