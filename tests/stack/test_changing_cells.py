"""A Spec keeps the maths that its cell had when it was made, whatever the cell does later."""

import copy
import dataclasses
import gc
import io
import pickle
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

import recurra
import recurra.torch
from recurra import Net, Spec, State, TraceError, cells
from recurra.backends.dispatch import vendor

X = np.ones((3, 1, 2), np.float32)
LEAK = 0.0


def expected(leak, layers=2):
    y = X
    for _ in range(layers):
        y = np.stack([sum(leak**k * y[t - k] for k in range(t + 1)) for t in range(len(y))])
    return y


@recurra.cell
def reads_a_global(p, x, h):
    return LEAK * h + x


class Attribute(recurra.Cell):
    leak = 0.0

    def step(self, p, x, h):
        return self.leak * h + x


class Subclass(cells.GRU):
    """Inherits an `==` and a hash that know nothing of `leak`."""

    step = Attribute.step


@dataclasses.dataclass
class Unhashable(Attribute):
    table: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(2))


class Hostile(Attribute):
    def __eq__(self, other):
        raise AssertionError("the cell was compared")

    __hash__ = __ne__ = __eq__


@pytest.fixture(params=[None, Attribute, Subclass, Unhashable, Hostile])
def leaky(request, monkeypatch):
    """Sets the leak of one and the same cell, and returns that cell."""
    cell = request.param() if request.param else reads_a_global

    def with_leak(leak):
        vars(cell)["leak"] = leak
        monkeypatch.setitem(globals(), "LEAK", leak)
        return cell

    return with_leak


def output(spec):
    return Net(spec, {}, backend="reference")(X)[0]


def test_a_spec_keeps_its_maths_on_every_route(leaky, tmp_path):
    spec = Spec(leaky(0.5), 2, 2, 2)
    net, early = Net(spec, {}, backend="reference"), pickle.dumps(spec)
    later = Spec(leaky(0.25), 2, 2, 2)
    np.testing.assert_array_equal(output(later), expected(0.25))
    net.save(tmp_path / "net")
    same = [spec, copy.copy(spec), copy.deepcopy(spec), replace(spec), pickle.loads(early)]
    same += [pickle.loads(pickle.dumps(spec)), pickle.loads(pickle.dumps(net)).spec]
    assert {*same} == {spec} and later != spec
    for one in [*same, replace(spec, fill=1.0), recurra.load(tmp_path / "net").spec]:
        np.testing.assert_array_equal(output(one), expected(0.5))
    np.testing.assert_array_equal(output(replace(spec, num_layers=3)), expected(0.5, 3))
    for one, leak in (spec, 0.5), (later, 0.25):
        y, _, _ = recurra.train.forward(one, {}, X, backend="reference")
        np.testing.assert_array_equal(y, expected(leak))


