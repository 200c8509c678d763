"""Systems that the tests do not install: their arrays, read by their own rules and equations."""

import numpy as np
import pytest

import foreign
import recurra
from nets import assert_close, random_input, random_state, random_weights
from recurra import Spec, cells
from recurra.weights import exported, imported, views

STEPS, BATCH, INPUT, HIDDEN, LAYERS = 4, 3, 3, 5, 2
CELLS = {"RNN": cells.RNN(), "LSTM": cells.LSTM(), "GRU": cells.GRU()}
CUDNN_GATES = {"RNN": "h", "LSTM": "ifgo", "GRU": "rzn"}
MIOPEN_GATES = {"RNN": "h", "LSTM": "ifog", "GRU": "zrn"}
SIDES = [(layer, direction) for layer in range(LAYERS) for direction in range(2)]


def their_arrays(spec, system):
    return foreign.random_arrays(
        {name: a.shape for name, a in exported(spec, random_weights(spec), system).items()}
    )


def check(spec, arrays, system, step_of, apart=False):
    """`step_of(layer, direction)` is their step. `apart`: the directions meet only at the end."""
    net = recurra.Net(spec, imported(spec, arrays, system), backend="reference")
    x, state = random_input(net, STEPS, BATCH), random_state(net, BATCH)
    sources, finals = [x] * spec.directions, []
    for layer in range(spec.num_layers):
        for side, source in enumerate(list(sources)):
            start = [array[len(finals)] for array in state]
            sources[side], final = foreign.sweep(step_of(layer, side), source, start, None, side)
            finals.append(final)
        y = sum(sources) if spec.merge == "sum" else np.concatenate(sources, -1)
        sources = sources if apart else [y] * spec.directions
    assert_close(net(x, state), (y, tuple(map(np.array, zip(*finals, strict=True)))))


def cut(flat, shapes):
    """Consecutive stretches of a vector, which must be used up."""
    *pieces, rest = np.split(flat, np.cumsum([np.prod(shape) for shape in shapes.values()]))
    assert not rest.size
    return {key: piece.reshape(shapes[key]) for key, piece in zip(shapes, pieces, strict=True)}


def cudnn_pieces(name, flat, biases, projected=0, skip=False):
    units, width, shapes = len(CUDNN_GATES[name]) * HIDDEN, projected or HIDDEN, {}
    for side in SIDES:
        if side[0] or not skip:
            shapes["w", side] = units, 2 * width if side[0] else INPUT
        shapes["r", side] = units, width
        shapes |= {("projection", side): (projected, HIDDEN)} if projected else {}
    return cut(flat, shapes | {(bias, side): (units,) for side in SIDES for bias in biases})


def split_steps(name, gates, pieces, **more):
    def step_of(*side):
        own = {"w": None} | {key: a for (key, at), a in pieces.items() if at == side}
        return foreign.split_step(name, gates[name], **own, **more)

    return step_of


def two_way(cell, input_size=INPUT, **options):
    return Spec(cell, input_size, HIDDEN, LAYERS, direction="bidirectional", **options)


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize(
    ("bias", "biases"),
    [("both", ["bw", "br"]), ("input", ["bw"]), ("recurrent", ["br"]), ("none", [])],
)
@pytest.mark.parametrize("name", CELLS)
def test_cudnn(name, bias, biases, skip):
    options = {"input_mode": "skip", "input_size": HIDDEN} if skip else {}
    spec = two_way(CELLS[name], bias=bias, **options)
    flat = their_arrays(spec, "cudnn")["weight_space"]
    pieces = cudnn_pieces(name, flat, biases, skip=skip)
    check(spec, flat, "cudnn", split_steps(name, CUDNN_GATES, pieces))


def test_cudnn_with_a_projection_and_a_cell_clip():
    spec = two_way(cells.LSTM(proj_size=2, read_cell_clip=0.3))
    flat = their_arrays(spec, "cudnn")["weight_space"]
    pieces = cudnn_pieces("LSTM", flat, ["bw", "br"], projected=2)
    check(spec, flat, "cudnn", split_steps("LSTM", CUDNN_GATES, pieces, cell_clip=0.3))


def test_cudnn_views_are_the_buffers_own_memory_by_layer_and_id():
    spec = two_way(cells.LSTM(proj_size=2), bias="recurrent")
    flat = their_arrays(spec, "cudnn")["weight_space"]
    found, pieces = views(spec, flat, "cudnn"), cudnn_pieces("LSTM", flat, ["br"], projected=2)
    assert list(found) == [(layer, k) for layer in range(4) for k in range(9)]
    for layer, side in enumerate(SIDES):
        matrices = *np.split(pieces["w", side], 4), *np.split(pieces["r", side], 4)
        biases = [None] * 4 + np.split(pieces["br", side], 4) + [None]
        for k, expected in enumerate(
            zip((*matrices, pieces["projection", side]), biases, strict=True)
        ):
            for got, one in zip(found[layer, k], expected, strict=True):
                assert got is one or got.__array_interface__ == one.__array_interface__
    found[3, 5][1][...] = 7
    assert (imported(spec, flat, "cudnn")["bias_hh_l1_reverse"][HIDDEN : 2 * HIDDEN] == 7).all()


