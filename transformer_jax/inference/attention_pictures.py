"""Drawing attention maps as PNG or SVG, or as one self-contained page."""

import io
import json
import warnings
from pathlib import Path

import numpy as np

from transformer_jax.errors import InputError
from transformer_jax.inference.attention_maps import AttentionMap

FORMATS = ("png", "svg", "html")
_CELL_INCHES = 0.22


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
