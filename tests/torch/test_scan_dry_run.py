"""A known step gets only a dry run. Whatever has changed must still be seen."""

import gc
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import recurra.torch
from recurra.torch.scanning import call
from scan_oracle import check, normal

pytestmark = pytest.mark.usefixtures("float64", "scan_on_numpy")


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def make_step(own):
    def step(h, x):
        with torch.set_grad_enabled(own.learns and torch.is_grad_enabled()):
            gate = own.gate(h @ own.a) * (h @ own.b)
        h = own.wrap(own.dropout(own.linear(h[:, own.order]))) * own.scale.exp() + gate
        h = torch.where(own.mask, h, own.fill) + x[torch.arange(3), own.picked][:, None]
        return h.tanh(), h * own.rate

    return step


def settings():
    a = normal(4, 4)
    return SimpleNamespace(
        a=a,
        b=a,
        linear=nn.Linear(4, 4),
        scale=normal(4),
        gate=torch.sigmoid,
        wrap=lambda h: h,
        dropout=nn.Dropout(0.5),
        order=torch.tensor([3, 1, 0, 2]),
        picked=torch.tensor([0, 1, 1]),
        mask=torch.rand(3, 4) < 0.7,
        fill=0.0,
        rate=0.5,
        learns=True,
    )


CHANGES = {
    "a number": lambda own: setattr(own, "rate", 2),
    "a number that becomes a tensor inside": lambda own: setattr(own, "fill", 0.25),
    "a function": lambda own: setattr(own, "gate", torch.tanh),
    "a weight, in place": lambda own: own.linear.weight.data.mul_(2),
    "a module": lambda own: setattr(own, "linear", nn.Linear(4, 4)),
    "a tensor that was used twice": lambda own: setattr(own, "b", normal(4, 4)),
    "a layout": lambda own: setattr(own, "b", normal(4, 4).t()),
    "a shape": lambda own: setattr(own, "scale", normal(3, 1)),
    "a frozen weight": lambda own: own.linear.weight.requires_grad_(False),
    "an index, in place": lambda own: own.order.copy_(torch.tensor([0, 1, 2, 3])),
    "a mask": lambda own: setattr(own, "mask", ~own.mask),
    "eval": lambda own: own.dropout.eval(),
    "a rate": lambda own: setattr(own.dropout, "p", 0.2),
    "no_grad": lambda own: setattr(own, "learns", False),
    "a gradient of its own": lambda own: setattr(own, "wrap", Reversed.apply),
    "a hook": lambda own: own.linear.register_forward_hook(lambda _, __, y: -y),
}


def checked(step, own):
    parameters = {id(t): t for t in (own.a, own.b, own.scale, *own.linear.parameters())}
    check(step, normal(3, 4), normal(5, 3, 2), parameters.values())


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_at_once(change):
    step = make_step(own := settings())
    checked(step, own)
    with mock.patch.object(call, "Trial", side_effect=AssertionError("it was recorded again")):
        checked(step, own)
    CHANGES[change](own)
    checked(step, own)


def test_a_call_log_keeps_none_of_the_callers_tensors():
    own, init = settings(), normal(3, 4) * 2
    for _ in range(3):
        recurra.torch.scan(make_step(own), init, normal(5, 3, 2), backend="cpu")
    references = [weakref.ref(tensor) for tensor in (own.a, own.linear.weight, own.mask, init)]
    del own, init
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_a_few_steps_with_a_large_matrix_go_to_the_loop_and_say_so(caplog):
    weight = normal(600, 600, scale=0.04)

    def step(h, x):
        return torch.tanh(h @ weight + x), h.sum(-1)

    with caplog.at_level("INFO", "recurra"), mock.patch.object(call, "run_plan") as compiled:
        check(step, normal(1, 600), normal(3, 1, 600), [weight], backend="auto")
    assert not compiled.called
    assert "the Python loop is faster, as the step has 360,000 weights" in caplog.text


def test_a_tensor_that_is_read_from_a_list_is_read_at_every_call():
    h, xs = normal(2, 3), normal(4, 2, 3)
    for dt in map(torch.tensor, [0.2, 0.5]):
        check(lambda h, x, dt=dt: (x + h * h.new_tensor([dt, 1, 2]), h), h, xs)
