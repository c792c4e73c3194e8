"""The keys of a training config. Each is documented below its definition."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from transformer_jax.data.tokenizers.languages import CODE
from transformer_jax.data.tokenizers.sentencepiece_vocabulary import MIN_VOCAB_SIZE, Algorithm
from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, is_remote, local_or_remote
from transformer_jax.model.config import TransformerConfig
from transformer_jax.runtime.attention_choice import AttentionChoice
from transformer_jax.runtime.precision import Precision

BleuTokenizer = Literal[
    "13a", "intl", "zh", "char", "none", "ja-mecab", "ko-mecab", "flores101", "flores200", "spBLEU-1K"
]
Column = pydantic.StrictInt | str
Code = Annotated[str, Field(pattern=f"^{CODE}$", max_length=40)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Mode = Literal["min", "max"]

# Whether a lower or a higher value is better, for the metrics that need no `validation.mode`.
METRIC_MODES: dict[str, Mode] = {"loss": "min", "perplexity": "min", "bleu": "max", "chrf": "max"}


class Preset(NamedTuple):
    """A named architecture.

    Attributes:
        fields: Where it differs from the defaults of `TransformerConfig`.
        optimizer: The default of `training.optimizer`.
        grows_with_corpus: Whether the default width and depth follow the size of the corpus.
    """

    fields: Mapping[str, Any]
    optimizer: str
    grows_with_corpus: bool


PRESETS = {
    "paper": Preset({}, "adam", grows_with_corpus=False),
    "modern": Preset(
        {
            "pre_norm": True, "norm": "rms", "positions": "rotary", "activation": "silu", "gated": True,
            "use_bias": False, "share_embeddings": True, "tie_output": True,
        },
        "muon",
        grows_with_corpus=True,
    ),
    "t5": Preset(
        {
            "pre_norm": True, "norm": "rms", "norm_epsilon": 1e-6, "positions": "relative", "activation": "gelu_tanh",
            "gated": True, "use_bias": False, "output_bias": False, "scale_attention": False, "scale_embeddings": False,
            "share_embeddings": True,
        },
        "adafactor",
        grows_with_corpus=True,
    ),
}  # fmt: skip


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _paths_as_text(cls, value: Any) -> Any:
        return _as_text(value)


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _section_for(dataclass: type, **more_fields: Any) -> Any:
    """A section with a dataclass's fields, which remembers the ones that were given."""
    fields: dict[str, Any] = {field.name: (field.type, field.default) for field in dataclasses.fields(dataclass)}
    return pydantic.create_model(dataclass.__name__, __base__=Section, **more_fields, **fields)


_PRESET_HELP = (
    "The architecture that the other model keys change. `paper` is the base model of 2017, trained with Adam. `modern` "
    "has pre-norm RMSNorm, rotary positions, SwiGLU, no biases and tied embeddings, is trained with Muon, and is sized "
    "to the corpus. `t5` is T5 1.1 with T5's initialization, is trained with Adafactor, and is sized likewise. "
    "If unset, `t5` for denoising, `modern` for another built-in task with a corpus, and otherwise `paper`."
)

if TYPE_CHECKING:  # The classes are made at run time, so their fields are unknown to a type checker.
    ModelSection = Any
    DecodingSection = Any
else:
    ModelSection = _section_for(
        TransformerConfig, preset=(Literal[*PRESETS] | None, Field(default=None, description=_PRESET_HELP))
    )
    DecodingSection = _section_for(DecodingOptions)


