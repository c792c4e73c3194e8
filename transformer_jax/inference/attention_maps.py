"""What each head attends to while a model translates one sentence, drawn as PNG, SVG or a self-contained page."""

import io
import json
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.data.arguments import as_text
from transformer_jax.errors import InputError
from transformer_jax.inference.directions import tokenizers_for
from transformer_jax.inference.tokenizer_checks import check_input
from transformer_jax.inference.translator import Translator

# Past this, the labels cannot be read and the page grows to tens of megabytes.
_MAX_TOKENS = 128
FORMATS = ("png", "svg", "html")
_CELL_INCHES = 0.22


class AttentionMap(NamedTuple):
    title: str
    queries: list[str]
    keys: list[str]
    weights: np.ndarray  # [layers, heads, queries, keys]


def attention_maps(
    bundle: Bundle,
    sentence: str,
    target: str | None = None,
    *,
    source_lang: str | None = None,
    target_lang: str | None = None,
) -> list[AttentionMap]:
    """Encoder, decoder and cross attention, for `target` or else for the model's translation.

    A decoder row is labelled with the token that it predicts.
    """
    translator = Translator(*bundle)
    if not as_text(sentence, "the sentence").strip():
        raise InputError("the sentence is empty")
    [tokenizer], config = (
        tokenizers_for([sentence], translator.tokenizer, source_lang, target_lang),
        bundle.model.config,
    )
    if target is not None:  # Without a target, the search checks the source.
        check_input([sentence], tokenizer, "source")
        check_input([as_text(target, "the target")], tokenizer, "target")
    src, limit = tokenizer.encode(sentence), min(_MAX_TOKENS, config.max_len)
    labels = [] if target is None else tokenizer.encode_target(target)
    if max(len(src), len(labels)) > limit:
        raise InputError(f"a picture takes at most {limit} tokens a side, not {max(len(src), len(labels))}")
    labels = labels or translator.search([sentence], raw=True, source_lang=source_lang, target_lang=target_lang)[0].ids
    if len(labels) > limit:
        raise InputError(
            f"a picture takes at most {limit} tokens a side, and the translation has {len(labels)}; "
            "give a shorter sentence, or a --target"
        )
    tgt = [tokenizer.start_id, *labels[:-1]]
    run = jax.jit(
        lambda variables: bundle.model.apply(variables, np.array([src]), np.array([tgt]), mutable="attention")
    )
    sown = run(bundle.variables)[1].get("attention", {})

    def weights(stack: str, name: str) -> np.ndarray:
        depth = getattr(config, f"num_{stack}_layers")
        layers = [jax.tree.leaves(sown.get(stack, {}).get(f"layers_{n}", {}).get(name)) for n in range(depth)]
        if any(len(arrays) != 1 for arrays in layers):
            raise InputError(f"a picture needs one MultiHeadAttention in the {name} of each of the {stack}'s layers")
        return np.concatenate([arrays[0] for arrays in layers])

    source = _readable(tokenizer.source_side.pieces(src))
    inputs, outputs = (_readable(tokenizer.pieces(ids)) for ids in (tgt, labels))
    return [
        AttentionMap("Encoder self-attention", source, source, weights("encoder", "self_attention")),
        AttentionMap("Decoder self-attention", outputs, inputs, weights("decoder", "self_attention")),
        AttentionMap("Cross attention", outputs, source, weights("decoder", "cross_attention")),
    ]


def _readable(pieces: list[str]) -> list[str]:
    """A character that is spelled in byte pieces labels each of them, with the byte's number."""
    labels = [piece.replace("▁", "") or "▁" for piece in pieces]
    pending = b""
    for index, piece in enumerate(pieces):
        is_byte = len(piece) == 6 and piece.startswith("<0x")
        pending = pending + bytes.fromhex(piece[3:5]) if is_byte else b""
        if (character := pending.decode(errors="ignore")) and character.isprintable():
            count = len(character.encode())
            parts = [f"{character} {part}/{count}" for part in range(1, count + 1)]
            labels[index + 1 - count : index + 1] = parts if count > 1 else [character]
        pending = b"" if character else pending
    return [label if label.isprintable() else ascii(label) for label in labels]


def render(maps: list[AttentionMap], kind: str, layer: int | None = None, head: int | None = None) -> bytes:
    """`layer` and `head` count from 1. Unset, they are the last layer and the mean of the heads."""
    layers, heads = min(len(map.weights) for map in maps), maps[0].weights.shape[1]
    for name, chosen, count in (("layer", layer, layers), ("head", head, heads)):
        if chosen is not None and not 1 <= chosen <= count:
            raise InputError(f"--{name} must be from 1 to {count}, not {chosen}")
    return _page(maps, layer, head) if kind == "html" else _figure(maps, kind, layer, head)


def _page(maps: list[AttentionMap], layer: int | None, head: int | None) -> bytes:
    in_thousandths = [map._asdict() | {"weights": np.rint(map.weights * 1000).astype(int).tolist()} for map in maps]
    # With no "<" in the data, no token can end the script element.
    data = json.dumps({"maps": in_thousandths, "layer": layer, "head": head}, separators=(",", ":")).replace(
        "<", "\\u003c"
    )
    return Path(__file__).with_name("attention.html").read_text(encoding="utf-8").replace("__DATA__", data).encode()


def _figure(maps: list[AttentionMap], kind: str, layer: int | None, head: int | None) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    fonts, missing = _fonts_for({character for map in maps for label in map.queries + map.keys for character in label})
    if missing and kind == "png":
        raise InputError(f"no installed font has {' '.join(sorted(missing))}; install one, or draw SVG or HTML")
    style = {
        "text.parse_math": False,
        "text.usetex": False,
        "svg.fonttype": "none",
        "font.family": fonts,
        "font.size": 9,
    }
    widths = [len(map.keys) for map in maps]
    size = (sum(widths) * _CELL_INCHES + 4, max(len(map.queries) for map in maps) * _CELL_INCHES + 1.5)
    with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        figure = Figure(size, layout="constrained")
        for axes, map in zip(figure.subplots(1, len(maps), width_ratios=widths, squeeze=False)[0], maps, strict=True):
            number = layer or len(map.weights)
            weights = map.weights[number - 1, head - 1] if head else map.weights[number - 1].mean(axis=0)
            axes.imshow(weights, cmap="Blues", vmin=0, interpolation="none")
            axes.set_xticks(range(len(map.keys)), map.keys, rotation=90)
            axes.set_yticks(range(len(map.queries)), map.queries)
            axes.set_title(f"{map.title}\nlayer {number}, {f'head {head}' if head else 'mean of heads'}")
        picture = io.BytesIO()
        figure.savefig(picture, format=kind, dpi=110, bbox_inches="tight")
    return picture.getvalue()


def _fonts_for(characters: set[str]) -> tuple[list[str], set[str]]:
    """Installed font families that together have the characters, and the characters that none has."""
    from matplotlib import font_manager

    families = []
    for entry in sorted(font_manager.fontManager.ttflist, key=lambda entry: (entry.name != "DejaVu Sans", entry.name)):
        if characters and entry.style == "normal" and "Last Resort" not in entry.name and entry.name not in families:
            font = font_manager.get_font(entry.fname)
            if covered := {character for character in characters if font.get_char_index(ord(character))}:
                families.append(entry.name)
                characters = characters - covered
    return [*families, "sans-serif"], characters
