"""Preparing a run: its complete config, its task and its model."""

import dataclasses
import functools
import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from transformer_jax import registry
from transformer_jax.checkpoints import run_folder
from transformer_jax.checkpoints.description import Bundle, describe
from transformer_jax.checkpoints.shapes import check_tensors, shapes_by_path, weight_shapes
from transformer_jax.checkpoints.store import Checkpoint, saved_steps
from transformer_jax.config import ignored, resuming
from transformer_jax.config.loading import validated
from transformer_jax.config.resolve import Settings, resolve
from transformer_jax.config.schema import RunConfig
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import InputError
from transformer_jax.files import is_remote
from transformer_jax.inference.load_model import read_bundle
from transformer_jax.model.base import Model
from transformer_jax.model.config import TransformerConfig
from transformer_jax.ops.layer_stack import layer_name
from transformer_jax.progress import log
from transformer_jax.runtime import hosts
from transformer_jax.tasks.task import Task, is_separable_loss
from transformer_jax.tasks.teacher import require_same_prefix, require_same_vocabulary
from transformer_jax.training import validation
from transformer_jax.training.loader import DataLoader
from transformer_jax.training.optimizer import make_optimizer
from transformer_jax.training.state import Progress
from transformer_jax.training.step_factory import hash_of, training_loss


class Inputs(NamedTuple):
    """Arguments of `train` that replace the task's batches, validation batches and tokenizer."""

    batches: Iterable | None = None
    valid_batches: Iterable | None = None
    tokenizer: Tokenizer | None = None


@dataclasses.dataclass(frozen=True)
class RunSetup:
    """A prepared run, before anything is compiled or written.

    Attributes:
        user: The config as it was given.
        bundle: The model, the tokenizer and the decoding defaults, without variables.
        record: The JSON metadata of every checkpoint: the config, the model's description and the data's hashes.
        checkpoint, stored: The checkpoint that the run resumes from, and its JSON metadata.
    """

    user: RunConfig
    inputs: Inputs
    task: Task
    bundle: Bundle
    record: dict
    progress: Progress
    checkpoint: Checkpoint | None
    stored: dict | None

    @property
    def config(self) -> RunConfig:
        return self.task.config

    @property
    def tokenizer_files(self) -> dict[str, bytes]:
        return self.bundle.tokenizer.files() if self.bundle.tokenizer else {}

    def files(self) -> dict[str, bytes]:
        """The files of the run folder that never change, by relative path."""
        return self.tokenizer_files | dict(self.task.files())

    def open_data(self, mesh: Mesh) -> tuple[DataLoader, dict[str, list]]:
        """The training batches from the run's position, and the batches of each validation set."""
        record, tokenizer, step = self.record, self.bundle.tokenizer, self.progress.step
        shared = [record["description"], record["corpora"], record["config"]["seed"], record["config"]["training"]]
        hosts.require_agreement(hash_of(shared), "config, data or tokenizer")
        loader = open_loader(self.task, tokenizer, self.inputs.batches, self.progress, mesh)
        given = self.inputs.valid_batches
        sets = validation.read_sets(self.task.valid_batches(tokenizer) if given is None else given)
        ignored.warn_about_ignored_keys(
            self.user,
            self.stored["config"] if self.stored else {},
            self.config,
            self.bundle,
            step=step,
            validation_sets=len(sets),
            tokenizer_keys=record["config"].get("tokenizer", ()),
        )
        return loader, sets


def is_finished(config: RunConfig, progress: Progress) -> bool:
    return progress.step >= config.training.max_steps or progress.stale >= (config.validation.patience or math.inf)


def open_loader(
    task: Task, tokenizer: Tokenizer | None, batches: Iterable | None, progress: Progress, mesh: Mesh
) -> DataLoader:
    """A data loader for `batches`, or for the task's batches if that is None."""
    source = task.batches(tokenizer, progress.step) if batches is None else batches
    size, parallel = task.config.training.micro_batch_tokens, task.config.training.parallel_micro_batches or 1
    if parallel > 1 and not is_separable_loss(training_loss(task)):
        log.warning("training.parallel_micro_batches has no effect: the loss is not marked with @tj.separable_loss")
        parallel = 1
    return DataLoader(source, mesh, progress.position, size, parallel=parallel, starts_at_position=batches is None)


