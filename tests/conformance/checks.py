"""The checks of one case: each transform, under each way of mapping, against the loop."""

import dataclasses
import functools
import operator
import warnings
from collections.abc import Callable, Iterator

import torch
from case import BATCH, Case
from torch.autograd import forward_ad

# Relative to the largest magnitude in the result. Other dtypes must match exactly.
TOLERANCES = {
    torch.float64: 1e-8,
    torch.float32: 2e-4,
    torch.float16: 4e-3,
    torch.bfloat16: 2e-2,
}
STEP = 1e-6


class Batchlift:
    def __init__(self):
        import batchlift

        self.module = batchlift

    def run(self, work):
        """Gives the result of `work`, and whether any op ran in a loop."""
        try:
            self.module.set_fallback("error")
            return work(), False
        except RuntimeError as error:
            if "the fallback is set to error" not in str(error):
                raise
            self.module.set_fallback("allow")
            return work(), str(error)


class TorchFunc:
    module = torch.func

    def run(self, work):
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            result = work()
        messages = (str(warning.message) for warning in seen)
        return result, next((text for text in messages if "performance drop" in text), False)


LIBRARIES = {"batchlift": Batchlift, "torch.func": TorchFunc}


@dataclasses.dataclass
class Check:
    name: str
    work: Callable  # gives a list of tensors
    expected: list[torch.Tensor] | Exception
    values: bool  # whether they are determined, or only their shapes and dtypes
    tolerance: float
    appeal: Callable | None = None  # gives what is expected if libtorch's own derivative is wrong


def difference(found, expected, check):
    """What is wrong with one result, or None."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"{found.dtype}{list(found.shape)}, not {expected.dtype}{list(expected.shape)}"
    if found.device != expected.device:
        return f"a tensor on {found.device}, not on {expected.device}"
    if not check.values or found.numel() == 0:
        return None
    if not (found.is_floating_point() or found.is_complex()):
        return None if torch.equal(found, expected) else "other integers"
    tolerance = max(check.tolerance, TOLERANCES[found.dtype.to_real()])
    wide = torch.complex128 if found.is_complex() else torch.float64
    found, expected = found.to(wide), expected.to(wide)
    scale = max(expected.abs().nan_to_num(0, 0, 0).max().item(), 1)
    close = torch.isclose(found, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
    if close.all():
        return None
    return f"{found[~close][0].item():.9g} where the loop has {expected[~close][0].item():.9g}"


def first_difference(found, expected, check):
    if len(found) != len(expected):
        return f"{len(found)} results, not {len(expected)}"
    for index, pair in enumerate(zip(found, expected, strict=True)):
        if problem := difference(*pair, check):
            return f"result {index} has {problem}"
    return None


def judge(library, check):
    """Gives the outcome of a check and a message."""
    rejected = isinstance(check.expected, Exception)
    try:
        found, looped = library.run(check.work)
    except Exception as error:
        return ("rejected", "") if rejected else ("error", str(error))
    if rejected:
        return "wrong", f"a result, where the loop fails: {check.expected}"
    problem = first_difference(found, check.expected, check)
    if problem and check.values and check.appeal and (corrected := check.appeal()):
        problem = first_difference(found, corrected, check)
    if problem:
        return "wrong", problem
    return ("looped", looped) if looped else ("vectorised", "")


def loop(function, examples):
    """`function` on each example, stacked; or the exception."""
    try:
        rows = [function(*example) for example in examples]
        return [torch.stack(column).detach() for column in zip(*rows, strict=True)]
    except Exception as error:
        return error


def effects(case):
    """The positions of the tensors that the function writes to, and whether it draws."""
    written, state = set(), case.generator_state()
    for example in case.draws[:2]:
        copies = [tensor.clone() for tensor in example]
        try:
            case.function(*copies)
        except Exception:
            continue  # the loop will report it
        for i, (copy, tensor) in enumerate(zip(copies, example, strict=True)):
            unchanged = copy.shape == tensor.shape and ((copy == tensor) | (copy != copy)).all()
            written |= {i} if copy._version or not unchanged else set()
    return sorted(written), not torch.equal(state, case.generator_state())


def writing_to_copies(function, written, returned):
    def pure(*tensors):
        tensors = [x.clone() if i in written else x for i, x in enumerate(tensors)]
        return function(*tensors) + [tensors[i] for i in written if returned]

    return pure if written else function


def gather(rows, dims):
    columns = zip(zip(*rows, strict=True), dims, strict=True)
    return [column[0] if dim is None else torch.stack(column, dim) for column, dim in columns]


def example_of(batch, dims, index):
    """One example, with the strides that it has in the batch but in memory of its own."""

    def copy(view):
        memory = view.new_zeros(1 + sum(map(operator.mul, view.shape, view.stride())))
        return memory.as_strided(view.shape, view.stride()).copy_(view)

    pairs = zip(batch, dims, strict=True)
    return [x if dim is None else copy(x.select(dim, index)) for x, dim in pairs]


class Mapping:
    """One way to make a batch: along `dim`, but for the `shared` positions."""

    def __init__(self, name, draws, dim=0, shared=()):
        self.name, self.dim = name, dim
        self.dims = tuple(None if i in shared else dim for i in range(len(draws[0])))
        self.batch = gather(draws, self.dims)
        self.examples = [example_of(self.batch, self.dims, i) for i in range(BATCH)]

    def extended(self, rows):
        """The examples, dims and batch, with more mapped arguments."""
        dims = (self.dim,) * len(rows[0])
        examples = [a + b for a, b in zip(self.examples, rows, strict=True)]
        return examples, self.dims + dims, self.batch + gather(rows, dims)


def mappings(case):
    yield Mapping("first", case.draws)
    last = Mapping("last", case.draws, dim=-1)
    if case.misreads_strides:
        last.examples = [[x.contiguous() for x in example] for example in last.examples]
    yield last
    for number, positions in enumerate(case.arguments if len(case.arguments) > 1 else []):
        yield Mapping(f"shared {number}", case.draws, shared=positions)


def nested(vmap, function, case):
    """The outer vmap maps all arguments but the first, if there are others; the inner one all but
    the last. So each level meets tensors that only the other maps."""
    count, several = len(case.draws[0]), len(case.arguments) > 1
    outer = tuple(None if several and i in case.arguments[0] else 0 for i in range(count))
    inner = tuple(None if several and i in case.arguments[-1] else 0 for i in range(count))

    def tensor(i, row, column):
        return case.draws[2 * row * (outer[i] == 0) + column * (inner[i] == 0)][i]

    grid = [[[tensor(i, row, column) for i in range(count)] for column in (0, 1)] for row in (0, 1)]
    batch = gather([gather(row, inner) for row in grid], outer)

    def work():
        return [x.flatten(0, 1) for x in vmap(vmap(function, inner), outer)(*batch)]

    rows = [example_of(batch, outer, row) for row in (0, 1)]
    return work, loop(function, [example_of(row, inner, i) for row in rows for i in (0, 1)])


def inner_products(batches, rows):
    """Of each example's part of `batches` with its row of tensors."""
    pairs = list(zip(batches, gather(rows, [0] * len(batches)), strict=True))
    products = (torch.real(a.conj() * b).reshape(BATCH, a[0].numel()) for a, b in pairs)
    return sum(product.sum(1).cpu() for product in products)