def test_views_need_a_flat_buffer_that_they_can_share():
    spec = two_way(cells.GRU(), HIDDEN, input_mode="skip")
    flat = their_arrays(spec, "miopen")["w"]
    found = views(spec, flat, "miopen")
    assert found[1, 2][0] is None and found[2, 2][0].shape == (HIDDEN, 2 * HIDDEN)
    with pytest.raises(TypeError, match="contiguous"):
        views(spec, flat[::-1], "miopen")
    with pytest.raises(ValueError, match="one of 'cudnn', 'miopen', 'mxnet_fused'; got 'keras'"):
        views(spec, flat, "keras")


@pytest.mark.parametrize("name", CELLS)
def test_miopen(name):
    spec, units = two_way(CELLS[name]), len(MIOPEN_GATES[name]) * HIDDEN
    flat, shapes = their_arrays(spec, "miopen")["w"], {}
    for layer, width in enumerate([INPUT, 2 * HIDDEN]):
        shapes |= {("w", (layer, side)): (units, width) for side in (0, 1)}
        shapes |= {("r", (layer, side)): (units, HIDDEN) for side in (0, 1)}
    for layer in range(LAYERS):
        shapes |= {(bias, (layer, side)): (units,) for bias in ("bw", "br") for side in (0, 1)}
    check(spec, flat, "miopen", split_steps(name, MIOPEN_GATES, cut(flat, shapes)))


@pytest.mark.parametrize("name", CELLS)
def test_mxnet(name):
    spec = two_way(CELLS[name])
    arrays = their_arrays(spec, "mxnet")
    names = {"w": "i2h_weight", "r": "h2h_weight", "bw": "i2h_bias", "br": "h2h_bias"}
    pieces = {(k, (n, d)): arrays[f"{'lr'[d]}{n}_{names[k]}"] for k in names for n, d in SIDES}
    check(spec, arrays, "mxnet", split_steps(name, CUDNN_GATES, pieces))
    flat = their_arrays(spec, "mxnet_fused")["parameters"]
    pieces = cudnn_pieces(name, flat, ["bw", "br"])
    check(spec, flat, "mxnet_fused", split_steps(name, CUDNN_GATES, pieces))


ONEDNN = {
    "RNN": cells.RNN(),
    "LSTM": cells.LSTM(peepholes=True, proj_size=INPUT),
    "GRU": cells.GRU(reset="before"),
    "LBR": cells.GRU(),
}


@pytest.mark.parametrize("merge", ["concat", "sum"])
@pytest.mark.parametrize("name", ONEDNN)
def test_onednn_has_one_primitive_for_two_stacks_that_meet_at_the_end(name, merge):
    spec = two_way(ONEDNN[name], INPUT if name == "LSTM" else HIDDEN, merge=merge, merge_at="end")
    arrays = their_arrays(spec, "onednn")
    check(spec, arrays, "onednn", lambda *at: foreign.onednn_step(name, arrays, *at), apart=True)


@pytest.mark.parametrize("name", ONEDNN)
def test_onednn_has_a_primitive_for_each_layer_otherwise(name):
    spec = two_way(ONEDNN[name])
    arrays = their_arrays(spec, "onednn")

    def step_of(layer, side):
        own = {n[:-3]: array for n, array in arrays.items() if n.endswith(f"_l{layer}")}
        return foreign.onednn_step(name, own, 0, side)

    check(spec, arrays, "onednn", step_of)


@pytest.mark.parametrize(
    ("cell", "step"),
    [
        (cells.RNN(), foreign.tensorflow_rnn),
        (cells.GRU(reset="before"), foreign.tensorflow_gru),
        (cells.LSTM(forget_bias=1), lambda v: foreign.tensorflow_lstm(v, 1)),
        (
            cells.LSTM(peepholes=True, proj_size=2, stored_cell_clip=0.5, proj_clip=0.2),
            lambda v: foreign.tensorflow_lstm(v, 0, cell_clip=0.5, proj_clip=0.2),
        ),
    ],
    ids=["BasicRNNCell", "GRUCell", "BasicLSTMCell", "LSTMCell"],
)
def test_tensorflow(cell, step):
    spec = two_way(cell, bias="input")
    arrays = their_arrays(spec, "tensorflow")

    def step_of(layer, side):
        end = f"_l{layer}" + "_reverse" * side
        return step({n.removesuffix(end): a for n, a in arrays.items() if n.endswith(end)})

    check(spec, arrays, "tensorflow", step_of)
