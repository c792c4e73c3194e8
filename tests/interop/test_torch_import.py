import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests.commands import assert_trees_close
from tests.models import random_vectors

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore:enable_nested_tensor")]


@pytest.mark.parametrize("pre_norm", [False, True])
def test_the_stacks_have_pytorchs_outputs_and_gradients(pre_norm):
    import torch

    torch.manual_seed(0)
    peer = torch.nn.Transformer(16, 4, 2, 3, 24, dropout=0.0, batch_first=True, norm_first=pre_norm)
    for weight in peer.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    src, tgt, weighting = (random_vectors(2, 7, 16), random_vectors(2, 5, 16, seed=1), random_vectors(2, 5, 16, seed=2))
    is_real = np.arange(7) < np.array([[7], [3]])
    padding, causal = torch.tensor(~is_real), peer.generate_square_subsequent_mask(5)
    expected = peer(
        torch.tensor(src),
        torch.tensor(tgt),
        tgt_mask=causal,
        src_key_padding_mask=padding,
        memory_key_padding_mask=padding,
    )
    (expected * torch.tensor(weighting)).sum().backward()

    config = tj.TransformerConfig(
        d_model=16, num_heads=4, num_encoder_layers=2, num_decoder_layers=3, d_ff=24, pre_norm=pre_norm, final_norm=True
    )

    def loss(params):
        mask = is_real[:, None, None]
        memory = tj.Encoder(config).apply({"params": params["encoder"]}, src, mask)
        output = tj.Decoder(config).apply({"params": params["decoder"]}, tgt, memory, memory_mask=mask)
        return (output * weighting).sum(), output

    grads, output = jax.jit(jax.grad(loss, has_aux=True))(tj.from_torch(peer.state_dict(), config))
    assert_trees_close(output, expected.detach().numpy())
    assert_trees_close(grads, tj.from_torch({name: p.grad for name, p in peer.named_parameters()}, config), atol=5e-5)

    with pytest.raises(tj.InputError, match=r"encoder\.layers\.2\..* is missing"):
        tj.from_torch(peer.state_dict(), tj.TransformerConfig(**{**vars(config), "num_encoder_layers": 3}))
