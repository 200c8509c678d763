"""Users' subclasses of torch.nn's layers and cells: which are accelerated, and which are left."""

import abc
import copy
import pickle

import pytest
import torch
from torch import nn

from recurra.torch import accelerate, explain, restore
from torch_models import WIDTH, assert_close, assert_same_training, random


class Doubled(nn.GRU):
    def forward(self, input):
        return 2 * super().forward(input)[0]


class Abstract(abc.ABC, nn.RNNBase):
    @abc.abstractmethod
    def scale(self): ...

    def forward(self, x, hx=None, lengths=None):
        return self.scale() * super().forward(x, hx=hx)[0]


class Diamond(Abstract, nn.LSTM):
    def scale(self):
        return 3


class Shift:
    def forward(self, x):
        return super().forward(input=x + 1)


class Mixed(Shift, nn.RNN):
    pass


class Shadowed(nn.LSTM, Shift):
    pass


class Twice(Shift, Doubled):
    pass


class ByName(Doubled):
    def forward(self, x):
        return Doubled.forward(self, x) - 1


class Helped(nn.GRU):
    def forward(self, x):
        return self.run(x)

    def run(self, x):
        return [super(Helped, self).forward(each) for each in (x,)][0]  # noqa: RUF015


class Decorated(nn.LSTM):
    @torch.enable_grad()
    def forward(self, x):
        return super().forward(x)


class Cell(nn.LSTMCell):
    def forward(self, x):
        return super().forward(x[0])[1]


@pytest.mark.parametrize(
    "kind", [Doubled, Diamond, Mixed, Shadowed, Twice, ByName, Helped, Decorated, Cell]
)
def test_a_forward_that_calls_super(kind, caplog):
    stock, x = kind(WIDTH, WIDTH).double(), random(5, 3, WIDTH)
    ours = accelerate(copy.deepcopy(stock), backend="cpu")
    assert not caplog.messages
    for twin in ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert isinstance(twin, kind)
        assert [call.backend for call in explain(twin, x)] == ["cpu"]
        assert_same_training(twin, stock, x)
        assert type(restore(twin)) is kind and vars(twin).keys() == vars(stock).keys()


@pytest.mark.parametrize("kind", [Diamond, Cell])
def test_fx_refuses_it_as_it_does_stock(kind):
    model = nn.Sequential(kind(3, 4))
    for each in copy.deepcopy(model), accelerate(model):
        with pytest.raises(torch.fx.proxy.TraceError):
            torch.fx.symbolic_trace(each)


class Direct(nn.LSTM):
    def forward(self, x):
        return nn.LSTM.forward(self, x)


class AboveDirect(Shift, Direct):
    def forward(self, x):
        return Direct.forward(self, x)


class Bypass(Doubled):
    def forward(self, x):
        return nn.GRU.forward(self, x)


class Operator(nn.GRU):
    def forward(self, x):
        h = x.new_zeros(1, x.shape[1], self.hidden_size)
        return torch._VF.gru(x, h, self._flat_weights, True, 1, 0.0, False, False, False)


class DirectCell(nn.GRUCell):
    def forward(self, x):
        return nn.GRUCell.forward(self, x[0])


class Negated(nn.GRU):
    def permute_hidden(self, hx, permutation):
        return -hx


class OwnDropout(Doubled):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.recurrent_dropout = 0.5


class Final(nn.GRU):
    def __init_subclass__(cls):
        raise TypeError("it is final")


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        *[
            (kind, "its forward does not call super().forward")
            for kind in (Direct, AboveDirect, Bypass, Operator, DirectCell)
        ],
        (Negated, "it has its own permute_hidden"),
        (OwnDropout, "its recurrent_dropout would be taken for Recurra's"),
        (Final, "its class cannot be derived from (it is final)"),
    ],
)
def test_what_is_left_keeps_its_results(kind, reason, caplog):
    layer, x = kind(WIDTH, WIDTH).double(), random(5, 3, WIDTH)
    before = layer(x)
    assert type(accelerate(layer)) is kind
    assert_close(layer(x), before)
    [message] = caplog.messages
    assert f"left the model ({kind.__name__}), as {reason}" in message and "enable()" in message


@pytest.mark.parametrize(
    "method",
    [
        "forward",
        "permute_hidden",
        "check_input",
        "check_forward_args",
        "check_hidden_size",
        "get_expected_hidden_size",
        "get_expected_cell_size",
    ],
)
def test_a_method_on_the_instance_is_left(method, caplog):
    layer = nn.LSTM(3, 4)
    setattr(layer, method, lambda *_: None)
    assert type(accelerate(layer)) is nn.LSTM
    assert method in caplog.text