def prepare_run(
    user: RunConfig, inputs: Inputs | None = None, step: int | None = None, defaults: Settings | None = None
) -> tuple[RunSetup, dict | None]:
    """Sets up a run that resumes from checkpoint `step` or the latest, or else a new one. It writes nothing.

    Returns the setup and, for a new fine-tuning run, the pretrained weights. `defaults` extend `Task.defaults`.
    """
    inputs = inputs or Inputs()
    checkpoint = Checkpoint(user.checkpoint_dir, step) if saved_steps(user.checkpoint_dir) else None
    stored = run_folder.read_record(checkpoint) if checkpoint else None
    if stored:
        run_folder.refuse_another_runs_checkpoints(user.folder, user.checkpoint_dir, stored["folder"])
        resuming.require_same_task(stored["config"], user.task, user.output_dir)
    else:
        run_folder.refuse_to_replace_a_model(user.folder, user.checkpoint_dir)
    task_class = _task_class(user.task)
    _refuse_unread_keys(user, task_class, inputs, is_new=not stored)

    # The config is resolved in stages: the tokenizer depends on the data, and some defaults depend on the tokenizer.
    resolve_with = functools.partial(
        resolve,
        user,
        task={**(defaults or {}), **task_class.defaults},
        device=jax.local_devices()[0],
        packs_rows=ignored.is_under("training.length_multiple", task_class.reads),
        stored=stored and stored["config"],
    )
    task = make_task(resolve_with())
    data_defaults, pretrained = task.data_defaults(None), None
    saved = run_folder.bundle_of(stored, user.checkpoint_dir) if stored else None
    if origin := task.config.training.init_from:
        pretrained = saved or _read_pretrained(origin, inputs.tokenizer)
    task.config = resolve_with(data=data_defaults, pretrained=pretrained)
    _check_names(task)

    depth, separable = None, False  # These decide defaults that a resumed run has stored.
    if saved:
        tokenizer = task.adapt_tokenizer(inputs.tokenizer) if inputs.tokenizer else saved.tokenizer
    else:
        draft = _draft_model(task, pretrained, inputs)  # It also finds mistakes before a tokenizer is learned.
        # A mixture of experts balances its load over the rows that are computed together.
        separable = is_separable_loss(training_loss(task)) and draft.config.num_experts == 1
        depth = _scannable_layers(draft)
        if pretrained:
            pretrained = task.adapt_pretrained(pretrained, may_extend=not (inputs.tokenizer or user.training.teacher))
            tokenizer = pretrained.tokenizer
        elif tokenizer := inputs.tokenizer or task.tokenizer():
            tokenizer = task.adapt_tokenizer(tokenizer)
    task.pretrained = pretrained and pretrained._replace(variables={}, tokenizer=tokenizer)
    if tokenizer:
        prefix = task.config.data.source_prefix
        data_defaults = task.data_defaults(tokenizer if prefix is None else tokenizer.with_source_prefix(prefix))
    task.config = resolve_with(data=data_defaults, pretrained=pretrained, scannable_layers=depth, separable=separable)

    model, config = _make_model(task, pretrained, _vocabulary_sizes(pretrained, tokenizer)), task.config
    bundle = Bundle(model, {}, tokenizer, config.decoding_options).with_source_prefix(config.data.source_prefix)
    task.config = config.model_copy(update={"model": config.model.model_copy(update=dataclasses.asdict(model.config))})
    is_given = inputs.tokenizer or (config.training.teacher and not config.tokenizer.path)
    makes_tokenizer = not origin and ("tokenizer" in stored["config"] if stored else not is_given)
    record = run_folder.new_record(
        bundle,
        config=_settings_to_store(task.config, bundle, makes_tokenizer),
        corpora=task.fingerprints(),
        folder=str(config.folder.resolve()),
        row_lengths=stored["row_lengths"] if stored else [],
    )
    record = json.loads(json.dumps(record))  # As it will be read back, with lists for tuples.
    progress = _resumed_progress(stored, record, config) if stored else Progress()
    if (name := config.training.teacher) and not is_finished(config, progress) and (teacher := task.teacher_bundle):
        require_same_vocabulary(teacher, bundle, name)
        if ignored.is_under("data.source_prefix", task.reads):
            require_same_prefix(teacher, bundle, name)
    weights = _pretrained_weights(pretrained, model, origin) if pretrained and not stored else None
    return RunSetup(user, inputs, task, bundle, record, progress, checkpoint, stored), weights


# The task.


