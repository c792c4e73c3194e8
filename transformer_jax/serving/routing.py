"""Which model gets a text. A text is never answered in another language than the one asked for."""

import collections
import functools
import threading
from collections.abc import Sequence

import langcodes

from transformer_jax.data.tokenizers import language_codes
from transformer_jax.errors import InputError
from transformer_jax.serving.detection import Detector
from transformer_jax.serving.models import Direction, ServedModel, fitting
from transformer_jax.serving.protocol import AUTO, Detection, Language, TranslateRequest


class Router:
    """The first model that has a direction gets its texts.

    Attributes:
        directions: All that are served, in the codes that clients know.
        languages: The same, as `/languages` lists them.
    """

    def __init__(self, models: Sequence[ServedModel]) -> None:
        self.models, served = models, set[Direction]()
        for model in models:
            if not model.directions and len(models) > 1:
                raise InputError(f"{model.name} stores no languages; give --source-lang and --target-lang")
            if model.directions and model.listed_directions <= served:
                raise InputError(f"{model.name} would get no request, for earlier models have its languages; drop it")
            served |= model.listed_directions
        self.directions = sorted(served)
        targets: dict[str, list[str]] = {code: [] for code in sorted(set().union(*served))}
        for source, target in self.directions:
            targets[source].append(target)
        self.languages = [Language(code=code, name=_name(code), targets=into) for code, into in targets.items()]
        self._codes, self._sources = list(targets), [code for code, into in targets.items() if into]
        self._detector = Detector()
        self._sources_for = functools.lru_cache(256)(self._find_sources)

    def detect(self, texts: list[str]) -> Detection:
        return self._detector(["\n".join(texts)], self._sources, self._codes)[0]

    def translate(self, asked: TranslateRequest, cancel: threading.Event) -> tuple[list[list[str]], list[Detection]]:
        """Each text's translation and alternatives, and its language if that was left to detect."""
        texts, target, detected = asked.texts, asked.target, []
        if target is None:
            if self.directions:
                raise InputError("target: Field required")
            return self.models[0].translate(texts, None, asked, cancel), []
        if asked.source == AUTO:
            detected = self._detector(texts, self._sources_for(target), self._codes)
        places = collections.defaultdict(list)
        for place, source in enumerate([one.language for one in detected] or [asked.source] * len(texts)):
            places[source].append(place)
        routes = {source: self.route(source, target, is_detected=bool(detected)) for source in places}
        results = [[text] for text in texts]
        for source, (model, direction) in routes.items():
            if model:
                found = model.translate([texts[place] for place in places[source]], direction, asked, cancel)
                for place, translations in zip(places[source], found, strict=True):
                    results[place] = translations
        return results, detected

    def route(self, source: str, target: str, is_detected: bool = False) -> tuple[ServedModel | None, Direction | None]:
        """The model and its direction. There is no model for a text that is already in the target language."""
        for model in self.models:
            if direction := model.find(source, target):
                return model, direction
        if not self.directions and language_codes.is_same_language(source, target):
            return self.models[0], None
        if (codes := fitting(target, self._codes)) and set(codes) & set(fitting(source, self._codes)):
            return None, None
        refused = f"{source!r:.40}{', as the text was detected,' * is_detected} to {target!r:.40}"
        raise self._refusal(refused)

    def _find_sources(self, target: str) -> list[str]:
        if not self.directions:
            return [target]
        sources = [source for source in self._sources if any(model.find(source, target) for model in self.models)]
        if not sources:
            raise self._refusal(f"the target {target!r:.40}")
        return sources

    def _refusal(self, what: str) -> InputError:
        served = language_codes.listed([f"{source} to {target}" for source, target in self.directions])
        hint = "its model has no languages, so leave target out, or start it with --source-lang and --target-lang"
        return InputError(f"{what} is not supported by this server; {f'it has {served}' if served else hint}")


def _name(code: str) -> str:
    return langcodes.Language.get(code).display_name() if langcodes.tag_is_valid(code) else code
