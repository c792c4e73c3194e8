import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import transformer_jax as tj
from tests.custom_blocks import BLOCKS
from tests.models import SIZES, random_variables
from transformer_jax.inference import probes
from transformer_jax.inference.translator import StaticShapeTranslator


@tj.register("feed_forward", "test_mixing")
class Mixing(nn.Module):
    config: tj.TransformerConfig

    @nn.compact
    def __call__(self, x):
        return nn.Conv(self.config.d_model, (2,), padding="CAUSAL", kernel_init=nn.initializers.zeros)(x)


@tj.register("feed_forward", "test_rounding")
class Rounding(nn.Module):
    config: tj.TransformerConfig

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.config.d_model, dtype=jnp.bfloat16)(x)


@tj.register("decoder_layer", "test_peeking")
class Peeking(tj.DecoderLayer):
    def __call__(self, x, *inputs):
        return super().__call__(x + jnp.roll(x, -1, axis=1), *inputs)


class Warmer(tj.Transformer):
    def decode(self, *inputs, **options):
        return super().decode(*inputs, **options) / 1.02


class WarmerThroughout(Warmer):
    def decode_step(self, tokens, cache):
        logits, cache = super().decode_step(tokens, cache)
        return logits / 1.02, cache


class Backwards(tj.LanguageModel):
    def __call__(self, ids):
        return super().__call__(ids)[..., ::-1]


def make(kind, vocab_size=400, **options):
    sizes = SIZES | {"src_vocab_size": vocab_size, "tgt_vocab_size": vocab_size, "num_decoder_layers": 1}
    model = kind(tj.TransformerConfig(**sizes | options), dtype=jnp.bfloat16)
    return model, random_variables(model, *model.example_inputs())


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (Warmer, {}, "the model Warmer: decoding step by step changes"),
        (tj.Transformer, {"feed_forward": "test_mixing"}, "'test_mixing': another sentence in the row changes"),
        (tj.LanguageModel, {"decoder_layer": "test_peeking"}, "'test_peeking': decoding step by step changes"),
        (Backwards, {}, "the model Backwards"),
    ],
)
def test_what_the_cache_cannot_follow_is_refused(kind, options, message, tokenizer):
    model, variables = make(kind, **options)
    with pytest.raises(tj.InputError, match=message):
        if isinstance(model, tj.Transformer):
            tj.Translator(model, variables, tokenizer)
        else:
            tj.generate(model, variables, tokenizer, ["The dog"], max_length=3)


def test_a_fault_behind_weights_that_are_still_zero_is_refused():
    model, variables = make(tj.Transformer, feed_forward="test_mixing")
    variables["params"]["encoder"]["layers_0"]["feed_forward"]["Conv_0"]["kernel"][:] = 0
    with pytest.raises(tj.InputError, match="another sentence in the row changes"):
        probes.require_cached_decoding(model, variables)


def test_a_change_to_both_paths_and_a_block_in_bfloat16_pass():
    probes.require_cached_decoding(*make(WarmerThroughout, feed_forward="test_rounding"))


@pytest.mark.parametrize(("blocks", "devices"), [("alibi", 2), ("layers", 1)])
def test_translations_with_custom_blocks_have_the_scores_of_the_full_pass(
    blocks, devices, tokenizer, pairs, use_devices
):
    use_devices(devices)
    model, variables = make(tj.Transformer, **BLOCKS[blocks])
    model = model.clone(dtype=jnp.float32, activation_dtype=jnp.float32)
    variables = jax.device_put(variables, tj.shardings(variables, tj.make_mesh(fsdp=devices)))
    translator, sources = StaticShapeTranslator(model, variables, tokenizer), [source for source, _ in pairs[:5]]
    with pytest.warns(UserWarning, match="length cap"):
        results = translator.search(sources, beam_size=3, max_length=6, batch_size=2)
    for translation, scored in zip(results, translator.score(sources, [result.ids for result in results]), strict=True):
        assert translation.token_scores == pytest.approx(scored.token_scores, abs=2e-4)
    compiled = probes._compiled._cache_size()
    StaticShapeTranslator(model, jax.tree.map(lambda weight: weight * 2, variables), tokenizer)
    assert probes._compiled._cache_size() == compiled
