import dataclasses
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import recurra
import recurra.torch
from nets import SHIPPED, WIDTH, assert_close, assert_same_bits, random_input, random_weights
from recurra import Spec, cells


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same_output(net, module):
    x = random_input(net, 6, 3)
    assert_close(net(x)[0], module(torch.tensor(x))[0].detach().numpy())


def from_arrays(arrays, *arguments, **options):
    return recurra.from_state_dict(arrays, *arguments, backend="reference", **options)


@pytest.mark.parametrize(
    ("module", "spec"),
    [
        (nn.RNN(1, 1, nonlinearity="relu"), Spec(cells.RNN("relu"), 1, 1)),
        (nn.GRU(12, 4, bias=False), Spec(cells.GRU(), 12, 4, bias="none")),
        (nn.GRU(3, 9, 2, dropout=0.5).eval(), Spec(cells.GRU(), 3, 9, 2, dropout=0.5)),
        (nn.LSTM(5, 7, batch_first=True), Spec(cells.LSTM(), 5, 7, layout="batch_major")),
        (nn.LSTM(8, 2, 11).double(), Spec(cells.LSTM(), 8, 2, 11, dtype="float64")),
        (
            nn.LSTM(3, 8, 2, proj_size=2, bidirectional=True),
            Spec(cells.LSTM(proj_size=2), 3, 8, 2, direction="bidirectional"),
        ),
    ],
)
def test_from_torch_reads_the_options(module, spec):
    net = recurra.from_torch(module, backend="reference")
    assert net.spec == spec
    assert_same_output(net, module)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_cell_modules(kind, bias, backend):
    module = kind(WIDTH, WIDTH, bias)
    net = recurra.from_torch(module, backend=backend)
    stream, state = net.stream(3), None
    for frame in random_input(net, 3, 3):
        state = module(torch.tensor(frame), state)
        h = state[0] if kind is nn.LSTMCell else state
        assert_close(stream.step(frame), h.detach().numpy())
    assert from_arrays(module.state_dict(), cell=net.spec.cell).spec == net.spec


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda module, name: prune.l1_unstructured(module, name, 0.5),
    ],
)
def test_from_torch_computes_derived_weights_afresh(wrap, backend):
    module = wrap(nn.GRU(WIDTH, WIDTH), "weight_hh_l0").eval()
    for name, parameter in module.named_parameters():
        if not name.endswith("original"):
            parameter.data.mul_(1.5)
    assert_same_output(recurra.from_torch(module, backend=backend), module)


def test_from_torch_takes_a_layer_of_any_cell():
    module = recurra.torch.Recurrent(cells.SLSTM(), WIDTH, WIDTH, direction="reverse")
    net = recurra.from_torch(module, backend="reference")
    assert net.spec == Spec(cells.SLSTM(), WIDTH, WIDTH, direction="reverse")
    assert_same_output(net, module)


def test_from_torch_copies(backend):
    module = nn.LSTM(WIDTH, WIDTH)
    net = recurra.from_torch(module, backend=backend)
    x = random_input(net, 6, 3)
    before = net(x)
    module.weight_hh_l0.data.mul_(2)
    assert_same_bits(net(x), before)
    assert_same_output(recurra.from_torch(module, backend=backend), module)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights_are_widened(dtype):
    module = nn.GRU(3, 4).to(dtype)
    nets = recurra.from_torch(module, backend="reference"), from_arrays(module.state_dict())
    for net in nets:
        assert_same_output(net, module.float())


def test_overrides():
    options = {"direction": "reverse", "layout": "packed", "dtype": "float64"}
    module, spec = nn.GRU(3, 4), Spec(cells.GRU(reset="before"), 3, 4, **options)
    assert recurra.from_torch(module, cell=spec.cell, backend="reference", **options).spec == spec
    assert from_arrays(module.state_dict(), cell=spec.cell, **options).spec == spec
    with pytest.raises(TypeError, match="batch_first"):
        recurra.from_torch(module, batch_first=True)
    with pytest.raises(ValueError, match=r"has shape \(12, 3\); expected \(15, 3\)"):
        recurra.from_torch(module, hidden_size=5)


@pytest.mark.parametrize("module", [nn.Linear(2, 2), nn.Sequential(nn.GRU(2, 2)), {}, nn.GRU])
def test_from_torch_refuses_other_things(module):
    with pytest.raises(TypeError, match=r"module must be a torch\.nn\.RNN, LSTM or GRU"):
        recurra.from_torch(module)


