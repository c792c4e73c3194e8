"""From a config to a trained model: claims the run folder, starts or resumes, and runs the loop."""

import contextlib
import hashlib
import json

import jax
from jax.sharding import Mesh

from transformer_jax.checkpoints import model_folder
from transformer_jax.checkpoints.run_checkpoints import new_record, read_model
from transformer_jax.checkpoints.store import CheckpointWriter
from transformer_jax.config.schema import RunConfig
from transformer_jax.progress import log
from transformer_jax.runtime import hosts
from transformer_jax.runtime.devices import peak_flops
from transformer_jax.runtime.memory import explained_failures
from transformer_jax.runtime.mesh import make_mesh
from transformer_jax.tasks.corpora import Inputs
from transformer_jax.training import run_folder
from transformer_jax.training.assembly import assemble
from transformer_jax.training.callbacks import MetricsLog
from transformer_jax.training.meter import Meter
from transformer_jax.training.start import Blueprint, resolved
from transformer_jax.training.trainer import Loop, Outcome, is_finished
from transformer_jax.training.validation import Validator


def train(config: RunConfig) -> Outcome:
    mesh = make_mesh(**config.mesh.model_dump())
    with hosts.StopRequests(mesh) as stop:
        if jax.process_count() > 1:
            stop.listen()  # One process that died while they start would leave the others waiting.
        return _claim_and_run(config, Inputs.open(config.data), mesh, stop)


def _claim_and_run(config: RunConfig, inputs: Inputs, mesh: Mesh, stop: hosts.StopRequests) -> Outcome:
    with run_folder.claimed(config), explained_failures():
        blueprint = Blueprint.draw(config, inputs)
        if is_finished(blueprint.config, blueprint.progress):
            return _already_finished(blueprint.config, blueprint.progress.step)
        return _run(blueprint, inputs, mesh, stop)


def _already_finished(config: RunConfig, step: int) -> Outcome:
    key = "training.max_steps" if step >= config.training.max_steps else "validation.patience"
    log.info("%s is already finished, at step %d; raise %s to go on", config.output_dir, step, key)
    if hosts.leader_says(not (config.folder / run_folder.MODEL).exists()):
        bundle = read_model(config.checkpoint_dir)
        run_folder.write_setup(config, resolved(config, bundle), bundle)
        model_folder.save(config.folder / run_folder.MODEL, *bundle)
    return Outcome(step)


def _run(blueprint: Blueprint, inputs: Inputs, mesh: Mesh, stop: hosts.StopRequests) -> Outcome:
    config, bundle, progress = blueprint.config, blueprint.bundle, blueprint.progress
    assert bundle.tokenizer
    settings, corpora = resolved(config, bundle), inputs.fingerprints
    shared = [bundle.tokenizer.fingerprint, corpora, *(settings[name] for name in ("seed", "model", "training"))]
    hosts.require_agreement(hashlib.sha256(json.dumps(shared).encode()).hexdigest(), "config, text or tokenizer")
    parts = assemble(blueprint, inputs.encode(config, bundle.tokenizer, bundle.model.config), mesh)
    settings["training"]["micro_batch_tokens"] = parts.feed.micro_batch_tokens
    if blueprint.checkpoint:
        log.info("Resuming from step %d", progress.step)

    validator = Validator(list(inputs.valid), bundle, parts.feed, config.validation) if inputs.valid else None
    peak = peak_flops(jax.local_devices()[0], config.training.peak_tflops)
    run_folder.write_setup(config, settings, bundle)
    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(CheckpointWriter(config.checkpoint_dir, config.checkpoint.keep))
        metrics_log = None
        if hosts.is_leader():
            inputs.write_held_out(config.folder)
            metrics_log = stack.enter_context(contextlib.closing(MetricsLog(config.folder, progress.step)))
        record = new_record(bundle, config=settings, corpora=corpora)
        meter = Meter(bundle.model.config, peak and peak * mesh.size)
        return Loop(blueprint, parts, record, validator, meter, metrics_log, writer).run(stop)
