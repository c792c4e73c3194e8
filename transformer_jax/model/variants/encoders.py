"""Models without a decoder: the encoder of an encoder-decoder, BERT and ViT."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax.errors import InputError
from transformer_jax.model.base import Model
from transformer_jax.model.embeddings import PositionalEncoding, TokenEmbedding
from transformer_jax.model.layers import Encoder, Vectors, new_norm
from transformer_jax.model.transformer import Ids, IsReal, Transformer, embed, new_embedding, new_shared_embedding
from transformer_jax.ops.dropout import Dropout
from transformer_jax.ops.masks import Mask, Segments, as_mask, as_segments
from transformer_jax.ops.matmul import Linear
from transformer_jax.registry import register


@register("model", "text_encoder")
class TextEncoder(Model, kw_only=True):
    """A `Transformer` without its decoder, such as the T5 encoder of a diffusion model.

    Its attributes are those of `Model`, and its weights have the paths that they have in a `Transformer`.
    """

    def setup(self) -> None:
        config = self.config
        self.shared_embedding = new_shared_embedding(config)
        self.src_embedding = new_embedding(config, config.src_vocab_size, self.shared_embedding)
        self.encoder = Encoder(config)

    def __call__(
        self,
        ids: Ids,
        mask: IsReal | None = None,
        *,
        segments: Segments | None = None,
        train: bool = False,
        return_hidden_states: bool = False,
    ) -> Vectors | tuple[Vectors, tuple[Vectors, ...]]:
        """The encoder's output, as from `Transformer.encode`. For packed rows, pass `segments` in place of `mask`.

        With `return_hidden_states`, it returns `(output, hidden_states)`. As in transformers, the hidden states are the
        embeddings and then each layer's output, the last one after the final norm.
        """
        key_segments = as_segments("ids", ids.shape, mask, segments)
        x = embed(self.src_embedding, ids, key_segments, packed=segments is not None, train=train)
        attention_mask = as_mask(Mask(segments, key_segments), x)
        return self.encoder(x, attention_mask, train=train, return_hidden_states=return_hidden_states)

    @nn.nowrap
    def example_inputs(self) -> tuple:
        return (jnp.zeros((1, 1), jnp.int32),)


def encoder_of(model: Model) -> Model:
    """The model without its decoder. A subclass of `Transformer` is refused, because it may encode in another way."""
    if type(model) is Transformer:
        return TextEncoder(model.config)
    if isinstance(model, TextEncoder | Bert | Vit):
        return model
    hint = '; load all of it, and apply it with method="encode"' if isinstance(model, Transformer) else ""
    raise InputError(f"encoder_only takes a Transformer or an encoder, not a {type(model).__name__}{hint}")


def is_encoder_weight(path: str) -> bool:
    return not path.startswith(("tgt_embedding/", "decoder/", "output/"))


@register("model", "bert")
class Bert(Model):
    """An encoder over tokens, positions and token types (Devlin et al., 2019).

    Attributes:
        config, dtype, activation_dtype, attention_backend, remat, scan_layers: As in `Model`.
        num_token_types: How many token types there are; they tell a pair's two sentences apart.
        has_pooler: Whether the weights of `pool` exist.
    """

    _: dataclasses.KW_ONLY
    num_token_types: int = 2
    has_pooler: bool = True

    def setup(self) -> None:
        config = self.config
        self.tokens = TokenEmbedding(config.src_vocab_size, config.d_model, scale=False)
        self.token_types = TokenEmbedding(self.num_token_types, config.d_model, scale=False)
        self.positions = PositionalEncoding(config.d_model, config.max_len, config.positions)
        self.embedding_norm = new_norm(config)
        self.drop = Dropout(config.dropout)
        self.encoder = Encoder(config)
        self.pooler = Linear(config.d_model, activation_dtype=jnp.float32)

    def __call__(
        self,
        ids: Ids,
        mask: IsReal | None = None,
        token_types: Ids | None = None,
        *,
        train: bool = False,
        return_hidden_states: bool = False,
    ) -> Vectors | tuple[Vectors, tuple[Vectors, ...]]:
        """The last layer's hidden states. `return_hidden_states` is as in `TextEncoder`."""
        types = jnp.zeros_like(ids) if token_types is None else token_types
        x = self.embedding_norm(self.positions(self.tokens(ids) + self.token_types(types)))
        if self.is_initializing() and self.has_pooler:
            self.pool(x)
        x, attention_mask = self.drop(x, train=train), as_mask(Mask(None, mask), x)
        return self.encoder(x, attention_mask, train=train, return_hidden_states=return_hidden_states)

    def pool(self, hidden: Vectors) -> Float[Array, "batch d_model"]:
        """One vector for each row, from its first token's hidden state."""
        if not self.has_pooler:
            raise InputError("this BERT model was saved without a pooler")
        return jnp.tanh(self.pooler(hidden[:, 0]))

    @nn.nowrap
    def example_inputs(self) -> tuple:
        return (jnp.zeros((1, 1), jnp.int32),)


@register("model", "vit")
class Vit(Model):
    """An encoder over a class token and an image's patches, and a classifier (Dosovitskiy et al., 2021).

    Attributes:
        config, dtype, activation_dtype, attention_backend, remat, scan_layers: As in `Model`.
        image_size, patch_size: The sides of an image and of a patch, in pixels.
        channels: The number of color channels.
        labels: The classes' names. Without any, there is no classifier.
    """

    _: dataclasses.KW_ONLY
    image_size: int = 224
    patch_size: int = 16
    channels: int = 3
    labels: tuple[str, ...] = ()

    def setup(self) -> None:
        config = self.config
        self.patches = Linear(config.d_model, activation_dtype=jnp.float32)
        self.class_token = self.param("class_token", nn.initializers.zeros, (config.d_model,))
        self.positions = PositionalEncoding(config.d_model, config.max_len, config.positions)
        self.drop = Dropout(config.dropout)
        self.encoder = Encoder(config)
        self.classifier = Linear(len(self.labels), activation_dtype=jnp.float32)

    def __call__(self, images: Float[Array, "batch height width channels"], *, train: bool = False) -> Array:
        """The logits `[batch, labels]` of normalized images; without a classifier, what `encode` gives."""
        hidden = self.encode(images, train=train)
        return self.classifier(hidden[:, 0]) if self.labels else hidden

    def encode(self, images: Float[Array, "batch height width channels"], *, train: bool = False) -> Vectors:
        """The hidden states of the class token and then of each patch."""
        size, patch, channels = self.image_size, self.patch_size, self.channels
        if images.shape[1:] != (size, size, channels):
            raise InputError(f"images must have shape [batch, {size}, {size}, {channels}], not {list(images.shape)}")
        batch, side = len(images), size // patch
        grid = images[:, : side * patch, : side * patch].reshape(batch, side, patch, side, patch, channels)
        x = self.patches(grid.swapaxes(2, 3).reshape(batch, side * side, -1))
        x = jnp.concatenate([jnp.broadcast_to(self.class_token, (batch, 1, x.shape[-1])), x], axis=1)
        return self.encoder(self.drop(self.positions(x), train=train), train=train)

    @nn.nowrap
    def example_inputs(self) -> tuple:
        return (jnp.zeros((1, self.image_size, self.image_size, self.channels)),)