class Derivatives:
    """A case's gradients and tangents: by plain autograd for one example, and by the library."""

    def __init__(self, module, vmap, function, case):
        self.module, self.vmap, self.function, self.active = module, vmap, function, case.active
        self.count = len(case.draws[0])
        tensors = case.draws[0]
        results = self.of_active(tensors)(*self.tracked(tensors))
        self.kept = [i for i, result in enumerate(results) if result.requires_grad]
        self.weights = [[torch.randn_like(results[i]) for i in self.kept] for _ in range(BATCH)]
        self.tangents = [[torch.randn_like(tensors[i]) for i in self.active] for _ in range(BATCH)]

    def tracked(self, tensors):
        return [tensors[i].detach().requires_grad_() for i in self.active]

    def of_active(self, tensors, function=None):
        def call(*active):
            given = dict(zip(self.active, active, strict=True))
            return (function or self.function)(*[given.get(i, x) for i, x in enumerate(tensors)])

        return call

    def differentiable(self, *tensors):
        results = self.function(*tensors)
        return [results[i] for i in self.kept]

    def loss(self, *args):
        pairs = zip(self.differentiable(*args[: self.count]), args[self.count :], strict=True)
        return sum(torch.real(result * weight.conj()).sum() for result, weight in pairs)

    def plain_grad(self, *args):
        tracked = self.tracked(args)
        value = self.of_active(args, self.loss)(*tracked)
        return torch.autograd.grad(value, tracked, materialize_grads=True)

    def plain_jvp(self, *args):
        with forward_ad.dual_level():
            duals = map(forward_ad.make_dual, [args[i] for i in self.active], args[self.count :])
            results = self.of_active(args[: self.count], self.differentiable)(*duals)
            pairs = [forward_ad.unpack_dual(result) for result in results]
            return [torch.zeros_like(x) if t is None else t.clone() for x, t in pairs]

    def jvp(self, *args):
        primals = tuple(args[i] for i in self.active)
        function = self.of_active(args[: self.count], self.differentiable)
        return self.module.jvp(function, primals, args[self.count :])[1]

    def grad(self, *args):
        return self.module.grad(self.loss, tuple(self.active))(*args)

    def slopes(self, mapping):
        """The derivative of each example's loss along its tangents, by central differences."""

        def moved(tensors, weights, tangents, step):
            active = [tensors[i] + step * t for i, t in zip(self.active, tangents, strict=True)]
            return self.of_active(tensors + weights, self.loss)(*active)

        rows = zip(mapping.examples, self.weights, self.tangents, strict=True)
        rises = torch.stack([moved(*row, STEP) - moved(*row, -STEP) for row in rows])
        return rises.cpu() / (2 * STEP)

    def confirmed(self, own, vectors, *slopes):
        """The library's own loop, if its products with `vectors` are any of these slopes."""
        if isinstance(own, Exception):
            return None
        found = inner_products(own, vectors)
        return own if any(torch.allclose(found, x, rtol=1e-5, atol=1e-6) for x in slopes) else None

    def reverse(self, mapping):
        examples, dims, batch = mapping.extended(self.weights)
        expected = loop(self.plain_grad, examples)
        if isinstance(expected, Exception):
            return

        def appeal():
            return self.confirmed(loop(self.grad, examples), self.tangents, self.slopes(mapping))

        def of_batch(gradients):
            return gradients and [
                rows.sum(0) if dims[i] is None else rows.movedim(0, dims[i])
                for i, rows in zip(self.active, gradients, strict=True)
            ]

        total = self.module.grad(
            lambda *a: self.vmap(self.loss, dims)(*a).sum(), tuple(self.active)
        )
        yield "vmap(grad)", lambda: self.vmap(self.grad, dims)(*batch), expected, appeal
        yield "grad(vmap)", lambda: total(*batch), of_batch(expected), lambda: of_batch(appeal())

    def forward(self, mapping):
        examples, dims, batch = mapping.extended(self.tangents)
        expected = loop(self.plain_jvp, examples)
        if isinstance(expected, NotImplementedError):  # the library may have the missing formula
            expected = loop(self.jvp, examples)
        if isinstance(expected, Exception):
            return

        def appeal():
            # Reverse mode counts too: an embedding's padding row is a constant only by decree.
            gradients = loop(self.plain_grad, mapping.extended(self.weights)[0])
            slopes = [self.slopes(mapping)]
            if not isinstance(gradients, Exception):
                slopes.append(inner_products(gradients, self.tangents))
            return self.confirmed(loop(self.jvp, examples), self.weights, *slopes)

        yield "vmap(jvp)", lambda: self.vmap(self.jvp, dims)(*batch), expected, appeal


