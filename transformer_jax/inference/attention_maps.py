"""What each head attends to while a model translates one sentence."""

from typing import Any, NamedTuple

import jax
import numpy as np

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.data.arguments import as_text
from transformer_jax.errors import InputError
from transformer_jax.inference.directions import tokenizers_for
from transformer_jax.inference.text_checks import check_input
from transformer_jax.inference.translator import Translator

# Past this, the labels cannot be read and the page grows to tens of megabytes.
MOST_TOKENS = 128


class AttentionMap(NamedTuple):
    title: str
    queries: list[str]
    keys: list[str]
    weights: np.ndarray  # [layers, heads, queries, keys]


def attention_maps(bundle: Bundle, sentence: str, target: str | None = None, **languages: Any) -> list[AttentionMap]:
    """Encoder, decoder and cross attention, for `target` or else for the model's own translation.

    A decoder row is labelled with the token that it predicts.
    """
    translator = Translator(*bundle)  # type: ignore[arg-type]
    if not as_text(sentence, "the sentence").strip():
        raise InputError("the sentence is empty")
    [tokenizer], config = tokenizers_for([sentence], translator.tokenizer, **languages), bundle.model.config
    if target is not None:  # Without one, the search checks the source.
        check_input([sentence], tokenizer, "source")
        check_input([as_text(target, "the target")], tokenizer, "target")
    src, limit = tokenizer.encode(sentence), min(MOST_TOKENS, config.max_len)
    labels = [] if target is None else tokenizer.encode_target(target)
    if max(len(src), len(labels)) > limit:
        raise InputError(f"a picture takes at most {limit} tokens a side, not {max(len(src), len(labels))}")
    if len(labels := labels or translator.search([sentence], raw=True, **languages)[0].ids) > limit:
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
        if any(len(found) != 1 for found in layers):
            raise InputError(f"a picture needs one MultiHeadAttention in the {name} of each of the {stack}'s layers")
        return np.concatenate([found[0] for found in layers])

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
