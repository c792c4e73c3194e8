"""From a blueprint to all that a run needs on the devices, ready for the first step."""

import dataclasses

import jax
from jax.sharding import Mesh

from transformer_jax.checkpoints.shapes import count_weights
from transformer_jax.data.encoded import Trainable
from transformer_jax.progress import log, progress_bar
from transformer_jax.runtime.devices import fit_to_device
from transformer_jax.training.blueprint import Blueprint
from transformer_jax.training.compiling import CompiledStep, compile_step
from transformer_jax.training.feed import Feed
from transformer_jax.training.inputs import make_batcher
from transformer_jax.training.optimizer import make_optimizer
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
    feed = Feed(make_batcher(config, corpora, bundle.tokenizer, bundle.model.config), mesh, training.micro_batch_tokens)
    model, how = fit_to_device(bundle.model, training, jax.local_devices()[0])
    summary = _summary(count_weights(bundle.model), how, feed)
    for name, text in summary.items():
        log.info("%s: %s", name, text)

    optimizer = make_optimizer(training, model.config.d_model)
    maker = StateMaker(config, bundle, optimizer, mesh)
    like = maker.abstract()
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
        compiled = compile_step(step, model, like, feed)
        state, best = restore(blueprint.checkpoint, like) if blueprint.checkpoint else (maker.fresh(like), None)
    bundle.variables.clear()  # The first weights are on the devices now, and need no room on the host.
    return Assembly(feed, compiled, state, best, summary)


def _summary(weights: int, how: str, feed: Feed) -> dict[str, str]:
    axes = ", ".join(f"{axis} {size}" for axis, size in feed.mesh.shape.items())
    lines = {"Model": f"{weights:,} parameters on {feed.mesh.size} x {jax.devices()[0].device_kind} ({axes}); {how}"}
    for name, shape in zip(("Batches", "Batches with long pairs"), reversed(feed.batcher.shapes), strict=False):
        rows, source, target = shape
        lines[name] = f"{rows} rows of {source} source and {target} target slots, in {feed.passes(shape)} pass(es)"
    return lines
