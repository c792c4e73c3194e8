"""Routing each text to a model that has its language direction, under the language codes that clients use.

A text is never answered in another language than the requested one.
"""

import collections
import dataclasses
import functools
import itertools
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import langcodes

from transformer_jax.data.tokenizers.languages import format_codes, is_same_language, matching_codes, shortest_code
from transformer_jax.errors import InputError
from transformer_jax.inference.translator import Translator
from transformer_jax.serving.detection import Detector
from transformer_jax.serving.protocol import AUTO, Detection, Language, TranslateRequest

Direction = tuple[str, str]

_ALIASES = {"zh": "zh-Hans", "zt": "zh-Hant", "pb": "pt-BR"}  # LibreTranslate's.
_NON_DEFAULT_VARIANTS = {"zh-Hant": "zh-Hans", "pt-BR": "pt-PT"}  # To clients, plain `zh` and `pt` mean the values.


@dataclasses.dataclass(frozen=True)
class ServedModel:
    """`options` are passed to every call. `labels` are the source and target languages, if the model stores none."""

    name: str
    translator: Translator
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    labels: tuple[str | None, str | None] = (None, None)

    @functools.cached_property
    def directions(self) -> frozenset[Direction]:
        """The language directions, in the model's codes. Empty for a model without languages, such as a summarizer."""
        tokenizer = self.translator.tokenizer
        if trained := tokenizer.prefixed_directions or tokenizer.languages.directions:
            return frozenset(trained)
        stored = (tokenizer.languages.sources, tokenizer.languages.targets)
        sources, targets = (
            codes or ((label,) if label else ()) for codes, label in zip(stored, self.labels, strict=True)
        )
        missing = [f"--{side}-lang" for side, codes in (("source", sources), ("target", targets)) if not codes]
        if len(missing) == 1 or (missing and "split_sentences" in self.translator.text_steps):
            raise InputError(f"{self.name} does not store its languages; give {' and '.join(missing)}")
        pairs = list(itertools.product(sources, targets))
        return frozenset([pair for pair in pairs if pair[0] != pair[1]] or pairs)

    @functools.cached_property
    def client_directions(self) -> frozenset[Direction]:
        """The directions in the short codes that clients know, such as `de` for `deu_Latn`."""
        sources, targets = (
            {code: _client_code(name, [*side]) for name, code in side.items()} for side in self._codes_by_side
        )
        return frozenset((sources[source], targets[target]) for source, target in self.directions)

    def find(self, source: str, target: str) -> Direction | None:
        """The direction that a client's codes mean, if the model has it."""
        candidates = [
            [side[name] for name in _client_matches(code, [*side])]
            for code, side in zip((source, target), self._codes_by_side, strict=True)
        ]
        pairs = self.directions.intersection(itertools.product(*candidates))
        return next(iter(pairs)) if len(pairs) == 1 else None

    def translate(
        self, texts: list[str], direction: Direction | None, query: TranslateRequest, cancel: threading.Event
    ) -> list[list[str]]:
        """Each text's translation, and then its alternatives."""
        fields = {"format", "split_sentences", "protect", "truncate"}
        options = self.options | query.model_dump(include=fields, exclude_none=True)
        tokenizer = self.translator.tokenizer
        for side, code in zip(("source", "target"), direction or (), strict=False):
            if tokenizer.prefixed_directions or len(tokenizer.languages.known(side)) > 1:  # type: ignore[arg-type]
                options[f"{side}_lang"] = code
        width = self.translator.options.changed(beam_size=options.get("beam_size")).width
        if query.alternatives >= width:
            warnings.warn(f"the server's --beam-size allows only {width - 1} alternatives", stacklevel=1)
        results = self.translator.n_best(texts, min(1 + query.alternatives, width), cancel=cancel, **options)
        return [list(dict.fromkeys(hypothesis.text for hypothesis in hypotheses)) for hypotheses in results]

    @functools.cached_property
    def _codes_by_side(self) -> list[dict[str, str]]:
        """The model's source codes and its target codes, each under its standard name."""
        sides = ({direction[side] for direction in self.directions} for side in (0, 1))
        return [{code if code == "zh" else _ALIASES.get(code, code): code for code in sorted(side)} for side in sides]


