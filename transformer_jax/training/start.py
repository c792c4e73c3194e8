"""Where a run starts from: its whole config, its task, and a new model, a pretrained one or a checkpoint's."""

import dataclasses
import json
import math
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from transformer_jax import registry
from transformer_jax.checkpoints import ownership, run_folder
from transformer_jax.checkpoints.description import Bundle, describe
from transformer_jax.checkpoints.migrate import FORMER_DEFAULTS
from transformer_jax.checkpoints.run_checkpoints import bundle_of, new_record, read_record
from transformer_jax.checkpoints.shapes import check_tensors, shapes_by_path, weight_shapes
from transformer_jax.checkpoints.steps import saved_steps
from transformer_jax.checkpoints.store import Checkpoint
from transformer_jax.config import defaults
from transformer_jax.config.resuming import require_same_run, require_same_task
from transformer_jax.config.schema import RunConfig, Training
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.errors import InputError
from transformer_jax.files import is_remote
from transformer_jax.inference.loading import read_bundle
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.transformer import Transformer
from transformer_jax.progress import log
from transformer_jax.runtime.attention_choice import choose_attention
from transformer_jax.runtime.precision import precision_name, with_fields, with_training_precision, without_float16
from transformer_jax.tasks.task import Task
from transformer_jax.tasks.text import BATCH_KEYS, TASK_KEYS
from transformer_jax.training import validation
from transformer_jax.training.optimizer import make_optimizer
from transformer_jax.training.state import Progress

_KEYS_OF_FIELDS = {
    "dtype": "precision",
    "activation_dtype": "precision",
    "attention_backend": "attention",
    "remat": "remat",
    "scan_layers": "scan_layers",
}


class Given(NamedTuple):
    """What a caller of `train` passes in place of the task's."""

    batches: Iterable | None = None
    valid_batches: Iterable | None = None
    tokenizer: BaseTokenizer | None = None


@dataclasses.dataclass(frozen=True)
class Start:
    """`config` has all its defaults. `bundle` has no variables. A new run has no `checkpoint` or `stored_settings`."""

    config: RunConfig
    task: Task
    bundle: Bundle
    checkpoint: Checkpoint | None
    progress: Progress
    micro_batch_is_given: bool
    has_own_tokenizer: bool  # One that the run has learned, or read from `tokenizer.path`.
    stored_settings: dict[str, Any]  # By dotted key.
    saved_by: str | None = None  # The folder of the run that saved the checkpoint.

    @property
    def is_finished(self) -> bool:
        return is_finished(self.config, self.progress)

    @property
    def tokenizer_keys(self) -> set[str]:
        """Those of the section that act."""
        settings, is_pretrained = self.config.tokenizer, bool(self.config.training.init_from)
        of_extending = set() if settings.extend is None else {"extend"}
        of_extending |= {"new_pieces", "reserved"} if settings.extend else set()
        if not self.has_own_tokenizer:
            return of_extending if is_pretrained else set()
        if settings.path:
            return {"path", "shared", "reserved"} | of_extending
        return {"vocab_size", "algorithm", "sample_size", "shared", "reserved"}

    def record(self) -> dict:
        """The part of each checkpoint's record that never changes."""
        settings = _resolved(self.config, self.bundle)
        settings["tokenizer"] = {key: own for key, own in settings["tokenizer"].items() if key in self.tokenizer_keys}
        if not settings["tokenizer"]:
            del settings["tokenizer"]
        folder, corpora = str(self.config.folder.resolve()), self.task.text_corpora.fingerprints
        return new_record(self.bundle, config=settings, corpora=corpora, folder=folder)

    @property
    def tokenizer_files(self) -> dict[str, bytes]:
        return self.bundle.tokenizer.files() if self.bundle.tokenizer else {}

    def files(self) -> dict[str, bytes]:
        """Those of the run folder that never change, by their relative paths."""
        return self.tokenizer_files | self.task.files()


def is_finished(config: RunConfig, progress: Progress) -> bool:
    return progress.step >= config.training.max_steps or progress.stale >= (config.validation.patience or math.inf)


