"""A served model: the directions that it has, and the codes by which clients name them."""

import dataclasses
import functools
import itertools
import threading
import warnings
from collections.abc import Sequence
from typing import Any

from transformer_jax.data.tokenizers import language_codes
from transformer_jax.errors import InputError
from transformer_jax.inference.translator import Translator
from transformer_jax.serving.protocol import TranslateRequest

Direction = tuple[str, str]

_ALIASES = {"zh": "zh-Hans", "zt": "zh-Hant", "pb": "pt-BR"}  # LibreTranslate's.
_NOT_THE_DEFAULT = {"zh-Hant": "zh-Hans", "pt-BR": "pt-PT"}  # To its clients, `zh` and `pt` mean the latter.


@dataclasses.dataclass(frozen=True)
class ServedModel:
    """`options` go to every call. `labels` are the source and target languages of a model that has stored none."""

    name: str
    translator: Translator
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    labels: tuple[str | None, str | None] = (None, None)

    @functools.cached_property
    def directions(self) -> frozenset[Direction]:
        """In the model's codes. Empty for a whole-text model, such as a summariser, that has no languages."""
        tokenizer = self.translator.tokenizer
        if learnt := tokenizer.prefixed_directions or tokenizer.languages.directions:
            return frozenset(learnt)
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
    def listed_directions(self) -> frozenset[Direction]:
        """In the short codes that clients know, such as `de` for `deu_Latn`."""
        sources, targets = ({code: _listed(name, [*side]) for name, code in side.items()} for side in self._sides)
        return frozenset((sources[source], targets[target]) for source, target in self.directions)

    def find(self, source: str, target: str) -> Direction | None:
        """The direction that a client's codes mean, if the model has it."""
        found = [
            [side[name] for name in fitting(code, [*side])]
            for code, side in zip((source, target), self._sides, strict=True)
        ]
        pairs = self.directions.intersection(itertools.product(*found))
        return next(iter(pairs)) if len(pairs) == 1 else None

    def translate(
        self, texts: list[str], direction: Direction | None, asked: TranslateRequest, cancel: threading.Event
    ) -> list[list[str]]:
        """Each text's translation, and then its alternatives."""
        fields = {"format", "split_sentences", "protect", "truncate"}
        options = self.options | asked.model_dump(include=fields, exclude_none=True)
        tokenizer = self.translator.tokenizer
        for side, code in zip(("source", "target"), direction or (), strict=False):
            if tokenizer.prefixed_directions or len(tokenizer.languages.known(side)) > 1:  # type: ignore[arg-type]
                options[f"{side}_lang"] = code
        width = self.translator.options.changed(beam_size=options.get("beam_size")).width
        if asked.alternatives >= width:
            warnings.warn(f"the server's --beam-size allows only {width - 1} alternatives", stacklevel=1)
        found = self.translator.n_best(texts, min(1 + asked.alternatives, width), cancel=cancel, **options)
        return [list(dict.fromkeys(one.text for one in translations)) for translations in found]

    @functools.cached_property
    def _sides(self) -> list[dict[str, str]]:
        """The model's source codes and its target codes, each under its standard name."""
        sides = ({direction[side] for direction in self.directions} for side in (0, 1))
        return [{code if code == "zh" else _ALIASES.get(code, code): code for code in sorted(side)} for side in sides]


def check_labels(models: Sequence[ServedModel], source: str | None, target: str | None) -> None:
    """Refuses a --source-lang or --target-lang that no model has, because they all store other languages."""
    for side, (name, code) in enumerate((("source", source), ("target", target))):
        if code and not any(fitting(code, [*model._sides[side]]) for model in models):
            raise InputError(f"no model has the {name} language {code!r}, for they store others; drop --{name}-lang")


def fitting(code: str, known: Sequence[str]) -> list[str]:
    """Those of `known` that a client's code can mean."""
    return language_codes.fitting(_ALIASES.get(code.lower(), code), known)


def _listed(code: str, known: Sequence[str]) -> str:
    for variant, default in _NOT_THE_DEFAULT.items():
        if fitting(variant, [code]) and not fitting(default, [code]):
            return variant
    return language_codes.shortest(code, known)
