"""Speech recognition: fine-tuning Whisper on clips with their transcripts, scored by the word error rate."""

import functools
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.config.resolve import set_keys
from transformer_jax.config.schema import Files, Mode, RunConfig
from transformer_jax.data.audio import SAMPLE_RATE, speech_library
from transformer_jax.data.batching.packing import round_up
from transformer_jax.data.batching.speech_rows import EncodedClip, SpeechBatches, SpeechRows
from transformer_jax.data.clips import COLUMNS, Clip, clips_of, measure_clips
from transformer_jax.data.corpus import Corpus, split_by_source
from transformer_jax.data.tokenizers.languages import is_same_language
from transformer_jax.data.tokenizers.speech_tokens import SpeechTaskName, SpeechTokens, with_defaults
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import InputError
from transformer_jax.findings import Finding
from transformer_jax.inference.probes import require_cached_decoding
from transformer_jax.inference.speech.error_rate import word_error_rates
from transformer_jax.inference.transcriber import Transcriber
from transformer_jax.model.base import Model
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.variants.whisper import Whisper
from transformer_jax.ops.cross_entropy import cross_entropy
from transformer_jax.progress import log
from transformer_jax.registry import register
from transformer_jax.tasks.corpora import open_pairs
from transformer_jax.tasks.speech_loss import Styles, spec_augment
from transformer_jax.tasks.task import Task, average_sets, separable_loss

_EPOCHS, _SAMPLES = 3, 3
_SHORTEST_ROW = 96  # Tokens, which hold about 25 seconds of English.
_MIN_CLIPS_TO_SPLIT, _MAX_VALIDATION_CLIPS = 200, 500
_LORA_LEARNING_RATE, _LEARNING_RATE_TIMES_WIDTH = 1e-3, 0.015


class _Table(NamedTuple):
    key: str
    files: Files
    clips: list[Clip]


class _Clips(NamedTuple):
    """A table's clips, after all of them have been read once."""

    language: str
    task: SpeechTaskName
    clips: list[EncodedClip]
    fingerprint: str