def _task_class(name: str) -> type[Task]:
    task_class = registry.look_up("task", name)
    if not (isinstance(task_class, type) and issubclass(task_class, Task)):
        raise InputError(f"the task {name} must be a subclass of Task")
    return task_class


def make_task(config: RunConfig) -> Task:
    task = _task_class(config.task)(config)
    if not hasattr(task, "config"):
        raise InputError(f"the __init__ of the task {config.task} must call super().__init__(config)")
    for name in (name for name, member in vars(Task).items() if callable(member) and not callable(getattr(task, name))):
        raise InputError(f"the attribute {name} of the task {config.task} hides a method of Task; rename it")
    return task


def _refuse_unread_keys(user: RunConfig, task_class: type[Task], inputs: Inputs, is_new: bool) -> None:
    ignored.refuse_keys(user, ignored.TASK_KEYS, f"the task {user.task} does not read it", but=task_class.reads)
    if inputs.batches is not None:
        ignored.refuse_keys(user, ignored.BATCH_KEYS, "train was given batches")
    if inputs.valid_batches is not None and task_class.reads:
        reason = "train was given valid_batches; give both sets in one way"
        ignored.refuse_keys(user, ["data.train", "data.synthetic", "data.valid"], reason)
    if inputs.tokenizer is not None and is_new:
        ignored.refuse_keys(user, ["tokenizer"], "train was given a tokenizer")
    if not isinstance(inputs.tokenizer, Tokenizer | None):
        raise InputError(f"tokenizer must be a Tokenizer, not a {type(inputs.tokenizer).__name__}")


def _check_names(task: Task) -> None:
    """Finds mistakes in the optimizer, the schedule, the loss and the metric before any slow work."""
    make_optimizer(task.config.training, task.config.model.d_model)
    training_loss(task)
    validation.metric_mode(task)


# The model.


def _read_pretrained(origin: str, given: Tokenizer | None) -> Bundle:
    pretrained = read_bundle(origin)
    if not pretrained.tokenizer:
        return pretrained._replace(tokenizer=given)
    if given and given.files() != pretrained.tokenizer.files():
        raise InputError(f"training.init_from ({origin}) has its own tokenizer, and train was given another")
    # Do not strip spaces before punctuation: the targets decide, and French, for example, has a space before "?".
    return pretrained._replace(tokenizer=pretrained.tokenizer.replace(clean_up_spaces=False))


def _vocabulary_sizes(pretrained: Bundle | None, tokenizer: Tokenizer | None) -> dict[str, int]:
    """The vocabulary sizes of the pretrained model or the tokenizer, which override the config."""
    if pretrained:
        return {name: getattr(pretrained.model.config, name) for name in ("src_vocab_size", "tgt_vocab_size")}
    return (
        {"src_vocab_size": tokenizer.source_side.vocab_size, "tgt_vocab_size": tokenizer.vocab_size}
        if tokenizer
        else {}
    )


def _make_model(task: Task, pretrained: Bundle | None, vocabulary_sizes: dict[str, int]) -> Model:
    config = task.config
    architecture = config.architecture(**vocabulary_sizes)
    if config.model_type:
        model = registry.look_up("model", config.model_type)(architecture)
    else:
        model = task.fine_tuned_model(pretrained.model, architecture) if pretrained else task.model(architecture)
    describe(model, None, config.decoding_options)  # It refuses a model that could not be saved.
    return model


def _draft_model(task: Task, pretrained: Bundle | None, inputs: Inputs) -> Model:
    sizes = _vocabulary_sizes(pretrained, inputs.tokenizer)
    if not sizes and (task.config.data.train or task.config.data.synthetic):  # The tokenizer is yet to be learned.
        sizes = dict.fromkeys(("src_vocab_size", "tgt_vocab_size"), TransformerConfig.tgt_vocab_size)
    return _make_model(task, pretrained, sizes)


def _scannable_layers(model: Model) -> int:
    encoder_layers = model.config.num_encoder_layers if getattr(model, "has_encoder", True) else 0
    return encoder_layers + model.config.num_decoder_layers if hasattr(model, "scan_layers") else 0


