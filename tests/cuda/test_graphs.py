"""Plans replayed as CUDA graphs, which only a real GPU has."""

from concurrent.futures import ThreadPoolExecutor

import batchlift
import pytest
import torch
import torch.nn.functional as F
from batchlift import grad, vmap
from torch.testing import assert_close

CAPTURED = "replayed as a CUDA graph"


def drawn(*shape):
    return torch.randn(shape, device="cuda")


def warmed(f, *args):
    compiled = batchlift.compile(f)
    for _ in range(3):
        compiled(*args)
    return compiled


gradients = vmap(grad(lambda w, x: (w @ x).tanh().square().sum()), (None, 0))


def test_results_are_right_and_stay_the_callers():
    compiled = warmed(gradients, drawn(4, 3), drawn(5, 3))
    calls = [(drawn(4, 3), drawn(5, 3)) for _ in range(3)]
    results = [compiled(*args) for args in calls]
    assert compiled.plan(*calls[0]).startswith(CAPTURED)
    assert_close(results, [gradients(*args) for args in calls])


def test_large_results_are_made_after_the_graph():
    def f(w, xs):
        large = gradients(w, xs)
        return large, large[0], large.sum(), xs.exp()

    compiled = warmed(f, drawn(256, 256), drawn(32, 256))
    calls = [(drawn(256, 256), drawn(32, 256)) for _ in range(3)]
    results = [compiled(*args) for args in calls]
    assert compiled.plan(*calls[0]).startswith(CAPTURED)
    assert_close(results, [f(*args) for args in calls])
    assert results[0][0].data_ptr() == results[0][1].data_ptr()


def test_arguments_and_results_of_several_dtypes_and_layouts():
    def f(tree, mask):
        return {"a": tree["x"].t() * 2, "b": (tree["n"] + 1, None, 3), "c": ~mask}

    def draw():
        return {"x": drawn(4, 6)[:, ::2], "n": drawn(3).long()}, (drawn(1) > 0).expand(5)

    compiled, args = warmed(f, *draw()), draw()
    assert compiled.plan(*args).startswith(CAPTURED)
    assert_close(compiled(*args), f(*args))


def test_a_captured_tensor_may_change_or_move():
    weight, x = drawn(4, 3), drawn(3)
    compiled = warmed(lambda x: (weight @ x).exp(), x)
    weight.mul_(2)
    assert_close(compiled(x), (weight @ x).exp())
    kept = []
    for _ in range(8):
        kept.append(weight.data)
        weight.data = drawn(4, 3)
        assert_close(compiled(x), (weight @ x).exp())


def test_draws_are_the_eager_calls():
    f = vmap(lambda x: F.dropout(x) + torch.randn_like(x), randomness="different")
    compiled, x = batchlift.compile(f), drawn(5, 30)
    torch.manual_seed(1)
    expected = [f(x) for _ in range(5)]
    torch.manual_seed(1)
    assert_close([compiled(x) for _ in range(5)], expected)
    assert compiled.plan(x).startswith(CAPTURED)


ON_THE_HOST = torch.tensor([1.0, 2.0, 3.0])
NOT_CAPTURED = {
    "waits in a kernel": lambda x: torch.linalg.inv(x @ x.T + torch.eye(3, device="cuda")) * x,
    "copies from the host": lambda x: x * ON_THE_HOST.cuda(),
    "goes through the host": lambda x: x.cpu().sin().cuda() * x,
    "has a guard": lambda x: x * 2 if x.abs().sum() > 0 else x,
    "returns a view of its argument": lambda x: (x[0], x.exp()),
    "writes": lambda x: x.mul_(1).exp(),
}


@pytest.mark.parametrize("name", NOT_CAPTURED)
def test_a_plan_that_cannot_be_captured_leaves_the_device_in_order(name):
    f, x = NOT_CAPTURED[name], drawn(3, 3)
    compiled = warmed(f, drawn(3, 3))
    assert compiled.plan(x).startswith("replayed op by op")
    assert_close(compiled(x), f(x))
    assert not torch.equal(drawn(9), drawn(9))
    torch.cuda.empty_cache()
    assert warmed(torch.exp, x).plan(x).startswith(CAPTURED)


def test_a_cpu_scalar_is_read_on_every_call():
    x = drawn(3)
    compiled = warmed(torch.mul, x, torch.tensor(2.0))
    assert_close(compiled(x, torch.tensor(3.0)), x * 3)


def test_a_change_of_precision_counts():
    a, b = drawn(256, 256), drawn(256, 256)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        compiled = warmed(torch.mm, a, b)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    assert_close(compiled(a, b), a @ b)


def test_threads_on_streams_of_their_own():
    compiled = batchlift.compile(gradients)

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(50):
                args = [torch.randn(shape).cuda() for shape in ((64, 64), (128, 64))]
                assert_close(compiled(*args), gradients(*args))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert compiled.plan(drawn(64, 64), drawn(128, 64)).startswith(CAPTURED)


def test_inside_the_hosts_own_graph():
    args = drawn(4, 3), drawn(5, 3)
    compiled, graph = warmed(gradients, *args), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = compiled(*args)
    args[0].normal_()
    graph.replay()
    assert_close(result, gradients(*args))


def test_memory_comes_back_with_the_function():
    def reserved_after_one():
        warmed(gradients, drawn(256, 256), drawn(8, 256))
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    first = reserved_after_one()
    assert max(reserved_after_one() for _ in range(5)) <= first
