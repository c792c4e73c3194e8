"""The models that a server has, and which of them translates a direction."""

import dataclasses
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import langcodes

from transformer_jax.data.tokenizers import language_codes
from transformer_jax.data.tokenizers.languages import Languages, Side
from transformer_jax.errors import InputError
from transformer_jax.inference.translator import Translator
from transformer_jax.serving.protocol import AUTO, Language, TranslateRequest


class TooLarge(InputError):
    pass


@dataclasses.dataclass(frozen=True)
class ServedModel:
    """`options` go to every call. A side with no stored language takes any, and is listed under its `labels`."""

    translator: Translator
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    labels: tuple[str | None, str | None] = (None, None)

    @property
    def languages(self) -> Languages:
        return self.translator.tokenizer.languages

    def direction(self, source: str, target: str) -> tuple[str | None, str | None]:
        """The model's own codes. `auto` detects nothing, so it needs a model that is not told the source language."""
        if source == AUTO and self.languages.source_tag and not self.languages.default("source"):
            listed = language_codes.listed(self.languages.sources)
            raise InputError(f"languages are not detected, so source must be one of {listed}")
        found = self.languages.find("target", target)
        if source == AUTO and not self.languages.default("source"):
            sources = [own for own, into in self.languages.directions if into == found] or self.languages.sources
            return next(iter(sources), None), found
        return self.languages.find("source", None if source == AUTO else source), found

    def directions(self) -> list[tuple[str, str]]:
        """In the short codes that clients know, such as `de` for `deu_Latn`."""
        sources, targets = self._names("source"), self._names("target")
        pairs = [(source, target) for source in sources for target in targets if source != target]
        return [(sources[source], targets[target]) for source, target in self.languages.directions or pairs]

    def translate(self, asked: TranslateRequest, defaults: dict[str, bool], cancel: threading.Event) -> list[list[str]]:
        """Each text's translation, and then its alternatives."""
        source, target = self.direction(asked.source, asked.target)
        settings = self.translator.options.changed(**{k: v for k, v in self.options.items() if k != "batch_size"})
        how: dict[str, Any] = defaults | asked.model_dump(include=set(defaults), exclude_none=True)
        if not how["split_sentences"] and asked.format == "text":
            tokenizer = self.translator.tokenizer.speaking(self.languages.chosen(source, target))
            limit = settings.source_limit(self.translator.max_len)
            if any(len(ids) > limit for ids in tokenizer.encode_all(asked.texts)):
                raise TooLarge(f"a text has more than {limit} tokens; shorten it, or set split_sentences")
        if (count := min(1 + asked.alternatives, settings.width)) <= asked.alternatives:
            warnings.warn(f"the server's --beam-size allows only {count - 1} alternatives", stacklevel=1)
        for own, code, label in zip((source, target), (asked.source, asked.target), self.labels, strict=True):
            if label and not own and code != AUTO and not language_codes.is_same_language(code, label):
                warnings.warn(f"{code!r:.40} has no effect: the model is served for {label}", stacklevel=1)
        found = self.translator.n_best(
            asked.texts, count, source_lang=source, target_lang=target, format=asked.format, cancel=cancel,
            **how, **self.options,
        )  # fmt: skip
        return [list(dict.fromkeys(own.text for own in translations)) for translations in found]

    def _names(self, side: Side) -> dict[str, str]:
        known, label = self.languages.known(side), self.labels[side == "target"]
        return {code: language_codes.shortest(code, known) for code in known} or ({label: label} if label else {})


def model_for(models: Sequence[ServedModel], source: str, target: str) -> ServedModel:
    """The first that has the direction, before one that was not trained on it, before one that takes any."""
    fitting, refusals = [], []
    for model in models:
        try:
            direction, languages = model.direction(source, target), model.languages
        except InputError as error:
            refusals.append(error)
        else:
            is_untrained = bool(languages.directions) and direction not in languages.directions
            fitting.append(((direction.count(None), is_untrained), direction[0], model))
    if not fitting:
        raise refusals[0] if len(models) == 1 else InputError(f"no model translates {source!r:.40} to {target!r:.40}")
    best_rank, _, best = min(fitting, key=lambda entry: entry[0])
    sources = sorted({own for rank, own, _ in fitting if own and rank == best_rank})
    if source == AUTO and not all(language_codes.is_same_language(own, sources[0]) for own in sources):
        raise InputError(f"languages are not detected, so source must be one of {language_codes.listed(sources)}")
    return best


def languages_of(models: Sequence[ServedModel]) -> list[Language]:
    targets: dict[str, set[str]] = {}
    for source, target in (direction for model in models for direction in model.directions()):
        targets.setdefault(source, set()).add(target)
        targets.setdefault(target, set())
    return [Language(code=code, name=_name(code), targets=sorted(targets[code])) for code in sorted(targets)]


def _name(code: str) -> str:
    return langcodes.Language.get(code).display_name() if langcodes.tag_is_valid(code) else code
