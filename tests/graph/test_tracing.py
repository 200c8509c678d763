"""What the tracer accepts, and how it refuses the rest."""

import copy
import math
import pickle

import numpy as np
import pytest

import own_cells
import recurra
import recurra.train
from recurra import Spec, State, TraceError, cells
from recurra.base.limits import MAX_NODES, MAX_OPERANDS
from recurra.math import concat, tanh

UNTRACEABLE = [
    (lambda p, x, h: h if x.sum() > 0 else -h, "cannot decide an `if`"),
    (lambda p, x, h: max(h, -h), "use where, minimum or maximum"),
    (lambda p, x, h: 0 < h < 1, "cannot decide an `if`"),
    (lambda p, x, h: math.tanh(h), "use the functions of recurra.math"),
    (lambda p, x, h: np.tanh(h), "the functions of recurra.math"),
    (lambda p, x, h: h.chunk(2), r"not arrays or tensors.*\.split\(parts\)"),
    (lambda p, x, h: concat([x, h]), "list the values one by one"),
    (lambda p, x, h: (h, (h,)), "list the values one by one"),
    (lambda x, h: h, r"it takes \(x, h\); expected \(p, x, h\)"),
    (lambda p, h, x: x, r"it takes \(p, h, x\); expected \(p, x, h\)"),
    (lambda p, x, h, c: (h, c), r"expected \(p, x, h\), by its `states`"),
    (lambda p, x, h: [*h], r"\.split\(\)"),
    (lambda p, x, h: h * np.ones(4), "declare arrays with p.linear or p.vector"),
    (lambda p, x, h: np.ones(4) * h, "declare arrays with p.linear or p.vector"),
    (lambda p, x, h: h @ np.eye(4), "is written p.linear"),
    (lambda p, x, h: h**h, "an exponent must be a plain number"),
    (lambda p, x, h: x + h, "cannot combine values of widths 3 and 4"),
    (lambda p, x, h: h.split(3), "cannot split a value of width 4 into 3"),
    (lambda p, x, h: h.split(0), "cannot split a value of width 4 into 0"),
    (lambda p, x, h: concat(), "concat needs at least one value"),
    (lambda p, x, h: p.linear("a.b", x), "must be an identifier"),
    (lambda p, x, h: p.linear("w", x, gates=0), "gates must be between 1 and"),
    (lambda p, x, h: p.linear("w", x) + p.linear("w", h), r"shapes \(4, 3\) and \(4, 4\)"),
    (lambda p, x, h: p.vector("v", initial="ones"), "initial must be a number"),
    (lambda p, x, h: x, "state 'h' has width 4, but its new value has width 3"),
    (lambda p, x, h: (h, h, h), "it returns 3 values"),
    (lambda p, x, h: None, "it returns nothing"),
]


@pytest.mark.parametrize(("step", "message"), UNTRACEABLE)
def test_an_error_gives_the_cause_and_the_users_line(step, message):
    with pytest.raises(TraceError, match=f"^.*{message}") as caught:  # in the first line
        Spec(recurra.cell()(step), 3, 4)
    assert f'File "{__file__}", line {step.__code__.co_firstlineno}\n' in str(caught.value)


def test_the_line_is_the_innermost_of_the_users_own():
    def gate(value):
        return tanh(value) if value else value

    @recurra.cell()
    def outer(p, x, h):
        return gate(h)

    with pytest.raises(TraceError, match=r"<cell outer>.*\n.*\n +return tanh\(value\) if value"):
        Spec(outer, 3, 4)


def test_the_decorator_needs_no_parentheses():
    @recurra.cell
    def total(p, value, so_far):
        return so_far + value

    y, _ = recurra.Net(Spec(total, 1, 1), {}, backend="reference")([[2.0], [3.0]])
    assert y.tolist() == [[2], [5]]


def test_a_spec_shows_only_the_options_that_were_chosen():
    spec = Spec(cells.GRU(), 3, 4, layout="batch_major")
    assert repr(spec) == "Spec(cell=GRU(), input_size=3, hidden_size=4, layout='batch_major')"


def swapped(p, data, c, h):
    return h, c


