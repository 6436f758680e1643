"""Replays that write to parts of the caller's tensors, and plans with many steps."""

import random

import batchlift as bl
import pytest
import torch
from torch.testing import assert_close

ROWS, COLUMNS = 1024, 256


def spread(i):
    return i[:, None].expand(-1, COLUMNS)


# Each takes a large tensor, two distinct row numbers, and two rows.
WRITES = [
    lambda x, i, rows: x[3].copy_(rows[0]),
    lambda x, i, rows: x[2:4].add_(rows),
    lambda x, i, rows: x[3, 5:9].fill_(7),
    lambda x, i, rows: x[:2, :].copy_(x[4:6]),
    lambda x, i, rows: x.diagonal().copy_(rows[1]),
    lambda x, i, rows: x.index_put_((i,), rows),
    lambda x, i, rows: x.index_put_((i, i), rows[0, 0], accumulate=True),
    lambda x, i, rows: x.index_copy_(0, i, rows),
    lambda x, i, rows: x.index_add_(0, i, rows, alpha=2),
    lambda x, i, rows: x.scatter_(0, spread(i), rows),
    lambda x, i, rows: x.scatter_(0, spread(i), 4.0),
    lambda x, i, rows: x.scatter_add_(0, spread(i), rows),
]
OTHERS = [
    lambda x, i, rows: x[1:].index_copy_(0, i, rows),
    lambda x, i, rows: rows.mul_(x[3]),
    lambda x, i, rows: i.add_(1),
    lambda x, i, rows: x.neg_(),
    lambda x, i, rows: x.t()[2].zero_(),
    lambda x, i, rows: x.index_put_((x[:, 0] > 2,), rows[0]),
]


def check_replays(f, dtype=torch.float32):
    compiled = bl.compile(f)
    for _ in range(2):
        args = torch.randn(ROWS, COLUMNS).to(dtype), torch.randperm(8)[:2]
        args = *args, torch.randn(2, COLUMNS).to(dtype)
        copies = [x.clone() for x in args]
        assert_close((compiled(*args), args), (f(*copies), copies))
        assert args[0]._version > 0 or copies[0]._version == 0
    return compiled.plan(*args)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_small_write_copies_nothing_else(write, dtype):
    plan = check_replays(write, dtype)
    assert "overwrites" not in plan
    assert int(plan.split()[2]) < 64 * COLUMNS, plan  # the bytes of temporaries


@pytest.mark.parametrize("seed", range(25))
def test_any_series_of_writes_is_replayed(seed):
    series = random.Random(seed).choices(WRITES + OTHERS, k=4)

    def f(x, i, rows):
        before = x[3] * 1
        for write in series:
            write(x, i, rows)
        return before, x[2:5] * 1 if seed % 2 else x

    assert " steps," in check_replays(f)


def test_indexed_writes_to_a_temporary_spare_what_is_still_needed():
    def f(x, i, rows):
        y, earlier = x.index_put((i,), rows), []
        for step in range(6):
            y = y.index_add(0, i + step, y[:2] if step == 4 else rows)
            earlier += [y] * (step == 2)
        return y, earlier[0] * 2

    check_replays(f)


def test_a_bad_index_leaves_what_the_function_itself_would():
    def f(a, b, c, i):
        a[0] += 1
        b.index_add_(0, i, torch.ones(2, COLUMNS))
        c[0] += 1

    compiled, tensors = bl.compile(f), [torch.zeros(ROWS, COLUMNS) for _ in range(3)]
    compiled(*tensors, torch.tensor([0, 1]))
    copies = [x.clone() for x in tensors]
    for function, args in (compiled, tensors), (f, copies):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            function(*args, torch.tensor([0, ROWS]))
    assert_close(tensors, copies)


def test_many_temporaries_of_many_sizes_do_not_overlap():
    def f(x):
        choose, live, total = random.Random(0), [], 0
        for step in range(600):
            live.append((x[: choose.randrange(1, len(x))] + step).tanh())
            if choose.random() < 0.4:
                spent = live.pop(choose.randrange(len(live)))
                total = total + spent.amax() * spent.amin()
        return total, torch.cat(live) * torch.cat(live[::-1])

    compiled = bl.compile(f)
    for _ in range(2):
        x = torch.randn(200) * 300 - 300
        assert_close(compiled(x), f(x), rtol=1e-4, atol=1e-4)