def test_a_pytorch_layer_keeps_its_maths(leaky):
    layer = recurra.torch.Recurrent(leaky(0.5), 2, 2, 2, backend="reference")
    later = recurra.torch.Recurrent(leaky(0.25), 2, 2, 2, backend="reference")
    torch.save(layer, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for one, leak in (layer, 0.5), (copy.deepcopy(layer), 0.5), (loaded, 0.5), (later, 0.25):
        np.testing.assert_array_equal(one(torch.from_numpy(X))[0], expected(leak))
        np.testing.assert_array_equal(output(one.spec), expected(leak))


def test_the_first_layer_of_a_sweep_can_be_saved_and_copied():
    layers = []
    for leak in 0.5, 0.25:
        cell = recurra.cell(lambda p, x, h: leak * h + x)  # noqa: B023
        layers.append(recurra.torch.Recurrent(cell, 2, 2, 2, backend="reference"))
    copies = [copy.copy(layers[0]), copy.deepcopy(layers[0])]
    assert all(one.spec.cell is layers[0].spec.cell for one in copies)
    for one in *copies, pickle.loads(pickle.dumps(layers[0])):
        np.testing.assert_array_equal(one(torch.from_numpy(X))[0], expected(0.5))
        np.testing.assert_array_equal(output(one.spec), expected(0.5))


@pytest.mark.filterwarnings("error")
def test_replace_traces_a_cell_that_it_is_given(leaky):
    spec = Spec(leaky(0.5), 2, 2, 2)
    for leak in 0.25, 0.75:
        np.testing.assert_array_equal(output(replace(spec, cell=leaky(leak))), expected(leak))
        assert replace(spec, input_size=3, hidden_size=3, cell=spec.cell) == Spec(
            spec.cell, 3, 3, 2
        )
        np.testing.assert_array_equal(output(replace(spec, fill=1.0)), expected(0.5))


def test_replace_keeps_the_direction_that_it_is_not_given():
    first, second = Attribute(), Attribute()
    first.leak = 0.5
    spec = Spec(first, 2, 2, direction="bidirectional", reverse_cell=second)
    first.leak = second.leak = 0.25
    y = output(replace(spec, reverse_cell=second))
    np.testing.assert_array_equal(y, np.dstack([expected(0.5, 1), expected(0.25, 1)[::-1]]))


def test_other_sizes_take_a_changed_cell_as_it_is_now_with_a_warning(leaky):
    spec = Spec(leaky(0.5), 2, 2)
    assert replace(spec, input_size=3, hidden_size=3) == Spec(leaky(0.5), 3, 3)
    leaky(0.25)
    with pytest.warns(UserWarning, match="has changed since") as caught:
        assert replace(spec, input_size=3, hidden_size=3) == Spec(spec.cell, 3, 3)
    assert caught[0].filename == __file__


def test_a_deeper_spec_never_mixes_a_cells_old_and_new_maths():
    class Dense(Attribute):
        def step(self, p, x, h):
            return self.leak * h + p.linear("ih", x)

    spec = Spec(cell := Dense(), 2, 3)
    cell.leak = 0.5
    with pytest.warns(UserWarning, match="has changed since"):
        assert replace(spec, num_layers=2) == Spec(cell, 2, 3, 2)


def test_directions_that_compare_equal_keep_their_own_maths():
    first, second = Subclass(), Subclass()
    first.leak, second.leak = 0.5, 0.25
    y = output(Spec(first, 2, 2, direction="bidirectional", reverse_cell=second))
    np.testing.assert_array_equal(y, np.dstack([expected(0.5, 1), expected(0.25, 1)[::-1]]))


def test_states_and_inputs_are_kept_too():
    class Declaring(Attribute):
        states, inputs, leak = (State("h", initial=4),), {}, 0.5

    spec = Spec(Declaring(), 2, 2)
    Declaring.states = State("a"), State("b")
    Declaring.inputs["more"] = 1
    net = Net(spec, {}, backend="reference")
    assert net(X)[0][0, 0, 0] == net.stream(1).step(X)[0, 0, 0] == 3


class Doubled(cells.Activation):
    def __call__(self, x):
        return 2 * super().__call__(x)


class EqualToAll(cells.RNN):
    def __eq__(self, other):
        return True

    def step(self, p, x, h):
        return 2 * super().step(p, x, h)


def patched():
    cell = cells.RNN()
    vars(cell)["step"] = lambda p, x, h: 2 * cells.RNN().step(p, x, h)
    return cell


@pytest.mark.parametrize("cell", [cells.RNN(Doubled("tanh")), EqualToAll(), patched()])
def test_a_lookalike_is_never_taken_for_a_shipped_cell(cell, tmp_path):
    spec = Spec(cell, 2, 2)
    weights = recurra.train.initial_weights(spec, seed=0)
    net = Net(spec, weights, backend="reference")
    net.save(tmp_path / "net")
    first = 2 * np.tanh(
        weights["weight_ih_l0"].sum(1) + weights["bias_ih_l0"] + weights["bias_hh_l0"]
    )
    for one in net, recurra.load(tmp_path / "net", backend="reference"):
        np.testing.assert_allclose(one(X)[0][0, 0], first, rtol=1e-5)
    assert vendor.mode(spec) is None
    with pytest.raises(ValueError, match="cannot keep this net's maths"):
        pytest.importorskip("recurra.onnx").save(net, tmp_path / "net.onnx")


@pytest.mark.parametrize(
    ("members", "error", "advice"),
    [
        ({}, TraceError, "has no method step"),
        ({"states": ("h",)}, TypeError, r"such as \(recurra.State"),
        ({"inputs": ["a"]}, TypeError, "must map names to widths"),
        ({"inputs": {"a": 0}}, ValueError, "must be between 1"),
    ],
)
def test_a_class_that_cannot_be_used_gets_advice(members, error, advice):
    with pytest.raises(error, match=advice):
        Spec(type("Odd", (recurra.Cell,), members)(), 2, 2)


def test_a_cell_goes_when_its_specs_go():
    spec = replace(Spec(Attribute(), 2, 2), dtype="float64")
    cell = weakref.ref(spec.cell)
    del spec
    gc.collect()
    assert cell() is None
