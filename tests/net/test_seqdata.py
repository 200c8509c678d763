"""Data with a beam axis, in the six orders of axes."""

import itertools
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn.utils import rnn

import oracles
import recurra
from gradients import Problem, assert_all_close
from nets import assert_close, assert_same_bits, random_net, random_state, random_weights
from option_checks import SIZE, double_spec
from recurra.cells import AUGRU, RNN
from recurra.net.seqdata import AXES, SeqData

ORDERS = [(*order, "vector") for order in itertools.permutations(AXES[:3])]
LENGTHS = np.array([[4, 0, 2], [5, 1, 4]])
every_order = pytest.mark.parametrize("axes", ORDERS, ids="-".join)


def plain(width=SIZE, seed=0, steps=5):
    return np.random.default_rng(seed).standard_normal((steps, LENGTHS.size, width))


def laid_out(array, axes):
    """Time-major data, with its rows cut into batch and beam, dense in the order of `axes`."""
    whole = array.reshape(len(array), *LENGTHS.shape, -1)
    return whole.transpose([AXES.index(axis) for axis in axes]).copy()


def described(array, axes=AXES, **options):
    return SeqData(laid_out(array, axes), axes, **{"lengths": LENGTHS} | options)


def small_net(backend, cell=RNN(), **options):  # noqa: B008
    return random_net(cell, backend, SIZE, SIZE, dtype="float64", **options)


@every_order
def test_it_reads_back(axes):
    data = laid_out(plain(), axes)
    x = SeqData(data, list(axes), lengths=LENGTHS.ravel(), fill=-1, dtype="float64")
    for same in x, pickle.loads(pickle.dumps(x)):
        assert (same.axes, same.fill, same.dtype) == (axes, -1, np.float64)
        assert same.sizes == {"time": 5, "batch": 2, "beam": 3, "vector": SIZE}
        assert same.lengths.tolist() == LENGTHS.tolist()
        assert not same.lengths.flags.writeable
    assert x.data is data
    assert np.shares_memory(x.transposed().data, data)
    assert SeqData(data, axes).lengths.tolist() == [[5] * 3] * 2


@every_order
@pytest.mark.parametrize("options", [{}, {"output_len": 2, "fill": 9, "layout": "packed"}], ids=str)
def test_a_net_takes_it(axes, options, backend):
    net = small_net(backend, AUGRU(), direction="bidirectional", merge="sum", **options)
    x, attention, reset = plain(), plain(1, 1), plain(1, 2) > 0.5
    state, given = (
        random_state(net, 6),
        {"reset": reset[..., 0], "inputs": {"attention": attention}},
    )
    expected, final = oracles.run(net.spec, net.weights, x, state, lengths=LENGTHS.ravel(), **given)
    inputs = {"attention": described(attention, ORDERS[3])}
    y, found = net(described(x, axes), state, reset=laid_out(reset, axes)[..., 0], inputs=inputs)
    assert_close((y.data, found), (laid_out(expected, axes), final))
    assert (y.axes, y.fill) == (axes, net.spec.fill)
    assert y.lengths.tolist() == LENGTHS.clip(0, net.spec.output_len).tolist()


@every_order
def test_its_fill_comes_before_the_specs_and_that_of_out_before_both(axes, backend):
    net, x = small_net(backend, fill=1), described(plain(), axes, fill=np.nan)
    expected = oracles.run(net.spec, net.weights, plain(), lengths=LENGTHS.ravel())[0]
    padding = expected == 1
    assert_close(net(x)[0].data, laid_out(np.where(padding, np.nan, expected), axes))
    out = described(plain(seed=5), ORDERS[4], fill=-2)
    assert net(x, out=out)[0] is out
    assert_close(out.data, laid_out(np.where(padding, -2, expected), ORDERS[4]))