def find_start(config: RunConfig, given: Given, step: int | None = None) -> tuple[Start, dict | None]:
    """Goes on from checkpoint `step`, or the last, if there is one. Also returns pretrained first weights.

    It writes nothing.
    """
    checkpoint = Checkpoint(config.checkpoint_dir, step) if saved_steps(config.checkpoint_dir) else None
    record = read_record(checkpoint) if checkpoint else None
    if record:
        ownership.refuse_another_runs_checkpoints(config.folder, config.checkpoint_dir, record["folder"])
        require_same_task(record, config.task, config.output_dir)
    else:
        run_folder.refuse_to_replace_a_model(config.folder, config.checkpoint_dir)
    is_given = config.training.micro_batch_tokens is not None
    task = _open_task(config, given, record)
    validation.check_settings(task)
    learns = not config.training.init_from and ("tokenizer" in record["config"] if record else not given.tokenizer)
    if record:
        bundle, stored = _resumed(task, given, record), flatten_dict(record["config"], sep=".")
        config = task.config
        progress = validation.resumed_progress(Progress(**record["progress"]), stored["validation.mode"], config)
        start = Start(config, task, bundle, checkpoint, progress, is_given, learns, stored, record["folder"])
        require_same_run(record, start.record())
        if "notice" in record and not start.is_finished:
            log.warning("%s", record["notice"])
        return start, None
    bundle = task.fit_lengths(_pretrained(task, given) if config.training.init_from else _new(task, given))
    depth = task.count_layers(bundle.model.config) if hasattr(bundle.model, "scan_layers") else 0
    config = defaults.with_scan_layers(task.config, depth, jax.local_devices()[0])
    start = Start(config, task, bundle._replace(variables={}), None, Progress(), is_given, learns, {})
    return start, bundle.variables.get("params")


def fit_to_device(
    model: Any, training: Training, mesh: Mesh, lengths: Sequence[tuple[int, int]], overflowed: bool = False
) -> tuple[Any, str]:
    """The model as it will run, and words that say how."""
    how, device = {"remat": training.remat, "scan_layers": bool(training.scan_layers)}, jax.local_devices()[0]
    if lacking := [name for name, is_on in how.items() if is_on and not hasattr(model, name)]:
        raise InputError(f"training.{lacking[0]} needs a field of that name, which {type(model).__name__} lacks")
    given, model = model, with_training_precision(model, training.precision, device)
    model = without_float16(model) if overflowed else model
    backend, attention = choose_attention(model, training.attention, mesh, device, lengths)
    words = f"{precision_name(model)}, {attention}" + ", scanned layers" * how["scan_layers"]
    model = with_fields(model, attention_backend=backend, **how)
    for field, key in _KEYS_OF_FIELDS.items():
        if hasattr(model, field) and getattr(given, field) not in (getattr(Transformer, field), getattr(model, field)):
            warnings.warn(f"the model's {field} has no effect in this run; set training.{key}", stacklevel=1)
    return model, words


def _open_task(config: RunConfig, given: Given, record: dict | None) -> Task:
    kind = registry.look_up("task", config.task)
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise InputError(f"the task {config.task} must be a subclass of Task")
    _refuse_set(
        config,
        [key for key in TASK_KEYS if not _is_under(key, kind.reads)],
        f"the task {config.task} does not read it",
        kind.reads,
    )
    if given.batches is not None:
        _refuse_set(config, BATCH_KEYS, "train was given batches")
    if given.valid_batches is not None:
        _refuse_set(
            config,
            ["data.train", "data.synthetic", "data.valid"] if kind.reads else [],
            "train was given valid_batches; give both sets in one way",
        )
    if given.tokenizer is not None and not record:
        _refuse_set(config, ["tokenizer"], "train was given a tokenizer")
    if not isinstance(given.tokenizer, BaseTokenizer | None):
        raise InputError(
            f"tokenizer must be a Tokenizer or one that load returned, not a {type(given.tokenizer).__name__}"
        )
    config = defaults.completed(defaults.as_stored(config, record["config"]) if record else config, kind.defaults)
    make_optimizer(config.training, 1)  # These find mistakes before slow work.
    if config.training.loss:
        registry.look_up("loss", config.training.loss)
    task = kind(config)
    if not hasattr(task, "config"):
        raise InputError(f"the __init__ of the task {config.task} must call super().__init__(config)")
    return task


def _refuse_set(config: RunConfig, keys: Sequence[str], reason: str, spared: Sequence[str] = ()) -> None:
    """A key that has its default passes, for a run's stored config has them all."""
    usual = flatten_dict(RunConfig().model_dump(), sep=".")
    for key, value in flatten_dict(config.model_dump(), sep=".").items():
        is_default = value in (usual.get(key), (usual | FORMER_DEFAULTS).get(key))
        if _is_under(key, keys) and not _is_under(key, spared) and not is_default:
            raise InputError(f"{key} has no effect: {reason}")


