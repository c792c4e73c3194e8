"""From a caller's sentences, prefixes and glossary to what the search takes."""

import hashlib
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from transformer_jax.data.tokenizers.base import BaseTokenizer, refuse_one_string
from transformer_jax.data.tokenizers.learned import normalize
from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.decoding.slots import Request
from transformer_jax.errors import InputError

# Words of letters and digits; in scripts written without spaces, and for punctuation, single characters.
_WORDS = re.compile(r"[^\W\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]+|\S")


class Glossary:
    """Finds source terms as whole words, in any letter case. Where terms overlap, the longest wins."""

    def __init__(self, entries: Mapping[str, str], tokenizer: BaseTokenizer, options: DecodingOptions) -> None:
        conflicts = {
            "sampling (temperature, top_k, top_p)": options.samples,
            "no_repeat_ngram": options.no_repeat_ngram,
            "beam_size 1": options.width == 1,
        }
        if conflict := next((name for name, present in conflicts.items() if present), None):
            raise InputError(f"a glossary cannot be combined with {conflict}")
        self._targets = {_words(source): tuple(tokenizer.encode_phrase(target)) for source, target in entries.items()}
        if not all(source and target for source, target in self._targets.items()):
            raise InputError("the glossary has an entry with an empty side")
        self._longest = max(map(len, self._targets))

    def terms_for(self, sentence: str) -> list[tuple[int, ...]]:
        words, start, terms = _words(sentence), 0, []
        while start < len(words):
            ends = range(min(len(words), start + self._longest), start, -1)
            end = next((end for end in ends if words[start:end] in self._targets), None)
            if end:
                terms.append(self._targets[words[start:end]])
            start = end or start + 1
        return list(dict.fromkeys(terms))


def make_requests(
    sentences: list[str],
    tokenizer: BaseTokenizer,
    options: DecodingOptions,
    max_len: int,
    prefixes: Sequence[str] | None,
    glossary: Glossary | None,
    first_line: int,
) -> list[Request]:
    """One request for each sentence that is not blank."""
    if prefixes is not None:
        refuse_one_string(prefixes)
        if len(prefixes) != len(sentences):
            raise InputError(f"there are {len(sentences)} sentences but {len(prefixes)} prefixes")
    if options.min_length > max_len:
        raise InputError(f"min_length ({options.min_length}) is more than the model's max_len ({max_len})")
    sources = encode_sources(sentences, tokenizer, min(options.max_source_tokens, max_len), first_line)
    requests = []
    for index, (sentence, source) in enumerate(zip(sentences, sources, strict=True)):
        if not (sentence.strip() and source):
            continue
        prefix = [*tokenizer.forced_ids, *(tokenizer.encode_phrase(prefixes[index]) if prefixes else ())]
        terms = glossary.terms_for(sentence) if glossary else []
        required = len(prefix) + sum(map(len, terms))
        cap = min(options.max_length or max(len(source) * 3 // 2 + 50, required + 50, options.min_length + 1), max_len)
        if required > cap:
            raise InputError(
                f"line {first_line + index}: its prefix and glossary terms need {required} tokens, "
                f"but the maximum length is {cap}"
            )
        digest = hashlib.sha256(repr((options.seed, source)).encode()).digest()
        first, second = np.frombuffer(digest, "<u4")[:2]
        requests.append(Request(index, source, cap, prefix, (int(first), int(second)), terms))
    return requests


def encode_sources(
    sentences: Iterable[str], tokenizer: BaseTokenizer, limit: int, first_line: int = 1
) -> list[list[int]]:
    """Each sentence's ids. One past `limit` is cut, keeping its end token, with a warning."""
    sources = tokenizer.encode_all(sentences)
    if too_long := [first_line + index for index, source in enumerate(sources) if len(source) > limit]:
        warnings.warn(f"{name_lines(too_long)}: the source is cut to {limit} tokens", stacklevel=3)
    return [source if len(source) <= limit else source[: limit - 1] + source[-1:] for source in sources]


def name_lines(numbers: list[int], most: int = 10) -> str:
    rest = f" and {len(numbers) - most} more" if len(numbers) > most else ""
    return f"line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:most]))}{rest}"


def _words(text: str) -> tuple[str, ...]:
    return tuple(_WORDS.findall(normalize(text).casefold()))