def check_labels(models: Sequence[ServedModel], source: str | None, target: str | None) -> None:
    """Refuses a --source-lang or --target-lang that no model has, because they all store other languages."""
    for side, (name, code) in enumerate((("source", source), ("target", target))):
        if code and not any(_client_matches(code, [*model._codes_by_side[side]]) for model in models):
            raise InputError(
                f"no model has the {name} language {code!r}, because they store others; drop --{name}-lang"
            )


class Router:
    """Sends each text to the first model that has its direction.

    Attributes:
        directions: All served directions, in the codes that clients know.
        languages: The same directions, in the form in which `/languages` lists them.
    """

    def __init__(self, models: Sequence[ServedModel]) -> None:
        self.models, served = models, set[Direction]()
        for model in models:
            if not model.directions and len(models) > 1:
                raise InputError(f"{model.name} stores no languages; give --source-lang and --target-lang")
            if model.directions and model.client_directions <= served:
                raise InputError(
                    f"{model.name} would get no request, because earlier models have its languages; drop it"
                )
            served |= model.client_directions
        self.directions = sorted(served)
        targets: dict[str, list[str]] = {code: [] for code in sorted(set().union(*served))}
        for source, target in self.directions:
            targets[source].append(target)
        self.languages = [
            Language(code=code, name=_display_name(code), targets=codes) for code, codes in targets.items()
        ]
        self._codes, self._sources = list(targets), [code for code, codes in targets.items() if codes]
        self._detector = Detector()
        self._sources_for = functools.lru_cache(256)(self._find_sources)

    def detect(self, texts: list[str]) -> Detection:
        return self._detector(["\n".join(texts)], self._sources, self._codes)[0]

    def translate(self, query: TranslateRequest, cancel: threading.Event) -> tuple[list[list[str]], list[Detection]]:
        """Each text's translation and alternatives, and its detected language if the source is `auto`."""
        texts, target, detected = query.texts, query.target, []
        if target is None:
            if self.directions:
                raise InputError("target: Field required")
            return self.models[0].translate(texts, None, query, cancel), []
        if query.source == AUTO:
            detected = self._detector(texts, self._sources_for(target), self._codes)
        indices = collections.defaultdict(list)
        for index, source in enumerate([detection.language for detection in detected] or [query.source] * len(texts)):
            indices[source].append(index)
        routes = {source: self.route(source, target, is_detected=bool(detected)) for source in indices}
        results = [[text] for text in texts]
        for source, (model, direction) in routes.items():
            if model:
                outputs = model.translate([texts[index] for index in indices[source]], direction, query, cancel)
                for index, translations in zip(indices[source], outputs, strict=True):
                    results[index] = translations
        return results, detected

    def route(self, source: str, target: str, is_detected: bool = False) -> tuple[ServedModel | None, Direction | None]:
        """The model and its direction. There is no model for a text that is already in the target language."""
        for model in self.models:
            if direction := model.find(source, target):
                return model, direction
        if not self.directions and is_same_language(source, target):
            return self.models[0], None
        if (codes := _client_matches(target, self._codes)) and set(codes) & set(_client_matches(source, self._codes)):
            return None, None
        refused = f"{source!r:.40}{', as the text was detected,' * is_detected} to {target!r:.40}"
        raise self._unsupported(refused)

    def _find_sources(self, target: str) -> list[str]:
        if not self.directions:
            return [target]
        sources = [source for source in self._sources if any(model.find(source, target) for model in self.models)]
        if not sources:
            raise self._unsupported(f"the target {target!r:.40}")
        return sources

    def _unsupported(self, what: str) -> InputError:
        served = format_codes([f"{source} to {target}" for source, target in self.directions])
        hint = "its model has no languages, so leave target out, or start it with --source-lang and --target-lang"
        return InputError(f"{what} is not supported by this server; {f'it has {served}' if served else hint}")


def _display_name(code: str) -> str:
    return langcodes.Language.get(code).display_name() if langcodes.tag_is_valid(code) else code


def _client_matches(code: str, known: Sequence[str]) -> list[str]:
    """The codes in `known` that a client's code can mean."""
    return matching_codes(_ALIASES.get(code.lower(), code), known)


def _client_code(code: str, known: Sequence[str]) -> str:
    for variant, default in _NON_DEFAULT_VARIANTS.items():
        if _client_matches(variant, [code]) and not _client_matches(default, [code]):
            return variant
    return shortest_code(code, known)