def _is_under(key: str, sections: Sequence[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def _new(task: Task, given: Given) -> Bundle:
    _configured(task, None, None)  # Finds mistakes before a tokenizer is learned.
    return _configured(task, None, task.with_languages(given.tokenizer or task.tokenizer()))


def _pretrained(task: Task, given: Given) -> Bundle:
    origin = task.config.training.init_from or ""
    start = read_bundle(origin)
    if given.tokenizer and start.tokenizer and given.tokenizer.files() != start.tokenizer.files():
        raise InputError(f"training.init_from ({origin}) has its own tokenizer, and train was given another")
    # The model learns its spaces from its targets, and French, for one, has a space before "?".
    tokenizer = start.tokenizer.without_clean_up() if start.tokenizer else given.tokenizer
    start = task.adapt_pretrained(start._replace(tokenizer=tokenizer), may_extend=not given.tokenizer)
    bundle = _configured(task, start, start.tokenizer)
    if task.text_corpora.train and bundle.tokenizer is None:
        raise InputError(f"training.init_from needs a model with a tokenizer, which {origin} is not")
    found, expected = flatten_dict(start.variables["params"], sep="/"), shapes_by_path(weight_shapes(bundle.model))
    if type(bundle.model) is not type(start.model):  # It may have a new head, and may leave an old one out.
        new, unused = sorted(expected.keys() - found.keys()), sorted(found.keys() - expected.keys())
        if len(new) == len(expected):
            raise InputError(
                f"no weight of {origin}, such as {unused[0]}, has the path of one of the model's, such as {new[0]}"
            )
        for paths, fate in ((new, "are not in {}, and start anew"), (unused, "of {} are not used")):
            if paths:
                log.warning(
                    "%d weights %s: %s",
                    len(paths),
                    fate.format(origin),
                    ", ".join(paths[:4]) + ", ..." * (len(paths) > 4),
                )
        found = {path: weight for path, weight in found.items() if path in expected}
        expected = {path: expected[path] for path in found}
    check_tensors(shapes_by_path(found), expected, f"the config's model.* does not fit training.init_from ({origin})")
    return bundle._replace(variables={"params": unflatten_dict(found, sep="/")})


def _resumed(task: Task, given: Given, record: dict) -> Bundle:
    stored = bundle_of(record, task.config.checkpoint_dir)
    # Without `init_from`, a key that has been taken out of the config is a change too.
    tokenizer = task.with_languages(given.tokenizer) if given.tokenizer else stored.tokenizer
    return _configured(task, stored if task.config.training.init_from else None, tokenizer)


def _configured(task: Task, base: Bundle | None, tokenizer: BaseTokenizer | None) -> Bundle:
    """The model that the config describes. What that leaves unset is as in `base`, or the default."""
    config = task.config
    fields, decoding = (section.model_dump(exclude_unset=True) for section in (config.model, config.decoding))  # type: ignore[attr-defined]
    if base or tokenizer or task.text_corpora.train:
        sizes = base.model.config if base else TransformerConfig()
        for name, side in (("src_vocab_size", tokenizer and tokenizer.source_side), ("tgt_vocab_size", tokenizer)):
            fields[name] = side.vocab_size if side and not base else getattr(sizes, name)
    if not base and config.tokenizer.is_separate and fields.get("share_embeddings"):
        raise InputError("model.share_embeddings needs one vocabulary, and the tokenizer has one for each side")
    architecture = _replace("model", base.model.config if base else TransformerConfig(), fields)
    if config.model_type:
        model = registry.look_up("model", config.model_type)(architecture)
    else:
        model = task.model_to_fine_tune(base.model, architecture) if base else task.model(architecture)
    if getattr(model, "architecture", architecture) != architecture:
        model = model.clone(config=model.architecture)
    bundle = Bundle(model, {}, tokenizer, _replace("decoding", (base or Bundle(None, {}, None)).decoding, decoding))
    describe(model, tokenizer, bundle.decoding)  # It refuses a model that could not be saved.
    return bundle.with_source_prefix(config.data.source_prefix)


def _replace(section: str, base: Any, given: dict) -> Any:
    try:
        return dataclasses.replace(base, **given)
    except InputError as error:
        raise InputError(f"{section}.{error}") from error


def _resolved(config: RunConfig, bundle: Bundle) -> dict:
    """The config with all its defaults. Its paths to data and checkpoints hold in any working directory."""
    settings = config.model_dump(mode="json")
    settings["model"] = dataclasses.asdict(bundle.model.config)
    settings["decoding"] = json.loads(json.dumps(vars(bundle.decoding)))  # As it is read back, with lists for tuples.
    for section, key in (("data", "dir"), ("data", "cache_dir"), ("checkpoint", "dir")):
        if (path := settings[section][key]) and not is_remote(path):
            settings[section][key] = os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111
    return settings
