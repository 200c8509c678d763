"""What `scan` does with a newcomer's mistakes, and how it tells what ran."""

import collections
import functools

import pytest
import torch
from torch import nn

from recurra import CannotRun
from recurra.torch import explain, scan
from scan_oracle import loop, normal

pytestmark = pytest.mark.usefixtures("float64", "scan_on_numpy")
HISTORY = []


def leaky(h, x):
    h = (0.5 * h + x).tanh()
    return h, h


def into(history, h, x):
    h = leaky(h, x)[0]
    history.append(h)
    return h, None


def into_a_global(h, x):
    h = leaky(h, x)[0]
    HISTORY.append(h)
    return h, None


class Collector(nn.Module):
    def __init__(self, history):
        super().__init__()
        self.history = history

    def forward(self, h, x):
        return into(self.history, h, x)


def into_a_dict(history):
    logs = {"h": history}
    return lambda h, x: into(logs["h"], h, x)


@pytest.mark.parametrize(
    ("name", "kind", "step_for"),
    [
        ("history", list, lambda history: lambda h, x: into(history, h, x)),
        ("history", collections.deque, lambda history: lambda h, x: into(history, h, x)),
        ("HISTORY", lambda: HISTORY, lambda _: into_a_global),
        ("args[0]", list, lambda history: functools.partial(into, history)),
        ("self.history", list, Collector),
        ("self.history", list, lambda history: Collector(history).forward),
        ("logs['h']", list, into_a_dict),
    ],
)
def test_a_list_that_is_appended_to_gets_every_step(name, kind, step_for):
    history, h, xs = kind(), normal(2, 3), normal(5, 2, 3).requires_grad_()
    step, expected = step_for(history), loop(leaky, h, xs)[1]
    (gradient,) = torch.autograd.grad(expected.sum(), xs)
    scan(leaky, h, xs)  # the same operators are known already
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="adds a tensor to the list") as caught:
            scan(step, h, xs)
        assert f"`{name}`" in str(caught[0].message)
        found = torch.stack([*history])
        history.clear()
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(torch.autograd.grad(found.sum(), xs)[0], gradient)
    with pytest.raises(CannotRun, match="return it in y"):
        scan(step, h, xs, backend="cpu")
    history.clear()


def test_a_list_that_is_read_or_caches_a_constant_is_compiled():
    gains, cache, h, xs = [normal(3)], [], normal(2, 3), normal(5, 2, 3)

    def step(h, x):
        if not cache:
            cache.append(gains[0])
        return leaky(h, x * cache[0])

    torch.testing.assert_close(scan(step, h, xs, backend="cpu"), loop(step, h, xs))


@pytest.mark.parametrize("backend", ["auto", "loop"])
@pytest.mark.parametrize(
    ("step", "init", "xs", "words"),
    [
        (leaky, (4, 3), (4, 9, 3), r"x of shape \(9, 3\), from 4 steps along dim=0"),
        (lambda h, x: (h.sum(1), h), (4, 3), (9, 4, 3), r"`carry, y = step\(carry, x\)`"),
        (leaky, 0.0, (9, 4, 3), "init is not broadcast"),
        (leaky, None, (9, 4, 3), "init is not broadcast"),
        (leaky, (4, 3), [(4, 3)] * 9, r"x\[5\] of shape \(3,\), \.\.\., .*\n.*torch.stack\(xs\)"),
    ],
)
def test_an_error_says_how_the_step_was_called(step, init, xs, words, backend):
    init = torch.zeros(init) if isinstance(init, tuple) else init
    xs = torch.zeros(xs) if isinstance(xs, tuple) else [*map(torch.zeros, xs)]
    with pytest.raises((RuntimeError, TypeError), match=words):
        scan(step, init, xs, backend=backend)


def test_explain_has_an_entry_for_each_call():
    h, xs = normal(2, 3), normal(5, 2, 3)

    def model():
        scan(leaky, h, xs)
        scan(leaky, h, xs)
        scan(leaky, h, xs, backend="loop")
        scan(lambda h, x: leaky(h, x if x.sum() > 0 else -x), h, xs)
        scan(lambda h, x: scan(leaky, h, x.expand(2, 2, 3)), h, xs)

    with pytest.warns(RuntimeWarning, match="reads a tensor's value"):
        entries = explain(model)
    assert [entry.backend for entry in entries] == ["cpu", "cpu", "loop", "loop", "cpu"]
    assert "reads a tensor's value" in entries[3].backend_reason


def test_a_collected_tensor_has_no_history_that_the_loops_would_lack():
    history, h, xs = [], normal(2, 3).detach(), normal(5, 2, 3).detach()
    with pytest.warns(RuntimeWarning, match="adds a tensor to the list"):
        scan(functools.partial(into, history), h, xs)
    assert [tensor.requires_grad for tensor in history] == [False] * 5


def test_a_python_float_keeps_its_digits_beside_float64():
    torch.set_default_dtype(torch.float32)  # the fixture puts it back
    xs = torch.zeros(3, dtype=torch.float64)
    total, _ = scan(lambda total, x: (total + x, None), 0.1, xs, backend="cpu")
    assert total.item() == 0.1


def test_a_numpy_array_gets_advice():
    with pytest.raises(TypeError, match=r"xs must be a tensor.*ndarray \(use torch.as_tensor\)"):
        scan(leaky, normal(3), normal(5, 3).detach().numpy())


def test_an_operator_that_refuses_gradients_runs_as_the_loop():
    def step(h, x):
        return h + torch.geqrf(x)[1], h

    h, xs = torch.zeros(3, dtype=torch.cdouble), torch.randn(4, 3, 3, dtype=torch.cdouble)
    with pytest.warns(RuntimeWarning, match="cannot be differentiated"):
        torch.testing.assert_close(scan(step, h, xs), loop(step, h, xs))
    with pytest.raises(RuntimeError, match="size of tensor a") as own:
        scan(step, h[:2], xs, backend="cpu")
    assert not isinstance(own.value, CannotRun)
