"""The families of transformers' models, by `model_type`. A new one is a file here and an entry in this table."""

from transformer_jax.interop.families import bart, bert, gpt2, llama, m2m_100, marian, mbart, mt5, pegasus, t5, vit

# A model is exported as the first that can express it.
FAMILIES = {
    "t5": t5.FAMILY,
    "mt5": mt5.FAMILY,
    "bart": bart.FAMILY,
    "mbart": mbart.FAMILY,
    "marian": marian.FAMILY,
    "pegasus": pegasus.FAMILY,
    "m2m_100": m2m_100.FAMILY,
    "bert": bert.FAMILY,
    "gpt2": gpt2.FAMILY,
    "llama": llama.FAMILY,
    "vit": vit.FAMILY,
}
