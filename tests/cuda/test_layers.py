"""Each of CUDA's own ops under each transform, against torch's autograd on the CPU in float64."""

import copy
import itertools

import batchlift
import gpu
import onnxruntime
import pytest
import torch
from batchlift import functional_call, grad, jacrev, jvp, vmap
from layers import LAYERS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

BATCH = 3
TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-3, torch.float16: 3e-2}
SHARED_PARAMS = (None, 0)
NOT_PACKED = [name for name in LAYERS if "packed" not in name]
pytestmark = pytest.mark.filterwarnings(
    "ignore:(RNN module weights|LSTM with projections|PyTorch was compiled without cuDNN)",
    "error:.*(vmap|clipped_grad)",  # a loop, or a loss that is not replayed
)


class Trial:
    def __init__(self, layer):
        self.layer, self.dtype = layer, layer.dtype
        self.host = layer.make().to(self.dtype).double()
        self.module = copy.deepcopy(self.host).to("cuda", self.dtype)
        self.params = {name: p.detach() for name, p in self.host.named_parameters()}
        self.xs = self.drawn(BATCH, *layer.shape)

    def drawn(self, *shape):
        return torch.randn(shape).to(self.dtype).double()

    def moved(self, tree):
        return tree_map(lambda x: x.to("cuda", self.dtype), tree)

    def output(self, params, x):
        return functional_call(self.module if x.is_cuda else self.host, params, x)

    def loss(self, params, x):
        y = self.output(params, x)
        return (y.float() if y.dtype == torch.float16 else y).add(1).sin().sum()

    def plain_gradient(self, params, x):
        params, x = tree_map(lambda t: t.clone().requires_grad_(), (params, x))
        *found, by_x = torch.autograd.grad(self.loss(params, x), [*params.values(), x])
        return dict(zip(params, found, strict=True)), by_x

    def expect(self, found, expected, tolerance=0.0):
        tolerance = max(tolerance, TOLERANCES[self.dtype])
        for got, wanted in zip(tree_leaves(found), tree_leaves(expected), strict=True):
            scale = max(wanted.abs().max().item(), 1)
            torch.testing.assert_close(got.cpu().double(), wanted, rtol=0, atol=tolerance * scale)


def stacked(trees):
    return tree_map(lambda *parts: torch.stack(parts), *trees)


@pytest.fixture(params=LAYERS)
def trial(request):
    layer = LAYERS[request.param]
    with layer.choosing_kernel():
        yield Trial(layer)


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(str(op))
        return op(*args, **(kwargs or {}))


def test_libtorch_picks_the_op(trial):
    with Watching() as watcher:
        trial.module(trial.moved(trial.xs[0]))
    assert any(trial.layer.op in name for name in watcher.seen), watcher.seen


def test_per_example_gradients(trial):
    found = vmap(grad(trial.loss, (0, 1)), SHARED_PARAMS)(*trial.moved((trial.params, trial.xs)))
    trial.expect(found, stacked([trial.plain_gradient(trial.params, x) for x in trial.xs]))


def test_without_the_hosts_autograd(trial):
    """The backward formulas then take their fused kernels."""
    with torch.no_grad():
        found = vmap(grad(trial.loss), SHARED_PARAMS)(*trial.moved((trial.params, trial.xs)))
    trial.expect(found, stacked([trial.plain_gradient(trial.params, x)[0] for x in trial.xs]))


# Which rows a packed batch has at each step is read on the host, and an empty batch has no values.
@pytest.mark.parametrize("trial", NOT_PACKED, indirect=True)
def test_an_empty_batch(trial):
    params, xs = trial.moved((trial.params, trial.xs[:0]))
    found = vmap(grad(trial.loss), SHARED_PARAMS)(params, xs)
    assert tree_map(lambda g: g.shape, found) == tree_map(lambda p: (0, *p.shape), params)


def test_an_ensemble(trial):
    members = [tree_map(lambda p, i=i: p * 2.0**-i, trial.params) for i in range(BATCH)]
    args = trial.moved((stacked(members), trial.xs[0]))
    outputs = torch.stack([trial.output(params, trial.xs[0]) for params in members])
    trial.expect(vmap(trial.output, (0, None))(*args), outputs)
    gradients = stacked([trial.plain_gradient(params, trial.xs[0]) for params in members])
    trial.expect(vmap(grad(trial.loss, (0, 1)), (0, None))(*args), gradients)