@register("task", "speech")
class SpeechTask(Task):
    """The task `speech`. A batch is a dict of `audio`, `tgt`, `labels`, `is_uncased` and both sides' segments."""

    reads = (
        "data.train", "data.valid", "data.split.valid", "training.batch_tokens", "training.batch_tokens_per_device",
        "validation.batch_size", "speech",
    )  # fmt: skip
    defaults: ClassVar[Mapping[str, Any]] = {"training.label_smoothing": 0.0, "training.clip_norm": 1.0}
    slow_scores = True

    def __init__(self, config: RunConfig) -> None:
        if not (config.training.init_from and config.data.train):
            raise InputError(
                "task speech needs training.init_from, a model such as openai/whisper-tiny, and data.train, a table "
                "with the columns audio and text"
            )
        if config.training.teacher:
            raise InputError("task speech does not distill, so it takes no training.teacher")
        for name in ("av", "jiwer", "whisper_normalizer"):
            speech_library(name)
        super().__init__(config)
        self._given = set_keys(config)

    # The data.

    @functools.cached_property
    def _tables(self) -> tuple[list[_Table], dict[str, _Table]]:
        """The training tables and the validation tables, by name. Without `data.valid`, some clips are held out."""
        data = self.config.data
        train, valid = self._read_tables("train", data.corpora), self._read_tables("valid", data.validation_sets)
        if not valid:
            count, total = data.split.valid, sum(len(table.clips) for table in train)
            if count is None:
                count = min(total // 20, _MAX_VALIDATION_CLIPS) if total >= _MIN_CLIPS_TO_SPLIT else 0
            for index, table in enumerate(train):
                # Clips with the same text stay together, so that the model cannot have learned a held-out text.
                texts = Corpus.of(table.key, [(clip.text, "") for clip in table.clips].copy)
                held_out = {
                    text for part in split_by_source([texts], [count * texts.size // total])[0] for text, _ in part
                }
                train[index] = table._replace(clips=[clip for clip in table.clips if clip.text not in held_out])
                if not train[index].clips:
                    raise InputError(f"data.split.valid leaves {table.key} no clip to train on; lower it")
                if held_out:
                    valid.append(table._replace(clips=[clip for clip in table.clips if clip.text in held_out]))
        names = [getattr(table.files, "name", None) or f"set{number}" for number, table in enumerate(valid, 1)]
        if len(set(names)) < len(names):
            raise InputError("two sets in data.valid have the same name; give each a different name")
        return train, dict(zip(names, valid, strict=True))

    def _read_tables(self, kind: str, settings: Sequence[Files]) -> list[_Table]:
        tables, data = [], self.config.data
        for number, files in enumerate(settings):
            key = f"data.{kind}.{number}" if isinstance(getattr(data, kind), list) else f"data.{kind}"
            if unread := [name for name in ("source", "both_ways", "weight") if getattr(files, name, None)]:
                raise InputError(
                    f"task speech takes no {key}.{unread[0]}; give a table with the columns audio and text"
                )
            rows = open_pairs(data, files.model_copy(update={"columns": files.columns or COLUMNS}), key)
            tables.append(_Table(key, files, clips_of(data.path(files.path or ""), rows)))
        return tables

    def _direction(self, table: _Table, tokens: SpeechTokens) -> tuple[str, SpeechTaskName]:
        """A table without a language has that of the training tables, if they have one, or else the model's."""
        first, *others = {(other.files.source_lang, other.files.target_lang) for other in self._tables[0]}
        source, target = table.files.source_lang, table.files.target_lang
        source, target = (source, target) if source or others else (first[0], target or first[1])
        if not (language := tokens.find_language(source)):
            raise InputError(f"set {table.key}.source_lang to the language that is spoken, as a code such as en")
        if target is None or is_same_language(target, language):
            return language, "transcribe"
        if not is_same_language(target, "en"):
            raise InputError(f"Whisper translates only into English, so {table.key}.target_lang cannot be {target}")
        return language, "translate"

    def _encode(self, table: _Table, tokens: SpeechTokens) -> _Clips:
        language, task = self._direction(table, tokens)
        lengths, fingerprint = measure_clips(table.clips, self._whisper.window_samples)
        start, limit = tokens.start_of(language, task), self._whisper.config.max_len
        clips = [EncodedClip.of(clip, size, start, tokens) for clip, size in zip(table.clips, lengths, strict=True)]
        for clip in clips:
            if len(start) + len(clip.ids) > limit:
                raise InputError(
                    f"{clip.clip.name} has {len(clip.ids)} tokens, and the model takes {limit - len(start)}"
                )
        return _Clips(language, task, clips, fingerprint)

    @property
    def _whisper(self) -> Whisper:
        assert self.pretrained
        return self.pretrained.model

    @functools.cached_property
    def _tokens(self) -> SpeechTokens:
        assert self.pretrained and self.pretrained.tokenizer
        return SpeechTokens(self.pretrained.tokenizer)

    @functools.cached_property
    def _train(self) -> list[_Clips]:
        return [self._encode(table, self._tokens) for table in self._tables[0]]

    @functools.cached_property
    def _valid(self) -> dict[str, _Clips]:
        return {name: self._encode(table, self._tokens) for name, table in self._tables[1].items()}

    @property
    def _all_clips(self) -> Iterator[EncodedClip]:
        return (clip for table in (*self._train, *self._valid.values()) for clip in table.clips)

    @functools.cached_property
    def _rows(self) -> SpeechRows:
        model, longest = self._whisper, max(len(clip.start) + len(clip.ids) for clip in self._all_clips)
        length = min(round_up(max(longest, _SHORTEST_ROW), 32), model.config.max_len)
        return SpeechRows(model.window_samples, model.source_positions, length, self._tokens.tokenizer.eos_id)

    @functools.cached_property
    def _styles(self) -> Styles | None:
        """None unless some transcript is in capitals."""
        is_needed = any(clip.is_uncased for clip in self._all_clips)
        return Styles.of(self._tokens.tokenizer, self._whisper.config.tgt_vocab_size) if is_needed else None

    def fingerprints(self) -> dict[str, Any]:
        train, valid = ([table.fingerprint for table in tables] for tables in (self._train, self._valid.values()))
        return {"train": train, "valid": valid or None}

    def report(self, tokenizer: Tokenizer | None) -> Iterator[Finding]:
        for topic, tables in (("Training data", self._train), ("Validation data", self._valid.values())):
            for table in tables:
                yield Finding(topic, _summary(table), None)

    # The model and the defaults.

    def fine_tuned_model(self, pretrained: Model, config: TransformerConfig) -> Model:
        if not isinstance(pretrained, Whisper):
            origin = self.config.training.init_from
            raise InputError(f"task speech needs a Whisper model, and {origin} is a {type(pretrained).__name__}")
        return pretrained.clone(config=config)

    def adapt_pretrained(self, pretrained: Bundle, may_extend: bool) -> Bundle:
        """A model that is fine-tuned on one language, or only to translate, takes that as its default."""
        if (tokenizer := pretrained.tokenizer) is None:
            raise InputError(
                f"task speech needs a model with a tokenizer, which {self.config.training.init_from} lacks"
            )
        directions = [self._direction(table, SpeechTokens(tokenizer)) for table in self._tables[0]]
        (language, *others), tasks = {language for language, _ in directions}, {task for _, task in directions}
        task: SpeechTaskName = "transcribe" if "transcribe" in tasks else "translate"
        languages = with_defaults(tokenizer.languages, None if others else language, task)
        return pretrained._replace(tokenizer=tokenizer.replace(languages=languages))

    def data_defaults(self, tokenizer: Tokenizer | None) -> Mapping[str, Any]:
        defaults: dict[str, Any] = {"validation.metric": "wer"} if self._tables[1] else {}
        if tokenizer is None:
            return defaults
        model, length = self._whisper, self._rows.length
        windows = len(self._rows.pack(self._training_clips, [0]))
        defaults["training.batch_tokens"] = length * min(max(round(math.sqrt(windows) / 8), 1), 32)
        size = max(1, self._given.get("training.batch_tokens", defaults["training.batch_tokens"]) // length)
        steps = min(max(round_up(_EPOCHS * windows // size, 50), 50), 100_000)
        is_lora = self.config.training.lora
        rate = _LORA_LEARNING_RATE if is_lora else float(f"{_LEARNING_RATE_TIMES_WIDTH / model.config.d_model:.1g}")
        defaults |= {"training.learning_rate": rate, "training.warmup_steps": min(steps // 10, 500)}
        if "training.max_steps" not in self._given:
            defaults |= {"training.max_steps": steps, "training.schedule": "linear"}
        return defaults

    def check_model(self, model: Model, variables: dict) -> None:
        require_cached_decoding(model, variables)

    # Training.

    @property
    def _training_clips(self) -> list[EncodedClip]:
        return [clip for table in self._train for clip in table.clips]

    @property
    def _batch_size(self) -> int:
        return max(1, self.config.training.batch_tokens // self._rows.length)

    def batches(self, tokenizer: Tokenizer | None, step: int) -> Iterable:
        for table in self._train:
            log.info("Training on %s", _summary(table))
        return SpeechBatches(self._rows, self._training_clips, self._batch_size, self.config.seed)

    @separable_loss
    def loss(self, model: Any, variables: dict, batch: Any, key: jax.Array | None, label_smoothing: float = 0.0) -> Any:
        features, rngs = model.features(batch["audio"]), None
        if key is not None:
            augment_key, dropout_key = jax.random.split(key)
            has_audio, rngs = batch["audio"].reshape(*features.shape[:2], -1).any(axis=-1), {"dropout": dropout_key}
            features = spec_augment(features, has_audio, augment_key) if self.config.speech.spec_augment else features
        logits = model.apply(variables, features, batch["tgt"], train=key is not None, rngs=rngs)
        counts = batch["tgt_segments"] != 0
        is_uncased, is_cased = counts & batch["is_uncased"], counts & ~batch["is_uncased"]
        total = is_cased.sum() * cross_entropy(logits, batch["labels"], is_cased, label_smoothing=label_smoothing)
        if self._styles is not None:
            total += self._styles.losses(logits, batch["labels"]).sum(where=is_uncased)
        return total / jnp.maximum(counts.sum(), 1)

    # Validation.

    def valid_batches(self, tokenizer: Tokenizer | None) -> Mapping[str, Iterable] | None:
        size, sets = self._batch_size, {}
        for name, table in self._valid.items():
            windows = self._rows.pack(table.clips, [0])
            windows += [[]] * (-len(windows) % size)
            sets[name] = [self._rows.batch(windows[first : first + size]) for first in range(0, len(windows), size)]
        return sets or None

    def metric_modes(self) -> dict[str, Mode]:
        metrics = {name: {"loss": 0.0, "wer": 0.0} for name in self._tables[1]}
        return dict.fromkeys(average_sets(metrics), "min") if metrics else {}

    def scores(self, model: Model, variables: dict, tokenizer: Tokenizer | None) -> Mapping[str, Any]:
        """The word error rate that `evaluate` would give."""
        if not self._valid:
            return {}
        transcriber, scores, samples = Transcriber(model, variables, tokenizer, self.config.decoding_options), {}, []
        for name, (language, task, encoded, _) in self._valid.items():
            paths, references = [clip.clip.path for clip in encoded], [clip.clip.text for clip in encoded]
            with warnings.catch_warnings(action="ignore"):  # A window that loops already counts as errors.
                outputs = transcriber.transcribe(
                    paths,
                    language=language,
                    task=task,
                    batch_size=self.config.validation.batch_size,
                    show_progress=False,
                )
            scores[name] = word_error_rates(outputs, references, "en" if task == "translate" else language)
            del scores[name]["cased_wer"]
            samples += [*zip(map(str, paths), outputs, references, strict=True)][: max(1, _SAMPLES // len(self._valid))]
        return average_sets(scores) | {"samples": samples}


def _summary(table: _Clips) -> str:
    minutes, uncased = sum(c.samples for c in table.clips) / SAMPLE_RATE / 60, sum(c.is_uncased for c in table.clips)
    note = f"; {uncased:,} transcripts are in capitals, so they teach the words but no letter case or punctuation"
    return f"{len(table.clips):,} clips ({minutes:,.1f} minutes of {table.language})" + note * bool(uncased)