class Files(Section):
    source: str | None = None
    """A UTF-8 file with one source sentence per line. Any data file may end in `.gz`, `.bz2` or `.xz`, or be the only
    file in a `.zip`."""
    target: str | None = None
    """The file with their translations, line by line."""
    path: str | None = None
    """Instead of `source` and `target`, one file of pairs: CSV, JSON, Parquet, a workbook, TMX or XLIFF by its
    extension, and otherwise TSV. For a language model or denoising, a file with one document per line."""
    columns: tuple[Column, Column] | None = None
    """The source column and the target column, each as a name, a language or a number from 1. If unset, the columns
    named `source` and `target`, or the only two. For speech, those named `audio` and `text`."""
    separator: str | None = Field(default=None, pattern=r'^[^"\r\n]$')
    """The character between cells. If unset, it is detected in a `.csv`, and is a tab in other files."""
    header: bool | None = None
    """Whether the first row is a header. If unset, a row that names a source and a target column is a header, a row
    with the end of a sentence is a pair, and any other first row is refused."""
    quoted: bool | None = None
    """Whether cells may be enclosed in `"`, as spreadsheets write them. If unset, true only for a `.csv`."""
    sheet: str | None = None
    """The name of a workbook's sheet. It is needed if several visible sheets have cells."""
    source_lang: Code | None = None
    """The source language, as a code such as `en`. A column of that name is used if `columns` is unset. For speech,
    the language that is spoken."""
    target_lang: Code | None = None
    """The target language, likewise."""
    both_ways: bool = False
    """Also use each pair in the reverse direction. It needs `source_lang` and `target_lang`."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_a_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | os.PathLike) else value

    @pydantic.field_validator("separator", mode="before")
    @classmethod
    def _spelled_tab(cls, value: Any) -> Any:
        return "\t" if value in ("tab", "\\t") else value

    @pydantic.model_validator(mode="after")
    def _one_form(self) -> Self:
        names = ("path", "columns", "separator", "header", "quoted", "sheet")
        table = [name for name in names if getattr(self, name) is not None]
        if table and (self.source or self.target):
            raise ValueError(f"{table[0]} belongs to one file of pairs, and cannot be combined with source and target")
        if not (self.path or (self.source and self.target)):
            raise ValueError("set source and target, or path")
        if self.columns and any(isinstance(column, int) and column < 1 for column in self.columns):
            raise ValueError("columns count from 1")
        if self.columns and self.columns[0] == self.columns[1]:
            raise ValueError("columns must be two different ones")
        if self.both_ways and not (self.source_lang and self.target_lang and self.source_lang != self.target_lang):
            raise ValueError("both_ways needs a source_lang and another target_lang")
        return self


class TrainingFiles(Files):
    weight: PositiveFloat | None = None
    """How often pairs are sampled from this corpus, relative to the others, whose default is 1. If no corpus has a
    weight, each epoch has every pair once."""


class ValidationFiles(Files):
    name: Code | None = None
    """With several validation sets, the name in this set's metrics. If unset, its languages or its file name."""


class Split(Section):
    valid: NonNegativeInt | None = None
    """Without `data.valid`, how many pairs to hold out for validation. If unset, 5% of the corpus, up to 1,000, and
    none for a corpus of under 200 pairs."""
    test: NonNegativeInt = 0
    """How many pairs to hold out as a test set."""


