"""How a family's tokenizer tells the model its languages, and how that is found in and written to their files."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.data.tokenizers.language_codes import CODE
from transformer_jax.data.tokenizers.languages import OWN_TAG, Languages


@dataclasses.dataclass(frozen=True)
class Convention:
    """
    Attributes:
        languages: The tag's form and places, without codes.
        code: A pattern for the codes in its vocabulary.
        needs: What `tokenizer_config.json` must have. An export writes it.
        tokenizer_class: What an export names, if it is a `tokenizer.json`.
        only_defaults: The only codes that this class loads with as its `src_lang`, if it has such a list.
    """

    languages: Languages
    code: str
    needs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    tokenizer_class: str | None = None
    only_defaults: Sequence[str] = ()


MARIAN_TAGS = Convention(Languages(tag=OWN_TAG, target_tag="text"), CODE)


def with_their_languages(tokenizer: BaseTokenizer, conventions: Sequence[Convention], settings: dict) -> BaseTokenizer:
    """By the first convention that has tags in the vocabulary. `settings` are those of `tokenizer_config.json`."""
    fitting = [own for own in conventions if all(settings.get(key) == value for key, value in own.needs.items())]
    pieces = tokenizer.source_side.pieces(range(tokenizer.source_side.vocab_size)) if fitting else []
    for convention in fitting:
        pattern = re.compile(f"({convention.code})".join(map(re.escape, convention.languages.tag.split("{}"))))
        if codes := tuple(match[1] for match in map(pattern.fullmatch, pieces) if match):
            sources = codes if convention.languages.source_tag else _named(settings.get("source_lang"))
            languages = dataclasses.replace(convention.languages, sources=sources, targets=codes)
            return tokenizer.speaking(_with_defaults(languages, tokenizer, settings))
    sources, targets = _named(settings.get("source_lang")), _named(settings.get("target_lang"))
    return tokenizer.speaking(Languages(sources=sources, targets=targets))


def with_their_prefixes(tokenizer: BaseTokenizer, tasks: Any) -> BaseTokenizer:
    """`tasks` are the `task_specific_params` of `config.json`, in which T5 lists the prefix of each direction."""
    prefixes = tuple(
        (match[1], match[2], task["prefix"].strip())
        for name, task in (tasks.items() if isinstance(tasks, dict) else ())
        if (match := re.fullmatch("translation_([a-z]+)_to_([a-z]+)", name))
        and isinstance(task, dict)
        and task.get("prefix")
    )
    return tokenizer.speaking(dataclasses.replace(tokenizer.languages, prefixes=prefixes))


def their_settings(tokenizer: BaseTokenizer, conventions: Sequence[Convention], is_json: bool) -> dict:
    """The part of `tokenizer_config.json` that is about languages."""
    languages = tokenizer.languages
    convention = next((own for own in conventions if own.languages.convention == languages.convention), None)
    if convention is None or not languages.source_tag:
        named = {"source_lang": languages.default("source"), "target_lang": languages.default("target")}
        return {} if is_json else {key: code for key, code in named.items() if code and not languages.tag}
    settings = {"src_lang": languages.default("source"), "tgt_lang": languages.default("target")}
    own = {"tokenizer_class": convention.tokenizer_class} if is_json and convention.tokenizer_class else {}
    defaults = {key: code for key, code in settings.items() if code in (convention.only_defaults or languages.sources)}
    return {**convention.needs, **own, **defaults, "additional_special_tokens": languages.tags}


def _named(language: Any) -> tuple[str, ...]:
    """Marian's. A longer name may be that of a group, such as ROMANCE or zle, whose members it does not list."""
    return (language,) if isinstance(language, str) and re.fullmatch("[a-z]{2}", language) else ()


def _with_defaults(languages: Languages, tokenizer: BaseTokenizer, settings: dict) -> Languages:
    """Only if the generation settings fix the target: transformers saves English as the source unasked."""
    fixed = {"forced": tokenizer.forced_ids, "start": (tokenizer.start_id,)}.get(languages.target_tag or "", ())
    target = next((code for code in languages.targets if tokenizer.id_of(languages.tag.format(code)) in fixed), None)
    source = (
        settings.get("src_lang") if target and settings.get("src_lang") in {*languages.sources} - {target} else None
    )
    return dataclasses.replace(languages, source=source, target=target)
