"""The families of transformers' models, by `model_type`. A new family is a file here and an entry below."""

from transformer_jax.interop.families import (
    bart,
    bert,
    gpt2,
    llama,
    m2m_100,
    marian,
    mbart,
    pegasus,
    t5,
    t5gemma,
    vit,
    whisper,
)

# A model is exported as the first family that can express it.
FAMILIES = {
    "t5": t5.FAMILY,
    "mt5": t5.MT5,
    "umt5": t5.UMT5,
    "t5gemma": t5gemma.FAMILY,
    "bart": bart.FAMILY,
    "mbart": mbart.FAMILY,
    "marian": marian.FAMILY,
    "pegasus": pegasus.FAMILY,
    "m2m_100": m2m_100.FAMILY,
    "bert": bert.FAMILY,
    "gpt2": gpt2.FAMILY,
    "llama": llama.FAMILY,
    "vit": vit.FAMILY,
    "whisper": whisper.FAMILY,
}
