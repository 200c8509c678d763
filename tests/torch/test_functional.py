"""The functions against ATen's."""

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import recurra.torch
from torch_models import WIDTH, assert_close, random, random_state, twins, with_gradients

NAMES = {"LSTM": "lstm", "projected": "lstm", "GRU": "gru", "tanh": "rnn_tanh", "relu": "rnn_relu"}


@pytest.mark.parametrize("kind", NAMES)
@pytest.mark.parametrize("form", ["time_major", "batch_first", "packed"])
@pytest.mark.parametrize("by_name", [False, True])
def test_atens_signatures(kind, form, by_name):
    layer, _ = twins(kind, 2, bidirectional=kind == "projected")
    x, hx = random(3, 3, WIDTH), random_state(layer, 3)
    arguments = {"input": x}
    if form == "packed":
        packed = pack_padded_sequence(x, [3, 2, 2])
        arguments = {"data": packed.data, "batch_sizes": packed.batch_sizes}
    arguments |= {"hx": hx, "params": list(layer.parameters()), "has_biases": True}
    arguments |= {"num_layers": 2, "dropout": 0.0, "train": True}
    arguments |= {"bidirectional": layer.bidirectional}
    if form != "packed":
        arguments["batch_first"] = form == "batch_first"
    ours, aten = getattr(recurra.torch, NAMES[kind]), getattr(torch, NAMES[kind])
    got = ours(**arguments) if by_name else ours(*arguments.values())
    expected = aten(*arguments.values())
    assert len(got) == len(expected)
    assert_close(with_gradients(got, x, hx, layer), with_gradients(expected, x, hx, layer))


@pytest.mark.parametrize("change", [torch.float32, "meta"])
@pytest.mark.parametrize("odd", ["input", "hx[0]", "hx[1]", "weight_hh_l0", "bias_ih_l1"])
def test_the_odd_tensor_is_named(odd, change):
    layer, _ = twins("LSTM", 2)
    h, c = random_state(layer, 3)
    tensors = {"input": random(5, 3, WIDTH), "hx[0]": h, "hx[1]": c} | layer.state_dict()
    tensors[odd] = tensors[odd].to(change)
    x, h, c, *params = tensors.values()
    with pytest.raises(RuntimeError) as caught:
        recurra.torch.lstm(x, (h, c), params, True, 2, 0.0, False, False, False)
    assert str(caught.value).removeprefix("RNN ").startswith(odd)
    assert str(change) in str(caught.value)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([2, 3], "must not increase"),
        ([6, -1], "or be negative"),
        ([3, 3], "add up to 6; expected 5"),
        ([2**62] * 4 + [5], "expected 5"),
        ([3.0, 2.0], "int64"),
        ([[3, 2]], "1-D"),
    ],
)
def test_bad_batch_sizes(sizes, message):
    layer, _ = twins("GRU")
    rest = random_state(layer, 3), list(layer.parameters()), True, 1, 0.0, False, False
    with pytest.raises(ValueError, match=message):
        recurra.torch.gru(random(5, WIDTH), torch.tensor(sizes), *rest)


def test_bad_params():
    layer, _ = twins("GRU")
    x, hx, params = random(5, 3, WIDTH), random_state(layer, 3), list(layer.parameters())
    for wrong, message in [
        (params[:3], "params has 3 tensors; expected 4"),
        (params[::-1], "must start with the matrices"),
        ([*params[:3], params[3][1:]], r"bias_hh_l0 has shape \(17,\); expected \(18,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            recurra.torch.gru(x, hx, wrong, True, 1, 0.0, False, False, False)
