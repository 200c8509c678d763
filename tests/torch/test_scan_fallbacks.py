"""A step that `scan` cannot compile runs as the Python loop, with one warning that says why."""

import copy
import ctypes
import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from recurra import CannotRun
from recurra.torch import scan
from recurra.torch.scanning.draws import foreign_state
from scan_oracle import assert_same, check, loop, normal

pytestmark = pytest.mark.usefixtures("float64", "scan_on_numpy")


def hooked(h):
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return h


def with_new_data(h):
    h = h * 1
    h.data = h.data.round()
    return h


def through_an_alias(h):
    h = h * 1
    h.detach().add_(h.sin())
    return h


def by_a_view(h):
    h, k = h.clone(), h[0].argmax()
    h[:, k].mul_(2)
    return h


def by_a_stale_view(h):
    h, k = h.clone(), h[0].argmax()
    column = h[:, k]
    h += 1
    return h * column[:, None]


def module_with_hook(register):
    module = nn.Tanh()
    getattr(module, register)(lambda _, inputs, outputs: (inputs[0] * 2,))
    return module


SPARSE = torch.eye(2, dtype=torch.float64).to_sparse()
UNCOMPILED = {
    "reads a tensor's value": lambda h: h if h.sum() > 0 else -h,
    "reads a tensor's value into": lambda h: h * h.detach().max().item(),
    "calls tolist": lambda h: h * max(h[0].tolist()),
    "calls numpy": lambda h: h + torch.from_numpy(h.detach().numpy() ** 2),
    "reads a list of tensors": lambda h: h + torch.tensor([h[0, 0], h[0, 1], h[1, 0]]),
    "calls equal": lambda h: h + h.equal(h * 2),
    "calls digamma": lambda h: torch.digamma(h.abs() + 1),
    "calls index with a mask": lambda h: h + h[h > 0].sum(),
    "calls poisson": lambda h: torch.poisson(h.detach().abs()) + h,
    "computes in torch.bfloat16": lambda h: h.bfloat16().double(),
    "another dtype": lambda h: h + h.detach().view(torch.int64).sign(),
    "sparse": lambda h: SPARSE @ h,
    "registers a hook": hooked,
    "assigns to a tensor's data": with_new_data,
    "detached alias": through_an_alias,
    "changes a view that a tensor has indexed": by_a_view,
    "changes a view": by_a_stale_view,
    "has a backward hook": module_with_hook("register_full_backward_hook"),
    "a backward hook": module_with_hook("register_backward_hook"),
    "out of range": lambda h: h + (h.detach().long() + 2**60 + 1) % 2,
    "is out of range": lambda h: h + ((h > -9).to(torch.uint8) * 200 + 100),
}


