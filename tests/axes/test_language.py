"""Each operation along axes against NumPy's or PyTorch's, and how the tracer refuses the rest."""

import random

import numpy as np
import pytest
import torch

import recurra
import recurra.train
from axes_cells import Decoder, Mamba2
from recurra import Fixed, Spec, State, TraceError
from recurra import math as m
from recurra.base.limits import MAX_PIECES
from recurra.stack.spec import has_axes

SHAPE = 2, 3, 4
# Ours, and PyTorch's where it is spelled otherwise.
EXPRESSIONS = {
    "broadcast": (lambda a: a * a[0] - a[:, :1] / (2 + a[..., :1] ** 2),),
    "sum": (lambda a: a.sum((0, -1)) + a.mean(), lambda a: a.sum((0, -1)) + a.mean()),
    "keepdims": (lambda a: a - a.mean(1, keepdims=True),),
    "max": (lambda a: a.max(1) - a.min((0, 1)), lambda a: a.amax(1) - a.amin((0, 1))),
    "ties": (
        lambda a: m.concat(a, a[..., :2]).max(-1),
        lambda a: torch.cat([a, a[..., :2]], -1).amax(-1),
    ),
    "argmax": (lambda a: a.argmax(1, keepdims=True) * a + a.argmax(),),
    "softmax": (lambda a: m.softmax(a + 1e4, 1), lambda a: (a + 1e4).softmax(1)),
    "logsumexp": (lambda a: m.logsumexp(a * 1e3, (0, 2)), lambda a: (a * 1e3).logsumexp((0, 2))),
    "normalize": (m.normalize, lambda a: torch.nn.functional.layer_norm(a, (4,))),
    "split": (
        lambda a: a.split([1, 2], 1)[1] * a.split(2)[0].sum(),
        lambda a: a[:, 1:] * a[..., :2].sum(),
    ),
    "reshape": (lambda a: a.reshape(4, -1)[1:] * a.reshape((6, 4))[:, 0],),
    "transpose": (
        lambda a: a.transpose(1, 2, 0).reshape(-1, 3).T,
        lambda a: a.permute(1, 2, 0).reshape(-1, 3).T,
    ),
    "concat": (lambda a: m.concat(a[0], a[1, :1], axis=0), lambda a: torch.cat([a[0], a[1, :1]])),
    "matmul": (lambda a: a @ a[0].T + (a @ a[0, 0])[..., None] + a[1, 1] @ a[0, 0],),
    "grouped": (lambda a: a[..., :3] @ a + a[0, :, 0] @ a[:1],),
    "outer": (lambda a: m.outer(a[0, 0], a[1, :, 0]), lambda a: torch.outer(a[0, 0], a[1, :, 0])),
    "einsum": (
        lambda a: m.einsum("gij,gkj,k->ig", a, a, a[0, :, 0]) + m.einsum("ii->", a[0, :, 1:]),
        lambda a: torch.einsum("gij,gkj,k->ig", a, a, a[0, :, 0]) + a[0, :, 1:].trace(),
    ),
    "look-up": (lambda a: a[:, a[0].argmax(0)] * a[1, 2, a[0, 0].argmax()],),
    "look-up in a slice": (lambda a: a.reshape(-1)[5:9][a.argmax(-1)],),
    "look-up in one row": (lambda a: a[:1][(a[0, 0, 0] > 100) * 1],),
    "detach": (
        lambda a: a * a.detach() + (a.reshape(-1).split(2)[0].detach() * 3)[0],
        lambda a: a * a.detach() + 3 * a[0, 0, 0].detach(),
    ),
}


