import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import transformer_jax as tj
from tests import formulas
from tests.commands import assert_trees_close
from tests.models import random_ids, random_vectors
from transformer_jax.ops import cross_entropy as loss
from transformer_jax.runtime.mesh import use_auto_mesh

X, KERNEL, BIAS = random_vectors(4, 13, 8), random_vectors(8, 20, seed=1) / 3, random_vectors(20, seed=2)
LABELS, MASK = random_ids(4, 13), np.arange(13) < np.array([[13], [5], [0], [9]])


def formula():
    probabilities, target = formulas.softmax(X.astype(float) @ KERNEL + BIAS), 0.9 * np.eye(20)[LABELS] + 0.1 / 20
    slope = 3 * (probabilities - target) * MASK[..., None] / MASK.sum()
    value = -3 * (target * np.log(probabilities)).sum(-1)[MASK].mean()
    return value, (slope @ KERNEL.T, np.einsum("bld,blv->dv", X, slope), slope.sum((0, 1)))


@pytest.mark.parametrize(
    ("dtype", "chunk", "devices"),
    [("float32", 10**6, 1), ("float32", 300, 1), ("float32", 100, 4), ("bfloat16", 300, 1)],
)
def test_the_fused_loss_has_the_formulas_value_and_gradients(dtype, chunk, devices, monkeypatch, use_devices):
    monkeypatch.setattr(loss, "_LOGITS_IN_A_CHUNK", chunk)
    use_devices(devices)

    def tripled(*inputs):
        return 3 * loss.output_cross_entropy(*inputs, np.where(MASK, LABELS, -100), MASK, 0.1, dtype)

    with use_auto_mesh(tj.make_mesh(tensor=min(2, devices))):
        value, gradients = jax.jit(jax.value_and_grad(tripled, (0, 1, 2)))(X.astype(dtype), KERNEL, BIAS)
    assert [gradient.dtype for gradient in (value, *gradients)] == ["float32", dtype, "float32", "float32"]
    actual = jax.tree.map(np.float32, (value, gradients))
    assert_trees_close(actual, formula(), atol=1e-6 if dtype == "float32" else 0.01)


def distillation_formula(teacher_logits, weight=0.7, temperature=2.0):
    """The student has 20 ids. Those that the teacher lacks have probability 0, and any further ids are left out."""
    logits = X.astype(float) @ KERNEL + BIAS
    student, teacher = formulas.softmax(logits / temperature), np.zeros_like(logits)
    teacher[..., : teacher_logits.shape[-1]] = formulas.softmax(teacher_logits[..., :20] / temperature)
    divergence = temperature**2 * scipy.special.rel_entr(teacher, student).sum(-1)[MASK].mean()
    slope = temperature * (student - teacher) * MASK[..., None] / MASK.sum()
    of_teacher = divergence, (slope @ KERNEL.T, np.einsum("bld,blv->dv", X, slope), slope.sum((0, 1)))
    value, gradients = jax.tree.map(lambda a, b: (1 - weight) * a / 3 + weight * b, formula(), of_teacher)
    return (value, {"loss": formula()[0] / 3, "kl_divergence": divergence}), gradients


@pytest.mark.parametrize(("is_fused", "teacher_ids"), [(True, 18), (True, 24), (False, 18)])
def test_distillation_has_the_formulas_value_and_gradients(is_fused, teacher_ids, monkeypatch):
    monkeypatch.setattr(loss, "_LOGITS_IN_A_CHUNK", 600)
    x, kernel = random_vectors(4, 13, 6, seed=3), random_vectors(6, teacher_ids, seed=4)
    teacher = loss.TeacherOutput(x, kernel, None, jnp.float32, weight=0.7, temperature=2.0)

    def losses(*operands):
        if is_fused:
            return loss.output_losses(*operands, LABELS, MASK, 0.1, jnp.float32, teacher)
        logits = operands[0] @ operands[1] + operands[2]
        with_labels = loss.cross_entropy(logits, LABELS, MASK, label_smoothing=0.1)
        divergence = loss.kl_divergence(logits, x @ kernel, MASK, temperature=2.0)
        return 0.3 * with_labels + 0.7 * divergence, {"loss": with_labels, "kl_divergence": divergence}

    actual = jax.jit(jax.value_and_grad(losses, (0, 1, 2), has_aux=True))(X, KERNEL, BIAS)
    assert_trees_close(actual, distillation_formula(x.astype(float) @ kernel), atol=1e-6)


in_one_pass = jax.jit(loss._in_one_pass)


@given(arrays(np.float32, (2, 50), elements=st.floats(-1e4, 1e4, width=32)))
def test_one_pass_gives_the_log_of_the_sum_of_exponentials(logits):
    log_total, sums = in_one_pass(logits, jnp.abs(logits))
    np.testing.assert_allclose(log_total, np.logaddexp.reduce(logits.astype(float), axis=-1), rtol=1e-6, atol=1e-5)
    np.testing.assert_allclose(sums, abs(logits).sum(-1), rtol=1e-5, atol=1e-30)


def plain(labels, mask):
    return tj.cross_entropy(X @ KERNEL + BIAS, labels, mask, label_smoothing=0.1)


def fused(labels, mask):
    return loss.output_cross_entropy(X, KERNEL, BIAS, labels, mask, 0.1, jnp.float32)


@pytest.mark.parametrize("function", [plain, fused])
def test_a_negative_label_is_left_out_and_one_past_the_vocabulary_gives_nan(function):
    function, everywhere = jax.jit(function), np.ones_like(MASK)
    assert function(np.where(MASK, LABELS, -100), everywhere) == pytest.approx(formula()[0] / 3, rel=1e-5)
    assert function(np.where(MASK, LABELS, 20), MASK) == pytest.approx(formula()[0] / 3, rel=1e-5)
    assert np.isnan(function(np.where(MASK, LABELS, 20), everywhere))


def test_labels_and_masks_must_fit_the_logits():
    assert plain(LABELS, MASK[1]) == pytest.approx(plain(LABELS, np.tile(MASK[1], (4, 1))))
    with pytest.raises(tj.InputError, match=r"labels must have shape \[4\]"):
        tj.cross_entropy(X[:, 0], LABELS[:, :1])