@every_order
def test_nothing_is_copied(axes):
    sizes = {"time": 5000, "batch": 3 if axes[1] != "time" else 16, "beam": 2, "vector": SIZE}
    net, x = small_net("cpu"), SeqData(np.ones([sizes[axis] for axis in axes]), axes)
    out = np.empty_like(x.data)
    net(np.ones((5000, x.lengths.size, SIZE)))  # the scratch memory, which later calls keep
    recurra.base.memory.buffers.idle.clear()
    tracemalloc.start()
    net(x, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.nbytes / 10


@pytest.mark.parametrize("axes", [axes for axes in ORDERS if axes[1] == "time"], ids="-".join)
@pytest.mark.parametrize("rows", [(17, 3), (2, 16)])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_many_rows_with_time_between_batch_and_beam(axes, rows, dtype, backend):
    options = {"dtype": dtype, "compute_dtype": "float64", "output_len": 4, "fill": 2}
    net, random = random_net(AUGRU(), backend, SIZE, SIZE, **options), np.random.default_rng(0)
    x = random.standard_normal((6, *rows, SIZE)).astype(dtype)
    lengths, state = random.integers(0, 7, rows), random_state(net, np.prod(rows))

    def arguments(x):
        return {"reset": x[..., 0] > 1, "inputs": {"attention": x[..., 1:2]}}

    flat = x.reshape(6, -1, SIZE)
    y, final = net(flat, state, lengths=lengths.ravel(), **arguments(flat))
    given = SeqData(SeqData(x).transposed(axes).data.copy(), axes, lengths=lengths)
    workspace = np.empty(net.workspace_size(6, lengths.size), np.uint8)
    result, found = net(given, state, workspace=workspace, **arguments(given.data))
    assert_close((result.transposed().data.reshape(y.shape), found), (y, final))
    (stream := net.stream(lengths.size)).state = state
    assert_same_bits(stream.step(given, **arguments(given.data)).data, result.data)
    trained = recurra.train.forward(
        net.spec, net.weights, given, state, backend=backend, **arguments(given.data)
    )
    assert_close((trained[0].data, trained[1]), (result.data, final))


@every_order
def test_training(axes, backend):
    spec, rows = double_spec(AUGRU()), np.random.default_rng(3).standard_normal((2, 1, 6, SIZE))
    arrays = random_weights(spec) | {"x": plain(), "input:attention": plain(1), "state:0": rows[0]}
    problem = Problem(spec, arrays, plain(seed=4), (rows[1],), LENGTHS.ravel())
    inputs = {"attention": laid_out(plain(1), axes)}
    x = described(plain(), axes, fill=5)
    y, _, tape = recurra.train.forward(
        spec, problem.weights, x, problem.state, inputs=inputs, backend=backend
    )
    dx, dstate, dinputs = tape.backward_data(described(problem.dy, ORDERS[1]), problem.dstate)
    found = {"x": dx.data, "state:0": dstate[0], "input:attention": dinputs["attention"].data}
    expected = problem.gradients("reference")
    expected |= {name: laid_out(expected[name], axes) for name in ("x", "input:attention")}
    assert_all_close(found | tape.backward_weights(), expected)
    assert (y.fill, dx.fill) == (5, 0)


@every_order
def test_a_stream_takes_it(axes, backend):
    net, x = small_net(backend), plain()
    stream, rest = net.stream(6), (LENGTHS - 2).clip(0)
    stream.step(described(x[:2], axes, lengths=LENGTHS - rest))
    y = stream.step(described(x[2:], axes, lengths=rest))
    expected, final = oracles.run(net.spec, net.weights, x, lengths=LENGTHS.ravel())
    assert_close((y.data, stream.state), (laid_out(expected[2:], axes), final))
    with pytest.raises(ValueError, match="x has 6 rows, batch by beam; expected 2"):
        net.stream(2).step(described(x, axes))


@pytest.mark.parametrize("shape", [(0, 2, 3), (4, 0, 3), (4, 2, 0)])
def test_empty_axes(shape, backend):
    x = SeqData(np.zeros((*shape, SIZE)))
    y, (h,) = small_net(backend)(x)
    assert (y.data.shape, h.shape) == (x.data.shape, (1, shape[1] * shape[2], SIZE))
    assert x.to_packed().data.shape == (0, SIZE)


@every_order
def test_packed_form(axes):
    x = described(plain(), axes)
    data, lengths, order = x.to_packed()
    assert (lengths.tolist(), order.tolist()) == ([5, 4, 4, 2, 1, 0], [3, 0, 5, 2, 4, 1])
    assert_same_bits(data[:7], np.concatenate([plain()[0, order[:5]], plain()[1, order[:2]]]))
    y, _ = small_net("reference", layout="packed")(data, lengths=lengths)
    back = SeqData.from_packed(y, lengths, order, beam=3, axes=axes, fill=-1)
    assert_close(back.data, small_net("reference", fill=-1)(x)[0].data)
    assert back.lengths.tolist() == LENGTHS.tolist()
    assert SeqData.from_packed(data, lengths, steps=7).data.shape == (7, 6, 1, SIZE)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_packed_sequence(dtype):
    lengths, data = LENGTHS.clip(1), plain().astype(dtype)
    data[np.arange(5)[:, None] >= lengths.ravel()] = 3
    tensor = torch.from_numpy(data.astype(float)).to(getattr(torch, data.dtype.name))
    ours = described(data, ORDERS[5], lengths=lengths).to_packed_sequence()
    unpacked, counts = rnn.pad_packed_sequence(ours, padding_value=3)
    assert unpacked.dtype == tensor.dtype and unpacked.equal(tensor)
    assert counts.tolist() == lengths.ravel().tolist()
    theirs = rnn.pack_padded_sequence(tensor.requires_grad_(), counts, enforce_sorted=False)
    back = SeqData.from_packed_sequence(theirs, beam=3, axes=ORDERS[2], fill=3)
    assert_same_bits((back.data, back.lengths), (laid_out(data, ORDERS[2]), lengths))
    in_order = SeqData.from_packed_sequence(rnn.pack_sequence([tensor[:3, 0], tensor[:1, 1]]))
    assert in_order.lengths.tolist() == [[3], [1]]


DATA = laid_out(plain(), AXES)


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda: SeqData(DATA, AXES[::-1]), ValueError, "in any order, then 'vector'"),
        (lambda: SeqData(DATA, ("time", "time", "beam", "vector")), ValueError, "axes must be"),
        (lambda: SeqData(DATA[0]), ValueError, r"shape \(2, 3, 5\); expected the axes"),
        (lambda: SeqData(DATA.astype(int)), ValueError, "dtype must be one of .* got 'int64'"),
        (lambda: SeqData(DATA, dtype="float32"), TypeError, "float64; expected float32"),
        (lambda: SeqData(DATA, lengths=LENGTHS.T), ValueError, r"expected \(2, 3\) or \(6,\)"),
        (lambda: SeqData(DATA, lengths=LENGTHS + 1), ValueError, r"lengths\[1, 0\] is 6; .* to 5"),
        (lambda: SeqData(DATA, lengths=LENGTHS / 1), TypeError, "expected integers"),
        (lambda: SeqData(DATA, fill="0"), TypeError, "fill must be a number"),
        (lambda: described(plain()).to_packed_sequence(), ValueError, "cannot hold an empty row"),
        (lambda: SeqData.from_packed(DATA[0, 0], [2, 2]), ValueError, "add up to 4; expected 3"),
        (lambda: SeqData.from_packed(DATA[0, 0], [2, 1], [1, 1]), ValueError, "0 to 1 once"),
        (lambda: SeqData.from_packed(DATA[0, 0], [2, 1], beam=3), ValueError, "multiple of beam"),
        (lambda: SeqData.from_packed(DATA[0, 0], [2, 1], steps=1), ValueError, "between 2 and"),
        (lambda: SeqData.from_packed_sequence(DATA), TypeError, "must be a PackedSequence"),
        (lambda: small_net("cpu")(SeqData(DATA[..., 1:])), ValueError, "size 4; expected 5"),
        (lambda: small_net("cpu")(SeqData(DATA), lengths=[1] * 6), ValueError, "has its own"),
        (
            lambda: small_net("cpu")(described(plain()), out=SeqData(DATA)),
            ValueError,
            "out has len",
        ),
    ],
)
def test_refusals(act, error, message):
    with pytest.raises(error, match=message):
        act()