def traced(expression, a, backend="reference"):
    """The value, its shape while tracing, and the tape."""
    shapes = []

    def step(p, x, h):
        shapes.append((value := expression(x.reshape(a.shape))).shape)
        return value, h

    spec = Spec(recurra.cell(step), a.size, 1, dtype="float64")
    y, _, tape = recurra.train.forward(spec, {}, a.reshape(1, -1), backend=backend)
    return y.reshape(shapes[0]), tape


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_values_and_gradients_are_pytorchs(name, backend):
    draw = np.random.default_rng(0).standard_normal
    a = torch.tensor(draw(SHAPE), requires_grad=True)
    expected = EXPRESSIONS[name][-1](a)
    found, tape = traced(EXPRESSIONS[name][0], a.numpy(force=True), backend)
    np.testing.assert_allclose(found, expected.detach(), rtol=1e-11, strict=True)
    expected.backward(torch.tensor(dy := draw(found.shape)))
    dx = tape.backward_data(dy.reshape(1, -1)).x
    np.testing.assert_allclose(dx.reshape(SHAPE), a.grad, atol=1e-9)


@pytest.mark.parametrize("seed", range(60))
def test_square_brackets_are_numpys(seed):
    draw, a = random.Random(seed), np.arange(60.0).reshape(3, 4, 5)

    def item(length):
        ends = (draw.choice([None, *range(-6, 7)]) for _ in range(2))
        piece = slice(*ends, draw.choice([None, 2, -1, -3]))
        return piece if range(length)[piece] else draw.randrange(-length, length)

    key = [item(length) for length in a.shape]
    start = draw.randrange(4)
    key[start : draw.randint(start, 3)] = [...]
    key.insert(draw.randrange(len(key) + 1), None)
    np.testing.assert_array_equal(traced(lambda v: v[tuple(key)], a)[0], a[tuple(key)], strict=True)


def doubled(x):
    for _ in range(MAX_PIECES.bit_length()):
        x = m.concat(x, x)
    return x


UNTRACEABLE = [
    (lambda p, x, s: s + x, r"cannot combine values of shapes \(2, 4\) and \(3,\)"),
    (lambda p, x, s: s.T, r"state 's' has shape \(2, 4\), but its new value has shape \(4, 2\)"),
    (lambda p, x, s: s.reshape(-1), r"but its new value has shape \(8,\)"),
    (lambda p, x, s: s.reshape(3, -1), r"cannot reshape a value of shape \(2, 4\) to \(3, -1\)"),
    (lambda p, x, s: s.reshape(-1, -1), "cannot reshape"),
    (lambda p, x, s: s.reshape(0, 4), "cannot reshape"),
    (lambda p, x, s: s.transpose(0, 0), "no order of the axes"),
    (lambda p, x, s: s.sum(2), "has no axis 2"),
    (lambda p, x, s: x.sum(1), "has no axis 1"),
    (lambda p, x, s: s.max((0, -2)), "names an axis twice"),
    (lambda p, x, s: s.split([1, 2]), r"width 4 into widths of \[1, 2\]"),
    (lambda p, x, s: x.split([3, 0]), r"width 3 into widths of \[3, 0\]"),
    (lambda p, x, s: s[2], "index 2 is outside an axis of length 2"),
    (lambda p, x, s: s[:, 4:], "is empty"),
    (lambda p, x, s: s[0, 0, 0], "too many indices"),
    (lambda p, x, s: s[[0, 1]], "an index must be an integer.*got list"),
    (lambda p, x, s: s[np.arange(2)], "an index must be an integer.*got ndarray"),
    (lambda p, x, s: s[x, x], "at most one"),
    (lambda p, x, s: s[: x.sum()], "cannot be turned into numbers"),
    (lambda p, x, s: s @ s, r"cannot multiply values of shapes \(2, 4\) and \(2, 4\)"),
    (lambda p, x, s: m.concat(s, x), "cannot join values of shapes"),
    (lambda p, x, s: m.einsum("ij,j", s, x), "letters and a result"),
    (lambda p, x, s: m.einsum("i,j->ij", s, x), "does not fit values of shapes"),
    (lambda p, x, s: m.einsum("ij->ik", s), "distinct letters of its operands"),
    (lambda p, x, s: m.einsum("ij,j->i", s, x), "cannot multiply"),
    (lambda p, x, s: p.array("w", (2, 0)), "each axis of the shape of w must be between 1"),
    (lambda p, x, s: p.array("w", (2, 4)) + p.array("w", (4, 2)).T, "w is used with shapes"),
    (lambda p, x, s: p.array("w", (1 << 20, 1 << 20)), "the limit is 67108864 elements"),
    (lambda p, x, s: m.outer(*[p.vector("v", width=1 << 20)] * 2), "the limit is 8 axes and"),
    (lambda p, x, s: s[(None,) * 7], "the limit is 8 axes"),
    (lambda p, x, s: ((w := p.array("w", (512, 512))) @ w)[0, 0], "terms of a product"),
    (lambda p, x, s: doubled(s).sum(), f"512 pieces, and the limit is {MAX_PIECES}"),
    (lambda p, x, s: doubled(x).sum(), f"512 pieces, and the limit is {MAX_PIECES}"),
    (lambda p, x, s: ((x,) * 65, s), "65 outputs, and the limit is 64"),
]