class Data(Section):
    dir: str = "."
    """The folder that relative data paths are resolved against."""
    train: TrainingFiles | list[TrainingFiles] | None = None
    """One corpus, or a list of them."""
    sampling_temperature: PositiveFloat | None = None
    """Sample each corpus in proportion to `size ** (1 / temperature)`. Higher values sample the corpora more evenly."""
    valid: ValidationFiles | list[ValidationFiles] | None = None
    """The validation set, or a list of them. If unset, pairs are held out from `data.train`."""
    split: Split = Split()
    """Holds source sentences out, with all their translations. They are written to the run's `split` folder."""
    drop_duplicates: bool = False
    """Drop a training pair that has already occurred in its corpus."""
    max_length_ratio: float | None = Field(default=None, gt=1)
    """Drop a training pair if one side has over this many times as many tokens as the other."""
    synthetic: bool = False
    """Without `data.train`, train on the demo's synthetic English and German."""
    max_length: int = Field(default=256, ge=2)
    """A training pair with more tokens on either side is dropped. If unset, it is the length of the longest pair or
    twice the 99th percentile, whichever is less, rounded up to a multiple of 256. A language model splits a longer
    document instead. For denoising, it is the length of every source, by default 512."""
    drop_lossy: bool | None = None
    """Whether to drop training pairs that the tokenizer cannot represent, because it loses a character or reads text as
    a control token. If unset, they are dropped, but a run that would drop over 2% of a corpus is refused."""
    source_prefix: str | None = None
    """Text to put before every source, such as T5's task. It is stored with the model."""
    cache_dir: str | None = None
    """Where the tokenized corpus is kept; runs may share it. If unset, `cache` in the run folder."""

    @pydantic.field_validator("train", "valid", mode="plain")
    @classmethod
    def _one_or_many(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        # A plain union would report every mistake twice, once for each of its forms.
        one: Any = TrainingFiles if info.field_name == "train" else ValidationFiles
        many = Annotated[list[one], Field(min_length=1)]
        return pydantic.TypeAdapter(many if isinstance(value, list) else one | None).validate_python(value)

    @pydantic.field_validator("cache_dir")
    @classmethod
    def _local(cls, name: str | None) -> str | None:
        if name and is_remote(name):
            raise ValueError("it must be a local folder, because the cache is memory-mapped")
        return name

    @pydantic.field_serializer("train", "valid")
    def _as_given(self, value: Any) -> Any:
        return value

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.valid and self.split.valid:
            raise ValueError("split.valid cannot be combined with data.valid")
        if self.sampling_temperature and any(files.weight for files in self.corpora):
            raise ValueError("sampling_temperature cannot be combined with a corpus's weight")
        return self

    @property
    def corpora(self) -> list[TrainingFiles]:
        return self.train if isinstance(self.train, list) else [self.train] if self.train else []

    @property
    def validation_sets(self) -> list[ValidationFiles]:
        return self.valid if isinstance(self.valid, list) else [self.valid] if self.valid else []

    def path(self, name: str) -> AnyPath:
        path = local_or_remote(name)
        return path if path.is_absolute() else local_or_remote(self.dir) / path


class TokenizerSection(Section):
    vocab_size: int = Field(default=8000, ge=MIN_VOCAB_SIZE, le=1_000_000)
    """The maximum vocabulary size, for both sides together unless `shared` is false. A small corpus may give fewer
    tokens."""
    algorithm: Algorithm = "bpe"
    """The SentencePiece model type."""
    sample_size: PositiveInt = 1_000_000
    """The maximum number of sentences to train the tokenizer on, sampled from the whole corpus."""
    path: str | tuple[str, str] | None = None
    """An existing SentencePiece model to use; or a list of two, for the source and the target."""
    shared: bool = True
    """One vocabulary for both sides. If false, each side learns a vocabulary."""
    reserved: list[str] = []
    """Strings that are always a single token, such as `<br>`."""
    extend: bool | None = None
    """Add tokens that the corpus needs to the tokenizer from `training.init_from` or `tokenizer.path`: missing
    characters, subwords that contain them, language tags and `reserved`. If unset, the tokenizer is extended if over
    0.1% of a corpus would lose characters, but gains no language tags."""
    new_pieces: NonNegativeInt = 4000
    """With `extend`, the maximum number of new subwords for each side."""

    @pydantic.field_validator("path", mode="before")
    @classmethod
    def _each_path_as_text(cls, value: Any) -> Any:
        return [*map(_as_text, value)] if isinstance(value, list | tuple) else value

    @pydantic.model_validator(mode="after")
    def _a_model_for_each_side(self) -> Self:
        if isinstance(self.path, str) and not self.shared:
            raise ValueError("shared=false needs two models in path, as in [source.model, target.model]")
        return self

    @property
    def is_separate(self) -> bool:
        return not self.shared or isinstance(self.path, tuple)


class Denoising(Section):
    objective: Literal["span_corruption", "ul2"] = "span_corruption"
    """T5's span corruption, or UL2's mixture of seven denoisers."""
    noise_density: float = Field(default=0.15, gt=0, le=0.99)
    """The fraction of the tokens that span corruption masks."""
    mean_span_length: float = Field(default=3.0, ge=1)
    """The mean number of tokens in a masked span."""

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in ("noise_density", "mean_span_length"):
            if self.objective == "ul2" and getattr(self, name) != Denoising.model_fields[name].default:
                raise ValueError(f"{name} cannot be combined with objective ul2, whose denoisers each set it")
        return self


class Speech(Section):
    spec_augment: bool = True
    """Mask random spans of time and bands of frequency in the training audio's features."""


class Lora(Section):
    rank: PositiveInt = 8
    """The rank of each kernel's update."""
    alpha: PositiveFloat = 16
    """The update is scaled by `alpha / rank`."""
    layers: list[str] = Field(default=["*attention/query", "*attention/value"], min_length=1)
    """Patterns for the paths of the linear layers to update."""
    unfrozen: list[str] | None = None
    """Patterns for weights that are trained in full as well."""


class Training(Section):
    max_steps: PositiveInt = 100_000
    """How many updates to make. Raise it to continue a finished run."""
    batch_tokens: PositiveInt = 4096
    """Target positions in one update, over all devices and with padding. In translation, a batch has fewer if its
    sources would take over twice as many. For speech, each window of audio takes a row of at least 96 positions."""
    batch_tokens_per_device: PositiveInt | None = None
    """Instead of `batch_tokens`: a new run multiplies it by the number of devices, and keeps that batch on any mesh."""
    micro_batch_tokens: PositiveInt | None = None
    """The maximum number of target positions that one device computes at once, but at least one row. Gradients are
    accumulated over such micro-batches. For batches without `tgt_segments`, it counts rows. If unset, as many as fit in
    memory."""
    parallel_micro_batches: PositiveInt | None = None
    """Split the rows that a device computes at once into this many micro-batches, which a CPU computes in a thread
    each. It needs a `separable_loss`, and rows that do not split evenly enough stay together. If unset, 2 for a run
    that starts on a CPU without a mixture of experts, and otherwise 1."""
    length_multiple: PositiveInt | None = None
    """Rows are padded to a multiple of this length. If unset, 4 for a run that starts on a CPU, 8 on a GPU and 128 on a
    TPU."""
    loss: str | None = None
    """A registered loss to train with. If unset, the task's. `valid_loss` is always the task's loss."""
    optimizer: str = "adam"
    """`adam`, `adamw`, `muon`, `adafactor` or a registered optimizer. Muon updates the layers' kernels, and leaves the
    other weights to AdamW. Adafactor's learning rate is relative to each weight's size, which suits T5."""
    learning_rate: PositiveFloat | None = None
    """The peak learning rate, at the end of the warm-up. With null, the paper's: `(d_model * warmup_steps)^-0.5`."""
    schedule: str = "inverse_sqrt"
    """The learning rate after the warm-up: `inverse_sqrt` as in the paper, `linear` or `cosine` decay to zero at
    `max_steps`, `constant`, or a registered schedule."""
    warmup_steps: NonNegativeInt = 4000
    """Updates in which the learning rate rises linearly from zero."""
    adam_beta1: Fraction = 0.9
    """Adam's decay of the mean gradient."""
    adam_beta2: Fraction = 0.98
    """Adam's decay of the mean squared gradient."""
    adam_epsilon: PositiveFloat = 1e-9
    """Added to Adam's denominator."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay of kernels and embeddings, for AdamW and Muon."""
    clip_norm: PositiveFloat | None = None
    """Clip the gradients to this global norm."""
    label_smoothing: Fraction = 0.1
    """The label smoothing of the training loss. For a language model and for denoising, the default is 0."""
    balance_weight: NonNegativeFloat = 0.01
    """The weight of a mixture of experts' load-balancing loss."""
    average_decay: Fraction | None = None
    """Keep a moving average of the weights with this decay, and validate and save that."""
    precision: Precision = "auto"
    """The dtype of matmuls and activations. `auto` is bfloat16 where the device is faster with it, and float16 on a T4
    or V100. A float16 run scales its loss, and continues in float32 if it overflows at every scale."""
    attention: AttentionChoice = "auto"
    """The attention kernel. `auto` uses the device's fused kernel if the model meets its requirements."""
    scan_layers: bool | None = None
    """Run the layers in a scan, so that compile time does not grow with depth. If unset, true for a run that starts on
    an accelerator with over 24 layers in all."""
    remat: bool = False
    """Recompute each layer in the backward pass, which trades time for memory."""
    init_from: str | None = None
    """Start from the weights, tokenizer and architecture of a run, a model or a Hugging Face model."""
    teacher: str | None = None
    """Distill from this run, model folder or Hugging Face model, which must have the same vocabulary."""
    teacher_weight: float = Field(default=0.5, gt=0, le=1)
    """The weight of the KL divergence from the teacher's next-token distribution. The cross-entropy with the labels has
    the rest."""
    teacher_temperature: PositiveFloat = 1.0
    """Both models' logits are divided by this in the KL divergence, which is then multiplied by its square."""
    freeze: list[str] = []
    """Shell patterns for the paths of parameters that are not trained, such as `encoder/*`."""
    lora: Lora | None = None
    """Train low-rank updates alone. The saved model has them merged in."""
    first_new_ids: tuple[NonNegativeInt, NonNegativeInt] | None = None
    """The first source id and the first target id that were added to a pretrained tokenizer. Embeddings from these ids
    on are trained even under `freeze` or `lora`, and Adam's updates to them are scaled by their norm. A run that
    extends its tokenizer sets this key itself."""
    log_every: PositiveInt = 100
    """Updates between lines of `metrics.jsonl`."""
    profile_step: PositiveInt | None = None
    """Record a profiler trace of five updates from this one on, in the run's `profile` folder."""
    peak_tflops: PositiveFloat | None = None
    """One device's peak throughput in TFLOP/s, from which `mfu` is computed. It is known for common accelerators."""

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.weight_decay and self.optimizer == "adam" and "optimizer" in self.model_fields_set:
            raise ValueError("weight_decay needs optimizer adamw or muon")
        if self.lora and self.freeze:
            raise ValueError("freeze cannot be combined with lora, which freezes every weight")
        if self.lora and not self.init_from:
            raise ValueError("lora needs init_from")
        return self


class Validation(Section):
    every_steps: PositiveInt = 1000
    """Updates between validations. There is one at the end too."""
    metric: str = "loss"
    """The validation metric that chooses the best weights, such as `loss`, `chrf` or `bleu`, which is the default for
    translation, as `wer` is for speech. With `loss`, nothing is decoded until the end. With several validation sets it
    is their mean, or one set's, as in `en-de_bleu`. It may be a metric that a task or `training.loss` returns."""
    mode: Mode | None = None
    """Whether a lower or a higher `metric` is better. It is required for metrics other than `loss`, `perplexity`,
    `bleu` and `chrf`."""
    patience: PositiveInt | None = None
    """Stop after this many validations in a row without a new best."""
    tokenize: BleuTokenizer | None = None
    """sacreBLEU's tokenizer. If unset, `zh` for Chinese, `char` for Japanese, Korean, Thai and the like, else `13a`."""
    batch_size: PositiveInt | None = None
    """The maximum number of sentences decoded at once on each device. If unset, it follows the free memory."""
    precision: Precision = "auto"
    """As `--precision` of `evaluate`: `auto` is bfloat16 on an accelerator that has it, and float16 on a T4 or V100."""


class Checkpointing(Section):
    every_steps: PositiveInt | None = None
    """Updates between checkpoints. If unset, 1,000 unless `every_minutes` is set. There is one at the end, and on
    SIGTERM or Ctrl-C, too."""
    every_minutes: PositiveFloat | None = None
    """Save whenever this much time has passed since the last checkpoint."""
    keep: PositiveInt = 5
    """How many of the latest checkpoints to keep."""
    keep_best: NonNegativeInt = 0
    """Also save and keep this many of the steps with the best `validation.metric`."""
    dir: str | None = None
    """A local or `gs://` folder for this run's checkpoints. If unset, `checkpoints` in the run folder."""


class MeshSection(Section):
    data: PositiveInt | None = None
    """The size of the data-parallel axis, over which the weights are replicated. If unset, all remaining devices."""
    fsdp: PositiveInt = 1
    """The size of the axis that shards the batch, the weights and the optimizer state."""
    tensor: PositiveInt = 1
    """The size of the tensor-parallel axis, which shards each layer's heads and hidden units."""


class RunConfig(Section):
    output_dir: str = Field(default="runs/default", min_length=1)
    """The run folder."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Decides the initial weights, the order of the data, dropout, and the noise of denoising."""
    task: str = "translation"
    """`translation`, `language_model`, `denoising`, `speech` or a registered one."""
    model_type: str | None = None
    """A registered model class to train in place of the task's, such as a subclass of `Transformer`."""
    model: ModelSection = ModelSection()
    """A `preset`, and the fields of `TransformerConfig`. The vocabulary sizes follow the tokenizer, if there is one."""
    tokenizer: TokenizerSection = TokenizerSection()
    data: Data = Data()
    denoising: Denoising = Denoising()
    speech: Speech = Speech()
    training: Training = Training()
    validation: Validation = Validation()
    decoding: DecodingSection = DecodingSection()
    """The fields of `DecodingOptions`, for validation and as the model's defaults."""
    checkpoint: Checkpointing = Checkpointing()
    mesh: MeshSection = MeshSection()
    extra: dict[str, pydantic.JsonValue] = {}
    """Your own values, such as `extra.kd_alpha=0.5`. They are saved with the run. A task reads them as
    `config.extra["kd_alpha"]`, and a loss gets the dict if it has a parameter named `extra`."""

    @pydantic.field_validator("output_dir")
    @classmethod
    def _local(cls, name: str) -> str:
        if is_remote(name):
            raise ValueError("it must be a local folder; a remote path goes in checkpoint.dir")
        return name

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.model.share_embeddings and self.tokenizer.is_separate and not self.training.init_from:
            raise ValueError("model.share_embeddings needs one vocabulary, and the tokenizer has one for each side")
        return self

    def architecture(self, **fields: Any) -> TransformerConfig:
        """The model section as a `TransformerConfig`, in which `fields` take precedence."""
        return _build("model", TransformerConfig, self.model.model_dump(exclude={"preset"}) | fields)

    @property
    def decoding_options(self) -> DecodingOptions:
        return _build("decoding", DecodingOptions, self.decoding.model_dump())

    @property
    def folder(self) -> Path:
        return Path(self.output_dir).expanduser()

    @property
    def cache_dir(self) -> Path:
        return Path(self.data.cache_dir).expanduser() if self.data.cache_dir else self.folder / "cache"

    @property
    def checkpoint_dir(self) -> str:
        return self.checkpoint.dir or str(self.folder / "checkpoints")


def _build(section: str, dataclass: type, fields: dict[str, Any]) -> Any:
    try:
        return dataclass(**fields)
    except InputError as error:
        raise InputError(f"{section}.{error}") from error