@pytest.mark.parametrize("name", SHIPPED)
def test_from_state_dict_recovers_random_specs(name):
    random = np.random.default_rng(list(name.encode()))
    for _ in range(20):
        direction = str(random.choice(["forward", "bidirectional"]))
        bias = str(random.choice(["both", "input", "recurrent", "none"]))
        sizes = *random.choice([1, 2, 3, 4, 6, 12, 47], 2), random.integers(1, 4)
        dtype = str(random.choice(["float32", "float64"]))
        spec = Spec(SHIPPED[name], *sizes, direction=direction, bias=bias, dtype=dtype)
        weights = random_weights(spec)
        shuffled = {f"a.b.{key}": weights[key] for key in random.permutation(list(weights))}
        given = None if name.startswith("lstm") or name == "gru" else spec.cell
        net = from_arrays(shuffled | {"a.c.weight_ih_l0": np.zeros(1)}, "a.b.", given)
        assert net.spec.parameters == spec.parameters
        assert net.spec == dataclasses.replace(spec, bias=net.spec.bias)
        assert_same_bits(tuple(net.weights.values()), tuple(weights.values()))


def test_from_state_dict_reads_an_npz_file():
    model, file = nn.ModuleDict({"rnn": nn.LSTM(3, 4, 2), "head": nn.Linear(4, 1)}), io.BytesIO()
    np.savez(file, **{name: tensor.numpy() for name, tensor in model.state_dict().items()})
    file.seek(0)
    assert_same_output(from_arrays(np.load(file), "rnn."), model["rnn"])


@pytest.mark.parametrize("prefix", ["", "encoder", "head.", "missing."])
def test_a_wrong_prefix_lists_the_right_ones(prefix):
    layers = {"encoder": nn.GRU(2, 3), "decoder": nn.LSTMCell(2, 3), "head": nn.Linear(3, 1)}
    with pytest.raises(ValueError, match=r"try prefix='decoder\.' or 'encoder\.'"):
        from_arrays(nn.ModuleDict(layers).state_dict(), prefix)


def test_from_state_dict_refusals():
    @recurra.cell()
    def blind(p, x, h):
        return p.linear("hh", h) + x.mean()

    lstm, normed = nn.LSTM(3, 4, 2).state_dict(), random_weights(Spec(cells.LayerNormLSTM(), 3, 4))
    parametrized = parametrizations.orthogonal(nn.GRU(3, 4), "weight_hh_l0").state_dict()
    refusals = [
        (nn.RNN(3, 4).state_dict(), {}, "tanh from ReLU: pass cell="),
        (normed, {}, "are not an LSTM's or a GRU's: pass cell="),
        ({}, {}, "no recurrent weights"),
        ([], {}, "arrays must map names to arrays, got list"),
        (parametrized, {}, r"parametrized.* use from_torch"),
        (lstm, {"cell": "lstm"}, "cell must be a cell"),
        (lstm, {"cell": cells.GRU()}, r"has shape \(16, \d\); expected"),
        (lstm, {"cell": cells.LayerNormLSTM()}, r"missing \['gain_ih_l0'"),
        (lstm | {"bias_hh_l0": np.zeros(15)}, {}, r"hh_l0'\] has shape \(15,\); expected \(16,\)"),
        (lstm | {"weight_ih_l3": np.zeros((16, 4))}, {}, r"missing \['weight_ih_l2'"),
        (lstm | {"scale": np.ones(1)}, {}, r"unexpected \['scale'\]"),
        ({"weight_hh": np.eye(4)}, {"cell": blind}, "do not tell its input_size: pass input_size="),
    ]
    for arrays, options, message in refusals:
        with pytest.raises((TypeError, ValueError), match=message):
            from_arrays(arrays, **options)
    assert from_arrays({"weight_hh": np.eye(4)}, cell=blind, input_size=9).spec.input_size == 9


def test_a_net_takes_parameters_as_they_are():
    module = nn.GRU(3, 4)
    assert_same_output(
        recurra.Net(Spec(cells.GRU(), 3, 4), dict(module.named_parameters())), module
    )


def test_conversions_take_an_algorithm():
    module, x = nn.GRU(3, 4), np.zeros((2, 1, 3), np.float32)
    for net in (
        recurra.from_torch(module, algorithm="persistent_static"),
        recurra.from_state_dict(module.state_dict(), algorithm="persistent_static"),
    ):
        assert net.explain(x).algorithm == "persistent_static"


def test_a_projected_layer_that_skips_its_input_tells_its_sizes():
    spec = Spec(cells.LSTM(proj_size=2), 4, 4, 2, input_mode="skip")
    net = recurra.from_state_dict(random_weights(spec), input_mode="skip", backend="reference")
    assert net.spec == spec


def test_an_unknown_override_is_refused_with_the_options(tmp_path):
    module = nn.GRU(3, 4)
    torch.save(module.state_dict(), tmp_path / "gru.pt")
    for convert, source in (
        (recurra.from_torch, module),
        (recurra.from_state_dict, module.state_dict()),
        (recurra.load, tmp_path / "gru.pt"),
    ):
        with pytest.raises(TypeError, match=r"batch_first is no option of a Spec; .* layout"):
            convert(source, batch_first=True)


def test_names_that_no_weight_could_have_are_refused():
    with pytest.raises(ValueError, match=r"have no weight's name: \['a-b_l0'\]"):
        recurra.from_state_dict({"a-b_l0": np.zeros(3)})