@pytest.mark.parametrize(("step", "message"), UNTRACEABLE)
def test_a_mistake_is_named(step, message):
    with pytest.raises(TraceError, match=message):
        Spec(recurra.cell([State("s", shape=(2, None))])(step), 3, 4)


def keep(p, x, s):
    return s


@pytest.mark.parametrize(
    ("declare", "error", "message"),
    [
        (lambda: State("s", width=2, shape=(2, 2)), ValueError, "both a width and a shape"),
        (lambda: State("s", shape=()), ValueError, "must have 1 to 8 axes"),
        (lambda: State("s", shape=(2, 1.5)), TypeError, "must be an integer"),
        (lambda: State("s", [[1], [2, 3]]), TypeError, "a regular array of numbers"),
        (lambda: State("s", []), ValueError, "must be between 1"),
        (lambda: Fixed((2, -1)), ValueError, "must be between 1"),
        (lambda: recurra.cell(inputs={"a": (2, None)}), TypeError, "must be an integer"),
        (
            lambda: Spec(recurra.cell([State("s", [1, 2, 3])])(keep), 1, 2),
            TraceError,
            r"state 's' has shape \(2,\), but its initial value has shape \(3,\)",
        ),
    ],
)
def test_bad_declarations(declare, error, message):
    with pytest.raises(error, match=message):
        declare()


def test_an_initial_array_is_copied():
    spec = Spec(recurra.cell([State("s", start := np.ones(2))])(keep), 1, 2)
    start[:] = 7
    assert recurra.Net(spec, {}, backend="reference")([[0]])[0].tolist() == [[1, 1]]


def test_operations_on_vectors_need_no_axes():
    @recurra.cell([State("h", shape=(None,))], inputs={"a": (4,)})
    def vectors(p, x, h, a):
        first, second = p.linear("w", m.concat(x, h), width=5).split([1, 4])
        return first * second.reshape(-1).T * p.array("v", 4) + a.mean(0, keepdims=True)

    assert not has_axes(Spec(vectors, 3, 4, weight_dtype="int8"))


def test_show(capsys):
    recurra.show(Spec(Mamba2(), 2, 4, 2), training=True)
    text = capsys.readouterr().out
    assert "Backward step of layer 1" in text and "d:conv[i, j] +=" in text
    assert "sum over j of x[j] * weight_in[i, j]  (22)" in text
    assert "next memory[i, j, k] = " in text and "(2 x 3 x 4)" in text
    assert "loop nests" in text and "Tape, besides" in text
    recurra.show(Spec(Decoder(), 2, 4))
    text = capsys.readouterr().out
    assert "= embedding[v" in text and "max over i of" in text and "d:y" not in text


@pytest.mark.slow
def test_show_with_assembly(capsys):
    recurra.show(Spec(Decoder(), 2, 4), training=True, assembly=True)
    assert capsys.readouterr().out.count("time_loop:") == 2