@pytest.mark.parametrize("reason", UNCOMPILED)
def test_the_loop_takes_over(reason):
    def step(h, x):
        h = torch.tanh(UNCOMPILED[reason](h + x))
        return h, h

    h, xs = normal(2, 3), normal(4, 2, 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scan(step, h, xs)
        (warning,) = [w for w in caught if "scan" in str(w.message)]
        assert reason in str(warning.message) and warning.filename == __file__
        check(step, h, xs, backend="auto")
        with pytest.raises(CannotRun, match=reason):
            scan(step, h, xs, backend="cpu")


def test_the_warning_names_the_users_line():
    def step(h, x):
        return torch.digamma(h), x

    line = step.__code__.co_firstlineno + 1
    with pytest.warns(RuntimeWarning, match=f"calls digamma at .*test_scan_fallbacks.py:{line}$"):
        scan(step, torch.ones(2), torch.ones(3, 2))


def counting():
    count = itertools.count()
    return lambda h, x: (h * 0.5 + next(count), h)


def alternating():
    functions = itertools.cycle([torch.sin, torch.cos])
    return lambda h, x: (next(functions)(h + x), h)


def reading_a_table():
    rows = iter(torch.arange(12.0).view(4, 3))
    return lambda h, x: (h + next(rows), h)


def hiding_a_state():
    kept = [torch.zeros(2, 3)]

    def step(h, x):
        kept[0] = kept[0] + h * x
        return h + x, kept[0] * 2

    return step


def adding_to_a_buffer():
    total = torch.zeros(2, 3)
    return lambda h, x: (h + total.add_(x.detach()), h)


def keeping_statistics():
    norm = nn.BatchNorm1d(3)
    return lambda h, x: (norm(h + x), norm.running_mean.clone())


def seeding():
    def step(h, x):
        torch.manual_seed(5)
        return h * torch.rand(3) + x, h

    return step


@pytest.mark.parametrize(
    "make",
    [
        counting,
        alternating,
        reading_a_table,
        hiding_a_state,
        adding_to_a_buffer,
        keeping_statistics,
        seeding,
    ],
)
def test_a_side_effect_happens_once_a_step(make):
    h, xs = torch.zeros(2, 3), normal(4, 2, 3)
    with pytest.warns(RuntimeWarning, match="Python loop"):
        assert_same(lambda: scan(make(), h, xs), lambda: loop(make(), h, xs), xs)


@pytest.mark.parametrize("source", [random, np.random])
def test_teacher_forcing_by_pythons_random_numbers(source):
    h, xs, ratio = normal(2, 3), normal(12, 2, 3), 0

    def step(h, x):
        h = (h + (x if ratio and source.random() < ratio else h)).sin()
        return h, h

    def seeded(run, seed):
        source.seed(seed)
        return run(step, h, xs)

    check(step, h, xs)
    ratio = 1e-9  # every draw leads where the call log does
    with pytest.warns(RuntimeWarning, match="draws from `random`"):
        scan(step, h, xs)
    ratio = 0.5
    for seed in range(6):  # in some, the first two steps are alike
        with pytest.warns(RuntimeWarning, match="draws from `random`"):
            torch.testing.assert_close(seeded(scan, seed), seeded(loop, seed))


@pytest.mark.parametrize("draw", [random.random, lambda: random.gauss(0, 1), np.random.rand])
def test_every_foreign_draw_is_noticed(draw):
    for _ in range(700):  # past a whole round of the generator's words
        before = foreign_state()
        assert foreign_state() == before
        draw()
        assert foreign_state() != before


def test_a_parameter_for_each_step_though_all_are_equal():
    gains, h, xs = [nn.Parameter(torch.ones(3)) for _ in range(4)], normal(2, 3), normal(4, 2, 3)

    def make():
        each = iter(gains)
        return lambda h, x: (h * next(each).exp() + x, h)

    with pytest.warns(RuntimeWarning, match="changes from step to step"):
        assert_same(lambda: scan(make(), h, xs), lambda: loop(make(), h, xs), gains)


@pytest.mark.parametrize("read", [lambda rain: rain, lambda rain: 1 - rain])
def test_data_that_is_read_by_a_counter_though_it_begins_with_zeros(read):
    h, xs, rain = normal(2, 3), normal(4, 2, 3), torch.tensor([0.0, 0, 1, 2])

    def make():
        days = itertools.count()
        return lambda h, x: (h * x + read(rain[next(days)]), h)

    with pytest.warns(RuntimeWarning, match="changes from step to step"):
        assert_same(lambda: scan(make(), h, xs), lambda: loop(make(), h, xs), xs)


def test_an_input_of_no_features_is_not_taken_for_no_rows():
    with pytest.warns(RuntimeWarning, match="empty tensor"):
        scan(lambda h, x: (h + 1, torch.cat([h, x], 1)), torch.zeros(2, 3), torch.ones(4, 2, 0))


def test_memory_that_foreign_code_fills():
    def step(h, x):
        h, out = h + x, torch.empty(2)
        with torch._C.DisableTorchFunction():  # as in an extension module
            ctypes.memmove(out.data_ptr(), h.data_ptr(), 16)
        return h, out

    with pytest.warns(RuntimeWarning, match="none of PyTorch's operators"):
        assert scan(step, torch.zeros(2), torch.ones(3, 2))[1][:, 0].tolist() == [1, 2, 3]


def test_the_loop_gives_no_history_to_what_has_none():
    with pytest.warns(RuntimeWarning):
        h, ys = scan(lambda h, x: (h + h.numpy().sum(), x), torch.ones(2), torch.ones(3, 2))
        g, _ = scan(lambda h, x: (h.digamma(), x), torch.ones(2), torch.ones(3, 2))
    assert h.tolist() == [27, 27] and not (h.requires_grad or ys.requires_grad or g.requires_grad)


@pytest.mark.parametrize(
    ("step", "error"),
    [
        (lambda h, x: (h + torch.ones(3, 2)[x.long()], h), IndexError),
        (lambda h, x: (h + nn.functional.embedding(1 - x.long(), torch.ones(3, 2)), h), IndexError),
        (lambda h, x: (h + nn.functional.one_hot(x.long(), 2), h), RuntimeError),
        (lambda h, x: (h + (torch.eye(2) * (3 - x)).inverse()[0], h), torch.linalg.LinAlgError),
        (lambda h, x: (torch.distributions.Normal(h, 2 - x, True).rsample(), h), ValueError),
        (lambda h, x: (h + 7 // (3 - x.long()), h), RuntimeError),
    ],
)
def test_a_fault_at_a_late_step_is_pytorchs_own_error(step, error):
    xs = torch.tensor([0.0, 1.0, 1.0, 3.0])
    scan(step, torch.zeros(2), xs[:3], backend="cpu")
    with pytest.raises(error):
        scan(step, torch.zeros(2), xs)


def test_integers_beyond_float32_stay_exact():
    torch.set_default_dtype(torch.float32)
    with pytest.warns(RuntimeWarning, match="out of range"):
        last, _ = scan(lambda n, _: (3 * n + 1, None), torch.tensor(0), steps=30)
    assert last.item() == (3**30 - 1) // 2


def test_rows_that_mix_with_lengths():
    xs = torch.ones(3, 2)
    with pytest.warns(RuntimeWarning, match="mixes the rows"):
        h, ys = scan(lambda h, x: (h.sum() + x, h), torch.zeros(2), xs, lengths=[3, 1])
    assert h.tolist() == [5, 1] and ys.tolist() == [[0, 0], [1, 0], [3, 0]]


@pytest.mark.parametrize("mixing", [lambda x: x, lambda x: x @ torch.eye(2)])
def test_a_shared_x_that_is_as_wide_as_the_batch_is_not_taken_for_rows(mixing):
    xs = torch.tensor([[1.0, 2], [10, 20], [100, 200]])
    options = {"lengths": [3, 1], "backend": "cpu"}
    h, _ = scan(lambda h, x: (h + mixing(x), h), torch.zeros(2, 2), xs, **options)
    assert h.tolist() == [[111, 222], [1, 2]]


def test_another_device():
    cell = copy.deepcopy(nn.GRUCell(3, 3)).to("meta")
    h, xs = torch.zeros(2, 3, device="meta"), torch.zeros(4, 2, 3, device="meta")
    with pytest.warns(RuntimeWarning, match="device meta"):
        assert scan(lambda h, x: (cell(x, h), h), h, xs)[1].shape == (4, 2, 3)
