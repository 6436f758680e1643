"""Turns the entries of PyTorch's OpInfo and ModuleInfo databases into functions of tensors."""

import dataclasses
import functools
import random
import sys
from collections.abc import Iterator

import numpy
import torch
from case import BATCH, Case
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree as pytree

DTYPES = (torch.float64, torch.float32, torch.int64, torch.complex128)
DIFFERENTIATED = (torch.float64, torch.complex128)


def let_random_ops_draw():
    """The database reseeds around random ops, which would hide that they draw."""
    for module in list(sys.modules.values()):
        if module.__name__.startswith("torch.testing") and "wrapper_set_seed" in vars(module):
            module.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


def seed(draw):
    """Only torch's generator, which fills the tensors, differs between examples."""
    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(draw)


def tensors_in(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if torch.is_tensor(leaf)]


def with_tensors(tree):
    """The function that gives `tree` with other tensors in it."""
    leaves, spec = pytree.tree_flatten(tree, is_leaf=lambda node: not tensors_in(node))

    def rebuild(tensors):
        given = iter(tensors)
        return spec.unflatten([next(given) if torch.is_tensor(x) else x for x in leaves])

    return rebuild


def as_tensor(leaf):
    if not torch.is_tensor(leaf):
        return torch.tensor(leaf)
    return leaf if leaf.layout is torch.strided else leaf.to_dense()


def as_tensors(result):
    return [as_tensor(leaf) for leaf in pytree.tree_leaves(result) if leaf is not None]


def examples_from(trees):
    """The tensors of each draw of a sample. Where the database gives fixed values, or another
    shape, the first draw's are used, scaled so that the examples still differ."""
    first, *others = ([tensor.detach() for tensor in tensors_in(tree)] for tree in trees)
    if not first or any(tensor.layout is not torch.strided for tensor in first):
        return None

    def outline(tensors):
        return [(tensor.shape, tensor.dtype) for tensor in tensors]

    def distinct(tensor, model, draw):
        inexact = tensor.is_floating_point() or tensor.is_complex()
        return tensor * (1 - draw / 16) if inexact and torch.equal(tensor, model) else tensor

    draws = [first]
    for draw, tensors in enumerate(others, 1):
        tensors = tensors if outline(tensors) == outline(first) else first
        draws.append([distinct(t, model, draw) for t, model in zip(tensors, first, strict=True)])
    return draws


def chosen_samples(generate, limit):
    """Yields (index, the sample in each draw), for at most `limit` evenly spread samples."""
    draws = []
    for draw in range(BATCH):
        seed(draw)
        draws.append(list(generate()))
    count = min(map(len, draws))
    taken = min(limit or count, count)
    for step in range(taken):
        index = (2 * step + 1) * count // (2 * taken)
        yield index, [samples[index] for samples in draws]


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def op_case(info, name, samples):
    trees = [(sample.input, sample.args, sample.kwargs) for sample in samples]
    draws, rebuild = examples_from(trees), with_tensors(trees[0])
    if not draws:
        return None

    def call(tensors):
        first, args, kwargs = rebuild(tensors)
        return info.op(first, *args, **kwargs)

    return Case(
        name,
        lambda *tensors: as_tensors(call(tensors)),
        draws,
        arguments=[[i] for i in range(len(draws[0]))],
        active=[i for i, tensor in enumerate(tensors_in(trees[0])) if tensor.requires_grad],
        smooth=lambda *tensors: as_tensors(samples[0].output_process_fn_grad(call(tensors))),
        uninitialised="empty" in info.name,
    )


def with_cpu_scalars(case):
    """The case with a 0-dim CPU tensor for one of its first tensors, where the op takes that."""
    for i in range(min(len(case.arguments), 3) if case and len(case.arguments) > 1 else 0):
        if case.draws[0][i].numel() == 0:
            continue
        draws = [[*draw[:i], draw[i].flatten()[0].cpu(), *draw[i + 1 :]] for draw in case.draws]
        try:
            case.function(*[tensor.clone() for tensor in draws[0]])
        except Exception:
            continue
        yield dataclasses.replace(case, name=f"{case.name}, CPU scalar {i}", draws=draws)


def op_cases(info, limit, device) -> Iterator[Case | None]:
    if info.name.startswith("sparse."):  # no sample of these can be mapped
        return
    for dtype in DTYPES:
        if dtype not in info.supported_dtypes("cpu") or dtype not in info.supported_dtypes(device):
            continue
        tracked = dtype in DIFFERENTIATED and dtype in info.supported_backward_dtypes("cpu")

        def generate(dtype=dtype, tracked=tracked):
            return info.sample_inputs_func(info, device, dtype, tracked)

        for index, samples in chosen_samples(generate, limit):
            case = op_case(info, f"{dtype_name(dtype)} #{index}", samples)
            yield case
            yield from with_cpu_scalars(case) if device != "cpu" else ()


def module_case(info, name, samples, dtype, training, device):
    trees, modules = [], []
    for draw, sample in enumerate(samples):
        seed(draw)
        made, given = sample.constructor_input, sample.forward_input
        if given is None:
            return None
        module = info.module_cls(*made.args, **made.kwargs).train(training)
        module._apply(lambda t: t.to(device, dtype if t.is_floating_point() else t.dtype))
        if info.is_lazy:
            module(*given.args, **given.kwargs)
        state = dict(module.named_parameters()) | dict(module.named_buffers())
        trees.append((state, given.args, given.kwargs))
        modules.append(module)
    draws, rebuild = examples_from(trees), with_tensors(trees[0])
    if not draws:
        return None

    def function(*tensors):
        state, args, kwargs = rebuild(tensors)
        return as_tensors(torch.func.functional_call(modules[0], state, tuple(args), kwargs))

    held = len(trees[0][0])
    inputs = [[i] for i in range(held, len(draws[0]))]
    tracked = [i for i, tensor in enumerate(tensors_in(trees[0])) if tensor.requires_grad]
    return Case(
        name,
        function,
        draws,
        arguments=[list(range(held)), *inputs] if held else inputs,
        active=tracked if dtype in DIFFERENTIATED else [],
        smooth=function,
        misreads_strides=info.name == "nn.CTCLoss",  # those of concatenated targets
    )


def module_cases(info, limit, device) -> Iterator[Case | None]:
    for dtype in DTYPES:
        if dtype not in info.supported_dtypes("cpu"):
            continue
        for training in (True, False) if info.train_and_eval_differ else (True,):

            def generate(dtype=dtype, training=training):
                return info.module_inputs_func(
                    info, device=device, dtype=dtype, requires_grad=True, training=training
                )

            for index, samples in chosen_samples(generate, limit):
                name = f"{dtype_name(dtype)} #{index}{'' if training else ' eval'}"
                yield module_case(info, name, samples, dtype, training, device)


def entries(device, generator_state):
    """For each entry's name, a function of the limit on samples that gives its cases."""
    let_random_ops_draw()
    found = {info.full_name: (op_cases, info) for info in op_db}
    found |= {info.name: (module_cases, info) for info in module_db}

    def on_device(cases, info, limit):
        for case in filter(None, cases(info, limit, device)):
            yield dataclasses.replace(case, generator_state=generator_state)

    return {name: functools.partial(on_device, *entry) for name, entry in found.items()}