def checks(library, case: Case) -> Iterator[Check]:
    torch.manual_seed(0)
    written, draws = effects(case)
    function = writing_to_copies(case.function, written, returned=True)
    may_draw = draws or any(
        x.numel() == 0 for x in case.draws[0]
    )  # drawing nothing leaves no trace
    vmap = functools.partial(library.module.vmap, randomness="different" if may_draw else "error")
    dtypes = [x.dtype.to_real() for x in case.draws[0] if x.is_floating_point() or x.is_complex()]
    tolerance = max((TOLERANCES.get(dtype, 0) for dtype in dtypes), default=0)

    def check(name, work, expected, appeal=None):
        values = not draws and not case.uninitialised
        return Check(f"{case.name}, {name}", work, expected, values, tolerance, appeal)

    derivatives = None
    for mapping in mappings(case):
        expected = loop(function, mapping.examples)
        work = functools.partial(vmap(function, mapping.dims), *mapping.batch)
        yield check(f"vmap, {mapping.name}", work, expected)
        if not case.active or isinstance(expected, Exception):
            continue
        if derivatives is None:
            smooth = writing_to_copies(case.smooth, written, returned=False)
            try:
                derivatives = Derivatives(library.module, vmap, smooth, case)
            except RuntimeError:
                derivatives = False  # plain autograd refuses the sample
        if derivatives and derivatives.kept:
            for name, *rest in (
                *derivatives.reverse(mapping),
                *derivatives.forward(mapping),
            ):
                yield check(f"{name}, {mapping.name}", *rest)
    yield check("vmap(vmap), crossed", *nested(vmap, function, case))