@pytest.mark.parametrize(
    ("declare", "error", "message"),
    [
        (lambda: recurra.cell(states="h"), TypeError, "states must be a sequence"),
        (lambda: Spec(recurra.cell(("h", "c"))(swapped), 1, 1), TraceError, "it takes"),
        (lambda: recurra.cell(states=(1,)), TypeError, "name must be a non-empty string"),
        (lambda: recurra.cell(inputs={"a": 0}), ValueError, r"inputs\['a'\] must be between"),
        (lambda: recurra.cell(inputs=["a"]), TypeError, "inputs must map names to widths"),
        (lambda: State("h", width=0), ValueError, "width must be between"),
        (lambda: State("h", initial="zeros"), TypeError, "initial must be a number"),
        (lambda: Spec(recurra.cell(states=())(tanh), 1, 1), TraceError, "must declare states"),
        (lambda: Spec(recurra.cell(("h", "h"))(tanh), 1, 1), TraceError, "distinct names"),
        (lambda: Spec(cells.LSTM, 1, 1), TypeError, "cell must be a cell such as"),
    ],
)
def test_bad_declarations(declare, error, message):
    with pytest.raises(error, match=message):
        declare()


def long_chain(p, x, h):
    for _ in range(MAX_NODES):
        h = tanh(h)
    return h


def many_pieces(p, x, h):
    return sum(h.split(h.width))


def rotation(p, x, h):
    """Each cut implies the next, one column further on, all the way round."""
    return concat(x.sum(), concat(h, p.vector("rest", width=h.width - 2)).split(2)[0])


def pieces_into_pieces(p, x, h):
    return sum(p.linear("w", concat(*h.split(256))).split(256)).sum()


@pytest.mark.parametrize(
    ("step", "hidden_size"),
    [
        (long_chain, 4),
        (many_pieces, 1 << 20),
        (rotation, 1 << 20),
        (pieces_into_pieces, 1024),
    ],
)
def test_a_graph_past_the_limit_is_refused_before_it_is_built(step, hidden_size, monkeypatch):
    made, make = iter(range(20 * MAX_NODES)), recurra.graph.nodes.OpNode.__new__

    def counted(*args, **options):
        if next(made, None) is None:
            pytest.fail("the refusal comes too late")
        return make(*args, **options)

    monkeypatch.setattr(recurra.graph.nodes.OpNode, "__new__", counted)
    with pytest.raises(TraceError, match=f"over {MAX_NODES} operations|the limit is {MAX_NODES}"):
        Spec(recurra.cell()(step), 4, hidden_size)


def test_a_deep_graph_within_the_limit_needs_no_recursion():
    @recurra.cell()
    def deep(p, x, h):
        for _ in range(1500):
            x = x + 1
        return x

    spec = Spec(deep, 1, 1)
    y, _, tape = recurra.train.forward(spec, {}, [[2.0]], backend="reference")
    assert y == 1502 and tape.backward_data([[3.0]]).x == 3


@pytest.mark.parametrize(
    ("bias", "names"),
    [
        ("both", ["bias_ih", "bias_hh"]),
        ("input", ["bias_ih"]),
        ("recurrent", ["bias_hh"]),
        ("none", []),
    ],
)
def test_the_bias_option_tells_products_by_what_they_read(bias, names):
    declared = Spec(cells.GRU(reset="before"), 2, 3, bias=bias).parameters
    assert [name for name in declared if "bias" in name] == [f"{name}_l0" for name in names]


def test_a_name_used_twice_is_one_weight():
    cell = recurra.cell()(lambda p, x, h: p.linear("w", tanh(p.linear("w", h + x))))
    assert list(Spec(cell, 3, 3).parameters) == ["weight_w_l0", "bias_w_l0"]


@pytest.mark.parametrize("cell", [own_cells.augru, cells.LSTM(proj_size=2)], ids=repr)
def test_a_copied_or_pickled_cell_is_the_same_cell(cell):
    assert copy.deepcopy(cell) == cell
    assert pickle.loads(pickle.dumps(cell)) == cell


def test_products_of_too_many_different_values_are_refused():
    def chain(count):
        def step(p, x, h):
            for _ in range(count):
                h = p.linear("hh", h) + x
            return h

        return recurra.cell()(step)

    assert list(Spec(chain(MAX_OPERANDS), 4, 4).parameters) == ["weight_hh_l0", "bias_hh_l0"]
    with pytest.raises(TraceError, match=f"to {MAX_OPERANDS + 1} different values, .* is 64"):
        Spec(chain(MAX_OPERANDS + 1), 4, 4)