def _pretrained_weights(pretrained: Bundle, model: Model, origin: str | None) -> dict:
    """A model of another class may have new weights, such as a head, and may leave old weights out."""
    params = _with_fewer_layers(pretrained.variables["params"], model.config, origin)
    weights, expected = flatten_dict(params, sep="/"), shapes_by_path(weight_shapes(model))
    if type(model) is not type(pretrained.model):
        new, unused = sorted(expected.keys() - weights.keys()), sorted(weights.keys() - expected.keys())
        if len(new) == len(expected):
            raise InputError(
                f"no weight of {origin}, such as {unused[0]}, has the path of one of the model's, such as {new[0]}"
            )
        for paths, fate in ((new, f"are not in {origin}, and are initialized"), (unused, f"of {origin} are not used")):
            if paths:
                log.warning("%d weights %s: %s", len(paths), fate, ", ".join(paths[:4]) + ", ..." * (len(paths) > 4))
        weights = {path: weight for path, weight in weights.items() if path in expected}
        expected = {path: expected[path] for path in weights}
    before = dataclasses.asdict(pretrained.model.config)
    changed = [f"model.{name}" for name, value in dataclasses.asdict(model.config).items() if value != before[name]]
    problem = (
        f"with the config's {', '.join(changed) or 'model'}, the weights of training.init_from ({origin}) do not fit"
    )
    check_tensors(shapes_by_path(weights), expected, problem)
    return unflatten_dict(weights, sep="/")


def _with_fewer_layers(params: dict, config: TransformerConfig, origin: str | None) -> dict:
    """A stack that `config` makes shallower keeps evenly spaced layers, from its first to its last."""
    params = dict(params)
    for name, depth in (("encoder", config.num_encoder_layers), ("decoder", config.num_decoder_layers)):
        others = dict(params.get(name, {}))
        layers: list[dict] = []
        while layer_name(len(layers)) in others:
            layers.append(others.pop(layer_name(len(layers))))
        if depth < len(layers):
            kept = np.linspace(0, len(layers) - 1, depth).round().astype(int).tolist()
            params[name] = others | {layer_name(new): layers[old] for new, old in enumerate(kept)}
            log.info("The %s starts from layers %s of the %d in %s", name, kept, len(layers), origin)
    return params


# What is stored.


def _settings_to_store(config: RunConfig, bundle: Bundle, makes_tokenizer: bool) -> dict:
    """The config for checkpoints: every key except unused tokenizer keys, with absolute paths."""
    settings = config.model_dump(mode="json") | {"decoding": dataclasses.asdict(bundle.decoding)}
    tokenizer = config.tokenizer
    names = (
        set() if tokenizer.extend is None else {"extend", "new_pieces", "reserved"} if tokenizer.extend else {"extend"}
    )
    if makes_tokenizer and tokenizer.path:
        names |= {"path", "shared", "reserved"}
    elif makes_tokenizer:
        names = {"vocab_size", "algorithm", "sample_size", "shared", "reserved"}
    elif not config.training.init_from:
        names = set()
    settings["tokenizer"] = {name: value for name, value in settings["tokenizer"].items() if name in names}
    if not names:
        del settings["tokenizer"]
    for section, key in (("data", "dir"), ("data", "cache_dir"), ("checkpoint", "dir")):
        if (path := settings[section][key]) and not is_remote(path):
            settings[section][key] = os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111
    if (teacher := config.training.teacher) and Path(teacher).expanduser().exists():  # Or else it is a Hub name.
        settings["training"]["teacher"] = os.path.abspath(Path(teacher).expanduser())  # noqa: PTH100
    validated(settings)  # Some contradictions involve a default, and would otherwise show only when the run resumes.
    return settings


def _resumed_progress(stored: dict, record: dict, config: RunConfig) -> Progress:
    """The stored progress. Raises `InputError` if the config, model or data has changed in a way that cannot resume."""
    resuming.require_same_settings(stored["config"], record["config"])
    resuming.require_same_model(stored["description"], record["description"], config.output_dir)
    resuming.require_same_data(stored["corpora"], record["corpora"], config.output_dir)
    progress, stored_mode = Progress(**stored["progress"]), stored["config"]["validation"]["mode"]
    if {stored_mode, config.validation.mode} != {"min", "max"}:
        return progress
    # `validation.mode` was reversed, so the stored best weights and scores no longer apply.
    if progress.step >= config.training.max_steps:
        raise InputError(
            f"validation.mode was {stored_mode}, and a finished run cannot choose its model again; raise "
            "training.max_steps to choose among later validations, or load one of its checkpoints with --step"
        )
    log.info("validation.mode has changed, so the model is chosen among the validations after step %d", progress.step)
    return Progress(progress.step, progress.position, progress.skipped, overflowed=progress.overflowed)
