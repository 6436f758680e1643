"""Dropout inside CUDA's fused kernels, whose masks only their own backward kernels know."""

import warnings

import batchlift
import pytest
import torch
import torch.nn.functional as F
from batchlift import grad_and_value, jacrev, jvp, report, vmap
from layers import BACKENDS
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

KEYS = 16
pytestmark = pytest.mark.filterwarnings("error:.*(vmap|clipped_grad)")


@pytest.fixture(params=BACKENDS)
def backend(request):
    with sdpa_kernel([BACKENDS[request.param], SDPBackend.MATH]):
        yield request.param


def half(*shape):
    return torch.randn(shape, device="cuda").half()


def identity():
    return torch.eye(KEYS, device="cuda").half().expand(2, 2, KEYS, KEYS).contiguous()


def attend(values, query):
    """With the identity for the values, the result is the weights after dropout."""
    return F.scaled_dot_product_attention(query, query.flip(2), values, dropout_p=0.5)


def weighted(values, query, cotangent):
    weights = attend(values, query)
    return (weights * cotangent).float().sum(), weights


def check_gradient(gradient, weights, cotangents):
    assert 0.4 < (weights == 0).float().mean() < 0.6
    assert_close(gradient, weights.mT @ cotangents, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("randomness", ["different", "same"])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_backward_pass_has_the_masks_of_the_forward_pass(backend, randomness, compiled):
    f = vmap(grad_and_value(weighted, has_aux=True), (None, 0, 0), randomness=randomness)
    f = batchlift.compile(f) if compiled else f
    args = identity(), half(3, 2, 2, KEYS, KEYS) / 2, half(3, 2, 2, KEYS, KEYS)
    seen = []
    for _ in range(4):
        gradient, (_, weights) = f(*args)
        check_gradient(gradient, weights, args[2])
        assert torch.equal(weights[0] == 0, weights[1] == 0) == (randomness == "same")
        assert not any(torch.equal(weights, earlier) for earlier in seen)
        seen.append(weights)
    assert not compiled or f.plan(*args).startswith("replayed")


def test_different_draws_keep_the_fused_kernel(backend):
    f = vmap(grad_and_value(weighted, has_aux=True), (None, 0, 0), randomness="different")
    _, rows = report(f)(identity(), half(3, 2, 2, KEYS, KEYS), half(3, 2, 2, KEYS, KEYS))
    ways = {row["op"]: row["way"] for row in rows}
    assert ways[f"_scaled_dot_product_{backend}_attention_backward"] == "rule"


@pytest.mark.parametrize("outer", ["different", "same"])
@pytest.mark.parametrize("inner", ["different", "same"])
def test_nested_vmaps(backend, outer, inner):
    f = vmap(grad_and_value(weighted, has_aux=True), (None, None, 0), randomness=inner)
    queries, cotangents = half(2, 2, 2, KEYS, KEYS) / 2, half(3, 2, 2, KEYS, KEYS)
    gradient, (_, weights) = vmap(f, (None, 0, None), randomness=outer)(
        identity(), queries, cotangents
    )
    check_gradient(gradient, weights, cotangents)


def test_the_rows_of_a_jacobian_share_one_mask(backend):
    def first_row(values):
        weights = attend(values, half(2, 2, KEYS, KEYS) / 2)
        return weights[1, 1, 0, :3], weights

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the kernel then runs in a loop
        jacobian, weights = jacrev(first_row, has_aux=True)(identity())
    for column in range(3):
        assert_close(jacobian[column, 1, 1, :, column], weights[1, 1, 0], atol=2e-3, rtol=2e-2)


def test_forward_mode(backend):
    tangents = half(3, 2, 2, KEYS, KEYS)

    def pushed(query, tangent):
        return jvp(lambda values: attend(values, query), (identity(),), (tangent,))

    weights, found = vmap(pushed, randomness="different")(half(3, 2, 2, KEYS, KEYS) / 2, tangents)
    assert 0.4 < (weights == 0).float().mean() < 0.6
    assert_close(found, weights @ tangents, atol=2e-2, rtol=2e-2)


def test_drawing_needs_a_randomness(backend):
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(attend, (None, 0))(identity(), half(3, 2, 2, KEYS, KEYS))


def test_dropout_between_recurrent_layers():
    layers = torch.nn.RNN(64, 64, 2, "relu", bias=False, dropout=0.5).cuda()
    params = {name: torch.eye(64).cuda() for name, _ in layers.named_parameters()}

    def total(x):
        output = batchlift.functional_call(layers, params, x)[0]
        return output.sum(), output

    ones = torch.ones(3, 1, 1, 64).cuda()
    gradient, (_, output) = vmap(grad_and_value(total, has_aux=True), randomness="different")(ones)
    assert set(output.unique().tolist()) == {0, 2}
    assert torch.equal(gradient, output)
    assert not torch.equal(output[0], output[1])


def test_the_fused_dropout_op():
    def pushed(x):
        return jvp(lambda x: torch._fused_dropout(x, 0.5)[0], (x,), (3 * x,))

    output, tangent = vmap(pushed, randomness="different")(torch.ones(3, 64).cuda())
    assert set(output.unique().tolist()) == {0, 2}
    assert torch.equal(tangent, 3 * output)
    assert not torch.equal(output[0], output[1])
