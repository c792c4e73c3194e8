"""From a config to a trained model: checks everything, starts or resumes, and runs the loop."""

import contextlib
import hashlib
import json

import jax
from jax.sharding import Mesh

from transformer_jax import sharding
from transformer_jax.checkpoints import model_folder
from transformer_jax.checkpoints.description import Bundle, weight_shapes
from transformer_jax.checkpoints.run_checkpoints import new_record, read_model, read_record
from transformer_jax.checkpoints.store import Checkpoint, CheckpointWriter, saved_steps
from transformer_jax.errors import InputError
from transformer_jax.progress import log, progress_bar
from transformer_jax.training import blueprint, compiling, hardware, hosts, run_folder
from transformer_jax.training.config import RunConfig
from transformer_jax.training.feed import Feed
from transformer_jax.training.inputs import Inputs
from transformer_jax.training.loop import Loop, Outcome, is_finished
from transformer_jax.training.meter import Meter
from transformer_jax.training.metrics import MetricsLog
from transformer_jax.training.optimizer import make_optimizer
from transformer_jax.training.state import Progress, StateMaker, restore
from transformer_jax.training.step import make_train_step
from transformer_jax.training.validation import Validator

_VALIDATION_HINT = "if it was validating, lower validation.batch_size"


def train(config: RunConfig) -> Outcome:
    blueprint.check_settings(config)
    mesh = sharding.make_mesh(**config.mesh.model_dump())
    inputs = Inputs.open(config.data) if config.data.train else None
    with run_folder.claimed(config):
        inputs = inputs or Inputs.synthetic(config)
        if config.validation.patience and not inputs.valid:
            raise InputError("validation.patience needs data.valid or data.split.valid")
        checkpoint = Checkpoint(config.checkpoint_dir) if saved_steps(config.checkpoint_dir) else None
        if checkpoint:
            record = read_record(checkpoint)
            bundle, progress = (
                blueprint.resumed_bundle(config, inputs, record),
                Progress.from_json(record["progress"]),
            )
            if is_finished(config, progress):
                return _already_finished(config, progress)
        else:
            run_folder.refuse_to_replace_a_model(config)
            bundle, progress = blueprint.new_bundle(config, inputs), Progress()
        try:
            return _run(config, mesh, inputs, bundle, checkpoint, progress)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise InputError(
                    f"the device ran out of memory; {compiling.MEMORY_HINT}; {_VALIDATION_HINT}"
                ) from error
            if any(library in str(error) for library in ("Gloo", "NCCL")):
                raise ConnectionError(
                    f"lost contact with another process; start all again to resume ({error})"
                ) from error
            raise


def _already_finished(config: RunConfig, progress: Progress) -> Outcome:
    key = "training.max_steps" if progress.step >= config.training.max_steps else "validation.patience"
    log.info("%s is already finished, at step %d; raise %s to go on", config.output_dir, progress.step, key)
    if hosts.leader_says(not (config.folder / run_folder.MODEL).exists()):
        bundle = read_model(config.checkpoint_dir)
        run_folder.write_setup(config, blueprint.resolved(config, bundle), bundle)
        model_folder.save(config.folder / run_folder.MODEL, *bundle)
    return Outcome(progress.step)


def _run(
    config: RunConfig, mesh: Mesh, inputs: Inputs, bundle: Bundle, checkpoint: Checkpoint | None, progress: Progress
) -> Outcome:
    assert bundle.tokenizer
    training, device, settings = config.training, jax.local_devices()[0], blueprint.resolved(config, bundle)
    corpora = blueprint.fingerprints(inputs)
    shared = [bundle.tokenizer.fingerprint, corpora, *(settings[name] for name in ("seed", "model", "training"))]
    hosts.require_agreement(hashlib.sha256(json.dumps(shared).encode()).hexdigest(), "config, text or tokenizer")
    feed = Feed(inputs.batcher(config, bundle.tokenizer, bundle.model.config), mesh, training.micro_batch_tokens)
    model, how = hardware.fit_to_device(bundle.model, training, device)
    _announce(bundle, feed, how)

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
    with progress_bar("Compiling", None):
        step = compiling.compile_step(step, model, like, feed)
        state, best = restore(checkpoint, like) if checkpoint else (maker.fresh(like), None)
    bundle.variables.clear()  # The first weights are on the devices now, and need no room on the host.
    if checkpoint:
        log.info("Resuming from step %d", checkpoint.step)

    full = feed.batcher.shapes[0]
    pass_tokens = feed.rows_in_a_pass(full) * full.target_length
    validator = Validator(inputs.valid, bundle, mesh, pass_tokens, config.validation) if inputs.valid else None
    peak = hardware.peak_flops(training, device)
    run_folder.write_setup(config, settings, bundle)
    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(CheckpointWriter(config.checkpoint_dir, config.checkpoint.keep))
        metrics_log = None
        if hosts.is_leader():
            inputs.write_held_out(config.folder)
            metrics_log = stack.enter_context(contextlib.closing(MetricsLog(config.folder, progress.step)))
        record = new_record(bundle, config=settings, corpora=corpora)
        meter = Meter(model.config, peak and peak * mesh.size)
        return Loop(
            config, bundle, record, step, feed, validator, meter, metrics_log, writer, state, best, progress
        ).run()


def _announce(bundle: Bundle, feed: Feed, how: str) -> None:
    weights = sum(leaf.size for leaf in jax.tree.leaves(weight_shapes(bundle.model)))
    axes = ", ".join(f"{axis} {size}" for axis, size in feed.mesh.shape.items())
    log.info(
        "Model: %s weights on %d x %s (%s); %s", f"{weights:,}", feed.mesh.size, jax.devices()[0].device_kind, axes, how
    )
    for name, shape in zip(("Batches", "Batches with long pairs"), reversed(feed.batcher.shapes), strict=False):
        log.info("%s: %d rows of %d source and %d target slots, in %d pass(es)", name, *shape, feed.passes(shape))
