"""The stock cells against PyTorch in float64, and the options it lacks against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import recurra
from nets import WIDTH, assert_close, random_input, random_net, random_state
from recurra import cells

LAYERS = {
    "rnn": (torch.nn.RNN, {}),
    "rnn-relu": (torch.nn.RNN, {"nonlinearity": "relu"}),
    "lstm": (torch.nn.LSTM, {}),
    "lstm-projected": (torch.nn.LSTM, {"proj_size": 3}),
    "gru": (torch.nn.GRU, {}),
}


def as_tuple(state):
    return tuple(a.numpy() for a in (state if isinstance(state, tuple) else [state]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_pytorch(name, batch_first, dtype, backend):
    torch.manual_seed(0)
    kind, options = LAYERS[name]
    module = kind(WIDTH, WIDTH, 2, bidirectional=True, batch_first=batch_first, **options).double()
    net = recurra.from_torch(module, dtype=dtype, backend=backend)
    x, state = random_input(net, *((4, 9) if batch_first else (9, 4))), random_state(net, 4)
    data, initial = torch.tensor(x).double(), [torch.tensor(a).double() for a in state]
    initial = tuple(initial) if len(initial) == 2 else initial[0]

    y, final = module(data, initial)
    assert_close(net(x, state), (y.numpy(), as_tuple(final)))

    lengths = [4, 9, 1, 6]
    y, final = module(pack_padded_sequence(data, lengths, batch_first, False), initial)
    padded = pad_packed_sequence(y, batch_first)[0]
    assert_close(net(x, state, lengths=lengths), (padded.numpy(), as_tuple(final)))

    lengths = [9, 6, 6, 1]
    packed = pack_padded_sequence(data, lengths, batch_first)
    y, final = module(packed, initial)
    net = recurra.from_torch(module, dtype=dtype, layout="packed", backend=backend)
    result = net(packed.data.numpy().astype(dtype), state, lengths=lengths)
    assert_close(result, (y.data.numpy(), as_tuple(final)))


def run_onnx_runtime(operator, gates, net, x, state, lengths):
    """`gates` gives, for each of ONNX's gates, its position among PyTorch's."""
    suffixes = ["_l0", "_l0_reverse"][: net.spec.directions]

    def stacked(*stems, order=gates):
        def reordered(array):
            return array.reshape(len(order), -1)[order].reshape(array.shape)

        return np.stack(
            [np.concatenate([reordered(net.weights[s + end]) for s in stems]) for end in suffixes]
        )

    feed = {"X": x, "W": stacked("weight_ih"), "R": stacked("weight_hh")}
    feed |= {"B": stacked("bias_ih", "bias_hh"), "lengths": np.int32(lengths)}
    feed |= dict(zip("hc", state, strict=False))
    if operator == "LSTM":
        feed["P"] = stacked("peephole_i", "peephole_o", "peephole_f", order=[0])
    outputs = ["Y", "Y_h", "Y_c"][: 1 + len(state)]
    graph = helper.make_graph(
        [
            helper.make_node(
                operator, feed, outputs, hidden_size=WIDTH, direction=net.spec.direction
            )
        ],
        "oracle",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in feed.items()
        ],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 14)])
    y, *final = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    return y.swapaxes(1, 2).reshape(*x.shape[:2], -1), tuple(final)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("operator", "gates", "layer"),
    [
        ("LSTM", [0, 3, 1, 2], cells.LSTM(peepholes=True)),
        ("GRU", [1, 0, 2], cells.GRU(reset="before")),
    ],
)
def test_onnx_runtime(operator, gates, layer, direction, backend):
    net = random_net(layer, backend, direction=direction)
    x, state, lengths = random_input(net, 9, 4), random_state(net, 4), [4, 9, 1, 6]
    expected = run_onnx_runtime(operator, gates, net, x, state, lengths)
    assert_close(net(x, state, lengths=lengths), expected)
