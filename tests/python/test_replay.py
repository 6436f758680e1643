"""A recording sees everything that a function depends on, or is not replayed."""

import copy
import gc
import random
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor

import batchlift as bl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

POOL = ThreadPoolExecutor(1)
CALLS = 5


def replays(compiled, *args):
    return not compiled.plan(*args).startswith("runs eagerly")


def as_gradient(f):
    """`f` of one tensor, computed as the unclipped gradient of a batch of one."""
    clipped = bl.clipped_grad(lambda w, x: (w * f(x)).sum(), 1e9)

    def run(x):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "clipped_grad forms every")
            return clipped(torch.ones_like(x), x[None])[0]

    return run


RECORDERS = pytest.mark.parametrize("record", [bl.compile, as_gradient])


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return g * w, g * x


def test_work_on_another_thread_is_not_frozen(tmp_path):
    def f(x):
        return x + POOL.submit(torch.neg, x * 3).result()

    compiled = bl.compile(f)
    for i in range(CALLS):
        assert compiled(torch.tensor([float(i)])).item() == -2 * i
    assert "another thread" in compiled.plan(torch.ones(1))
    with pytest.raises(bl.Error, match="another thread"):
        bl.export_onnx(tmp_path / "m.onnx", f, (torch.ones(1),))
    with pytest.raises(RuntimeError, match="thread"):
        bl.clipped_grad(lambda w, x: (w * f(x)).sum(), 1)(torch.ones(1), torch.eye(3)[:, :1])


def test_custom_rules_on_a_weight_keep_its_gradient():
    w = torch.ones(2, requires_grad=True)
    compiled = bl.compile(lambda x: Product.apply(x, w))
    for i in range(CALLS):
        x = torch.full((2,), float(i))
        assert_close(torch.autograd.grad(compiled(x).sum(), w)[0], x)


READERS = {
    "a list of captures": lambda t, a: torch.tensor([t[0].detach(), t[1]]),
    "captured elements": lambda t, a: torch.tensor([*ELEMENTS]),
    "shared memory": lambda t, a: torch.from_numpy(a),
    "a copy of an array": lambda t, a: torch.tensor(a),
    "another thread": lambda t, a: POOL.submit(torch.clone, t).result(),
}
TENSOR = torch.zeros(2)
ELEMENTS = TENSOR.unbind()


@RECORDERS
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("first_change", [1, 3])
def test_tensors_and_arrays_are_read_on_every_call(record, reader, first_change):
    array = np.zeros(2, np.float32)
    f = record(lambda x: x + READERS[reader](TENSOR, array))
    for i in range(CALLS):
        array[:] = value = i if i >= first_change else -1
        TENSOR.fill_(value)
        assert f(torch.ones(2)).tolist() == [value + 1] * 2