def test_the_gradient_of_a_vmap(trial):
    def total(params, xs):
        return vmap(trial.loss, SHARED_PARAMS)(params, xs).sum()

    by_params, by_xs = stacked([trial.plain_gradient(trial.params, x) for x in trial.xs])
    found = grad(total, (0, 1))(*trial.moved((trial.params, trial.xs)))
    trial.expect(found, (tree_map(lambda g: g.sum(0), by_params), by_xs))


@pytest.mark.parametrize("recording", [True, False])
def test_a_jacobian(trial, recording):
    """Only the backward ops are mapped here."""

    def few_outputs(params, x):
        return trial.output(params, x).flatten()[-3:]

    expected = torch.autograd.functional.jacobian(
        lambda x: few_outputs(trial.params, x), trial.xs[0]
    )
    with torch.set_grad_enabled(recording):
        found = jacrev(few_outputs, 1)(*trial.moved((trial.params, trial.xs[0])))
    trial.expect(found, expected)


def test_first_and_second_derivatives_in_all_modes(trial):
    steps = tree_map(lambda x: trial.drawn(*x.shape) / 8, (trial.params, trial.xs[0]))

    def along(t, params, x, steps):
        return trial.loss(*tree_map(lambda at, step: at + t * step, (params, x), steps))

    def forward(f):
        return lambda t, *rest: jvp(lambda t: f(t, *rest), (t,), (torch.ones_like(t),))[1]

    def differences(x, h=1e-4):
        low, middle, high = (along(t, trial.params, x, steps) for t in (-h, 0, h))
        return (high - low) / (2 * h), (high - 2 * middle + low) / h**2

    slopes, curvatures = stacked([differences(x) for x in trial.xs])
    args = trial.moved((torch.tensor(0.0), trial.params, trial.xs, steps))
    for modes in [(grad,), (forward,), *itertools.product((grad, forward), repeat=2)]:
        f = along
        for mode in modes:
            f = mode(f)
        found = vmap(f, (None, None, 0, None))(*args)
        trial.expect(found, slopes if len(modes) == 1 else curvatures, 1e-4)


def test_compiled_gradients_never_wait_for_the_device(trial):
    compiled = batchlift.compile(vmap(grad(trial.loss), SHARED_PARAMS))
    with torch.no_grad():
        for _ in range(3):
            compiled(*trial.moved((trial.params, trial.drawn(*trial.xs.shape))))
        args = trial.moved((trial.params, trial.xs))
        assert compiled.plan(*args).startswith("replayed")
        with gpu.no_waiting():
            found = compiled(*args)
    trial.expect(found, stacked([trial.plain_gradient(trial.params, x)[0] for x in trial.xs]))


def test_clipping_never_waits_for_the_device(trial):
    gradients = stacked([trial.plain_gradient(trial.params, x)[0] for x in trial.xs])
    norms = torch.cat([g.flatten(1) for g in gradients.values()], 1).norm(dim=1)
    bound = norms.median().item()
    weights = (bound / norms).clamp(max=1)
    clipped = batchlift.clipped_grad(trial.loss, bound)
    for _ in range(3):
        clipped(*trial.moved((trial.params, trial.drawn(*trial.xs.shape))))
    args = trial.moved((trial.params, trial.xs))
    with gpu.no_waiting():
        found = clipped(*args)
    trial.expect(found, (tree_map(lambda g: torch.tensordot(weights, g, 1), gradients), norms))


# Packing has no translation on any device.
@pytest.mark.parametrize("trial", NOT_PACKED, indirect=True)
def test_export(trial, tmp_path):
    if trial.dtype == torch.float64:  # ONNX Runtime lacks kernels for it
        trial.dtype = torch.float32
        trial.module.float()
    params, x = trial.moved((trial.params, trial.xs[0]))
    if "grid" in trial.layer.op:  # its backward has no translation on any device
        function, expected = trial.output, trial.output(trial.params, trial.xs[0])
    else:
        function, expected = grad(trial.loss), trial.plain_gradient(trial.params, trial.xs[0])[0]
    batchlift.export_onnx(tmp_path / "m.onnx", lambda x: function(params, x), (x * 0.5,))
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    found = session.run(None, {"input0": x.cpu().numpy()})
    trial.expect([torch.from_numpy(array) for array in found], expected)
