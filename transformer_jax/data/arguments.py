"""A caller's texts and numbers as plain Python, whether they come in lists, NumPy arrays or pandas columns."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

from transformer_jax.errors import InputError


def as_text(text: Any, name: str) -> str:
    if not isinstance(text, str):
        is_missing = text is None or isinstance(text, float) or type(text).__name__ in ("NAType", "NaTType")
        fix = 'drop it, or put "" in its place' if is_missing else "pass a str"
        raise InputError(f"{name} is {_shown(text)}, not text; {fix}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        place = f"character {error.start + 1} of {text!r:.60}"
        raise InputError(f"{name} is not valid UTF-8, at {place}; convert it from its original encoding") from None
    return str(text)


def as_texts(texts: Any, name: str) -> list[str]:
    items = list(as_iterable(texts, name))
    try:
        "".join(items).encode()
    except (TypeError, UnicodeEncodeError):
        for index, text in enumerate(items):
            as_text(text, item_name(texts, name, index))
    return list(map(str, items))


def iterate_texts(texts: Any, name: str) -> Iterator[str]:
    """`as_texts`, for more texts than fit in memory."""
    for index, text in enumerate(as_iterable(texts, name)):
        yield text if type(text) is str and text.isascii() else _checked_item(text, texts, name, index)


def as_iterable(items: Any, name: str) -> Iterable:
    """Refuses what would iterate as something else: a string as characters, and a DataFrame as its columns' names."""
    if isinstance(items, str):
        raise InputError(f"{name}: expected a list but got one string; pass [text]")
    if hasattr(items, "columns"):
        raise InputError(f"{name} is a whole table; pass one of its columns")
    try:
        return iter(items)
    except TypeError:
        raise InputError(f"{name} must be a list, not {_shown(items)}") from None


def item_name(items: Any, name: str, index: int) -> str:
    """The expression by which the caller would get the item. A pandas column's labels need not be its positions."""
    return f"{name}.iloc[{index}] (label {items.index[index]})" if hasattr(items, "iloc") else f"{name}[{index}]"


def as_ids(ids: Any, name: str) -> list[int]:
    items = ids.tolist() if hasattr(ids, "tolist") and getattr(ids, "ndim", 0) == 1 else list(as_iterable(ids, name))
    return [
        token if type(token) is int else as_int(token, item_name(ids, name, index)) for index, token in enumerate(items)
    ]


def texts_or_ids(items: Any, name: str) -> list[str | list[int]]:
    rows: list[str | list[int]] = []
    for index, item in enumerate(as_iterable(items, name)):
        if isinstance(item, str | bytes) or not isinstance(item, Iterable):
            rows.append(_checked_item(item, items, name, index))
        else:
            rows.append(as_ids(item, item_name(items, name, index)))
    return rows


def as_int(number: Any, name: str, least: int | None = None) -> int:
    try:
        value = int(number) if isinstance(number, float) and number.is_integer() else operator.index(number)
    except TypeError:
        raise InputError(f"{name} must be a whole number, not {_shown(number)}") from None
    if least is not None and value < least:
        raise InputError(f"{name} must be at least {least}, not {value}")
    return value


def as_bool(value: Any, name: str) -> bool:
    if getattr(value, "ndim", 0) or value not in (True, False, None):
        raise InputError(f"{name} must be True or False, not {_shown(value)}")
    return bool(value)


def with_tuples(value: Any) -> Any:
    """A JSON value with tuples for its lists."""
    return tuple(map(with_tuples, value)) if isinstance(value, list) else value


def _checked_item(text: Any, texts: Any, name: str, index: int) -> str:
    """Names the item only if it fails, because making ten million names would take longer than the checks."""
    try:
        return as_text(text, name)
    except InputError:
        return as_text(text, item_name(texts, name, index))


def _shown(value: Any) -> str:
    return f"an array of shape {tuple(value.shape)}" if getattr(value, "ndim", 0) else f"{value!r:.60}"