@RECORDERS
def test_a_list_that_changes_is_no_constant(record):
    numbers = [0.0]
    f = record(lambda x: x + torch.tensor(numbers))
    for i in range(CALLS):
        numbers[0] = float(i // 2 + i % 2)
        assert f(torch.zeros(1)).tolist() == numbers


@RECORDERS
def test_host_data_that_stays_the_same_is_recorded_twice(record):
    calls, table = [], np.arange(2, dtype=np.float32)

    def f(x):
        calls.append(1)
        return x * torch.tensor([1.0, 2.0]) + torch.from_numpy(table) + torch.tensor(table * 2)

    recorded = record(f)
    for i in range(CALLS):
        assert recorded(torch.full((2,), float(i))).tolist() == [i, 2 * i + 3]
    assert len(calls) == 2


def test_writes_to_an_array_are_not_lost():
    array = np.zeros(1, np.float32)
    f = bl.compile(lambda x: torch.from_numpy(array).add_(x) * 1)
    results = [f(torch.tensor([x])).item() for x in (0.0, 0.0, 1.0, 1.0)]
    assert (results, array[0]) == ([0, 0, 1, 2], 2)


def own_generator(make, method):
    generator = make(0)
    return lambda: getattr(generator, method)()


@RECORDERS
@pytest.mark.parametrize(
    "draw",
    [
        random.random,
        lambda: np.random.rand(),
        own_generator(random.Random, "random"),
        own_generator(np.random.default_rng, "random"),
        own_generator(np.random.RandomState, "rand"),
    ],
)
def test_the_hosts_random_numbers_are_drawn_again(record, draw, tmp_path):
    f = record(lambda x: x * draw())
    assert len({f(torch.ones(1)).item() for _ in range(CALLS)}) == CALLS
    with pytest.raises(bl.Error, match="changes between calls"):
        bl.export_onnx(tmp_path / "m.onnx", lambda x: x * draw(), (torch.ones(1),))


def test_state_that_the_first_call_makes_is_kept_and_then_replayed():
    state = {}

    def step(x):
        if not state:
            state["total"] = torch.zeros(1)
        return state["total"].add_(x).clone()

    f = bl.compile(step)
    assert [f(torch.ones(1)).item() for _ in range(CALLS)] == [1, 2, 3, 4, 5]
    assert replays(f, torch.ones(1))


def test_state_that_is_rebound_reaches_the_plans_of_other_arguments():
    total = torch.zeros(())

    def step(x, update):
        nonlocal total
        if update:
            total = total + x
        return total * 1

    f = bl.compile(step)
    updates = [False, False, True, False, True, False, True, True, False]
    found = [f(torch.ones(()), update).item() for update in updates]
    assert found == np.cumsum(updates).tolist()
    assert "keeps state" in f.plan(torch.ones(()), True)


def test_an_argument_kept_for_the_next_call():
    last = [torch.zeros(1)]

    def change(x):
        last[0], before = x, last[0]
        return x - before

    f, one = bl.compile(change), torch.ones(1)
    assert [f(x).item() for x in (one, one, one, one * 3, one * 4)] == [1, 0, 0, 2, 1]


def test_tensors_that_are_put_aside_are_put_aside_on_every_call():
    log = []
    f = bl.compile(lambda x: log.append(x * 2) or x + 1)
    for i in range(CALLS):
        f(torch.tensor(i))
    assert [x.item() for x in log] == [0, 2, 4, 6, 8]


def test_garbage_and_a_layers_own_list_of_weights_are_no_state():
    lstm = nn.LSTM(2, 2)
    params = {name: p.detach() for name, p in lstm.named_parameters()}

    def loss(params, x):
        cycle = [functional_call(lstm, params, x)[0].sum()]
        cycle.append(cycle)
        return cycle[0]

    f, xs = bl.compile(bl.vmap(bl.grad(loss), (None, 0))), torch.ones(2, 2, 2)
    gc.disable()
    try:
        for i in range(3):
            assert_close(f(params, xs * i), bl.vmap(bl.grad(loss), (None, 0))(params, xs * i))
    finally:
        gc.enable()
    assert replays(f, params, xs)


@RECORDERS
def test_train_and_eval_each_have_their_recording(record):
    model, calls = nn.Sequential(nn.Identity(), nn.Tanh()), []
    f = record(lambda x: calls.append(1) or x * (2 if model[1].training else 3))
    for training in (True, False, True, False, False):
        model.train(training)
        assert f(torch.ones(1)).item() == (2 if training else 3)
    assert len(calls) == 2


@RECORDERS
def test_a_modules_tensors_may_be_replaced(record):
    model = nn.Module()
    model.register_buffer("scale", torch.ones(1))
    f = record(lambda x: x * model.scale)
    for scale in (1, 1, 2, 3, 4, 5, 6, 6, 6):
        if scale != model.scale:
            model.scale = torch.tensor([float(scale)])
        assert f(torch.ones(1)).item() == scale


@RECORDERS
def test_submodules_and_hooks_may_be_replaced(record):
    model, x = nn.Sequential(nn.Identity()), torch.ones(1)
    f = record(model)
    assert f(x).item() == f(x).item() == 1
    model[0] = nn.Hardtanh(2, 3)
    assert f(x).item() == f(x).item() == 2
    with model[0].register_forward_hook(lambda module, args, y: y * 5):
        assert f(x).item() == f(x).item() == 10
    assert f(x).item() == 2


def test_replacing_a_captures_data():
    w = torch.zeros(1)

    def count(x):
        w.data = w.data + 1
        return (x + w).sum()

    f = bl.compile(count)
    assert [f(torch.zeros(1)).item() for _ in range(3)] == [1, 2, 3]
    with pytest.raises(RuntimeError, match="cannot become another tensor's data"):
        bl.grad(lambda x: setattr(w, "data", x))(torch.zeros(1))
    lazy = nn.LazyLinear(2)
    with torch.no_grad():
        assert_close(bl.compile(lazy)(torch.ones(3)), lazy(torch.ones(3)))


def test_a_copy_of_a_model_has_its_own_compiled_method():
    model = nn.Linear(1, 1, bias=False).requires_grad_(False)
    model.fast = bl.compile(model.forward)
    model.fast(torch.ones(1))
    other = copy.deepcopy(model)
    other.weight.fill_(7)
    assert other.fast(torch.ones(1)).item() == 7


def test_function_modes():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result * 2 if func is torch.ones else result

    f = bl.compile(lambda: torch.ones(()))
    for _ in range(2):
        with torch.device("meta"):
            assert f().is_meta
            assert replays(f)
        with Doubling():
            assert f().item() == 2
        assert f().item() == 1


def test_subclasses_keep_their_behaviour_and_their_class():
    class Degrees(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is torch.sin:
                args = (args[0].deg2rad(),)
            return super().__torch_function__(func, types, args, kwargs)

    angle = torch.tensor(90.0).as_subclass(Degrees)
    for f, x in (bl.compile(torch.sin), angle), (bl.compile(lambda x: x * torch.sin(angle)), 1):
        for _ in range(2):
            assert type(f(x)) is Degrees
            assert f(x).item() == 1


def test_clipping_keeps_an_arguments_subclass():
    class Negated(torch.Tensor):
        def sum(self):
            return -super().sum()

    f = bl.clipped_grad(lambda w, x: w.sum() * x.sum(), 1e9)
    for x, expected in (torch.ones(2, 1), 2), (torch.ones(2, 1).as_subclass(Negated), -2):
        assert f(torch.ones(1), x)[0].item() == expected


def test_record_each_call_keeps_the_factors_and_holds_inside_compile():
    scale = [1.0]

    def loss(w, x):
        return (w * x).sum() * (scale[0] + 0 * random.random())

    clipped = bl.clipped_grad(loss, 1e9, record_each_call=True)
    with pytest.warns(UserWarning, match="eagerly: the function uses record_each_call"):
        warnings.filterwarnings("error", "clipped_grad")
        for f in clipped, bl.compile(clipped):
            for scale[0] in (1.0, 1.0, 1.0, 5.0):
                assert f(torch.ones(1), torch.ones(1, 1))[0].item() == scale[0]


def test_an_op_that_is_defined_again():
    f = bl.compile(lambda x: torch.ops.replay_tests.scale(x))
    for factor in (2, 3):

        @torch.library.custom_op("replay_tests::scale", mutates_args=())
        def scale(x: torch.Tensor) -> torch.Tensor:
            return x * factor  # noqa: B023

        assert [f(torch.ones(1)).item() for _ in range(2)] == [factor] * 2


@pytest.mark.parametrize("rank", [2, 13])  # a plan of steps, and a graph that is interpreted
def test_a_view_of_a_written_argument_shares_its_memory(rank):
    def head(x):
        row = x[0]
        part = row[:2]
        row.add_(1)
        return part

    f = bl.compile(head)
    for _ in range(3):
        x = torch.zeros(2, 3, *[1] * (rank - 2))
        f(x).fill_(7)
        assert x.flatten().tolist() == [7, 7, 1, 0, 0, 0]


def test_a_guard_that_fails_beside_a_draw_records_again():
    def f(x, keep):
        return F.dropout(x[keep], 0.5)

    compiled = bl.compile(f)
    for count in (3, 3, 9, 9, 5):
        args = torch.ones(9), torch.arange(9) < count
        torch.manual_seed(count)
        found = compiled(*args)
        torch.manual_seed(count)
        assert_close(found, f(*args))


def legendre_slope(n):
    legendre = torch.special.legendre_polynomial_p
    return bl.grad(lambda x: legendre(x, n).sum())(torch.full(n.shape, 0.3))


@pytest.mark.parametrize("draws_first", [False, True])
@pytest.mark.parametrize("sized", [bl.vmap(torch.bincount), bl.vmap(torch.unique), legendre_slope])
def test_a_size_that_a_rule_took_from_values_is_not_kept_beside_a_draw(sized, draws_first):
    def f(labels):
        return torch.rand(1) + sized(labels) if draws_first else sized(labels) + torch.rand(1)

    compiled = bl.compile(f)
    for seed, row in enumerate([[1, 1, 1], [1, 1, 1], [1, 2, 2], [0, 2, 4], [1, 1, 1]]):
        labels = torch.tensor([row, row])
        torch.manual_seed(seed)
        found = compiled(labels)
        torch.manual_seed(seed)
        assert_close(found, f(labels))


def test_keys_that_are_equal_but_differ():
    f = bl.compile(lambda x, d: x * torch.full((), next(iter(d))))
    for key in (1, 1.0, True, 0.0, -0.0):
        x = torch.ones(1, dtype=torch.bool)
        assert repr(f(x, {key: None})) == repr(x * torch.full((), key))


def test_dtypes_are_part_of_the_signature_and_other_objects_run_eagerly():
    calls = []
    f = bl.compile(lambda x, to: calls.append(1) or (x.to(to), to))
    for dtype in (torch.float64, torch.int8) * 2:
        found, given = f(torch.ones(1), dtype)
        assert found.dtype is given is dtype
    assert len(calls) == 2
    assert "class Tanh" in bl.compile(lambda x, m: m(x)).plan(torch.ones(1), nn.Tanh())


def test_exports_errors_name_export(tmp_path):
    with pytest.raises(RuntimeError, match=r"export: .*add") as raised:
        bl.export_onnx(tmp_path / "m.onnx", torch.add, (torch.ones(2), torch.ones(3)))
    assert "compile" not in str(raised.value)


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
@RECORDERS
def test_an_interrupt_arrives_and_leaves_no_mark(record, interrupt):
    calls = []

    def f(x):
        calls.append(1)
        if len(calls) == 1:
            raise interrupt
        return x * 2

    recorded = record(f)
    with pytest.raises(interrupt):
        recorded(torch.ones(1))
    assert [recorded(torch.ones(1)).item() for _ in range(3)] == [2] * 3
    assert len(calls) == 2


RAISED = []


@torch.library.custom_op("replay_tests::raising", mutates_args=())
def raising(x: torch.Tensor) -> torch.Tensor:
    if RAISED:
        raise RAISED.pop()
    return x * 2


raising.register_vmap(lambda info, dims, x: (raising(x), dims[0]))


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
@RECORDERS
def test_an_interrupt_arrives_from_inside_a_custom_op(record, interrupt):
    calls = []
    f = record(lambda x: calls.append(1) or raising(x))
    for _ in range(3):
        RAISED.append(interrupt)
        with pytest.raises(interrupt):
            f(torch.ones(1))
        assert f(torch.ones(1)).item() == 2
    assert len(calls) == 2


def test_a_signal_ends_a_call_that_never_returns_to_python():
    def stop(*_):
        raise TimeoutError

    f = bl.clipped_grad(lambda w, x: (w * x).sum(), 1, chunk_size=1)
    f(torch.ones(1000, 1000), torch.ones(1))
    previous = signal.signal(signal.SIGVTALRM, stop)
    try:
        with pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            f(torch.ones(1000, 1000), torch.ones(()).expand(10**7))  # hours of work
    finally:
        signal.signal(signal.SIGVTALRM, previous)
