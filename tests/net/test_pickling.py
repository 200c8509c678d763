"""Nets and streams travel to other processes, whatever their cells."""

import copy
import pickle

import numpy as np
import pytest

import own_cells
import recurra
from nets import assert_same_bits, random_input, random_net
from processes import run_python
from recurra.cells import LSTM, RNN
from recurra.math import tanh

LAMBDA = recurra.cell()(lambda p, x, h: tanh(p.linear("ih", x) + p.linear("hh", h)))


@pytest.mark.parametrize("cell", [LSTM(), own_cells.readout, LAMBDA], ids=repr)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_stream_goes_on_where_it_was(cell, dtype, backend):
    net = random_net(cell, backend, dtype=dtype)
    x, stream = random_input(net, 6, 2), net.stream(2)
    stream.step(x[:3])
    same_net, same_stream = pickle.loads(pickle.dumps((net, stream)))
    assert_same_bits(same_net(x), net(x))
    assert_same_bits(same_stream.step(x[3:]), stream.step(x[3:]))
    assert (same_net.spec == net.spec) == (cell is not LAMBDA)
    assert same_net.explain(x).backend == backend


def test_options_and_quantized_weights_survive():
    options = {"direction": "bidirectional", "reverse_cell": LAMBDA, "merge_at": "end"}
    net = random_net(RNN("elu"), "reference", 3, 4, 2, weight_dtype="int8", fill=np.nan, **options)
    x, twice = random_input(net, 4, 2), pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(net))))
    assert_same_bits(twice(x, lengths=[1, 4]), net(x, lengths=[1, 4]))
    assert copy.deepcopy(net).spec == net.spec


def test_cells_of_a_script_load_in_a_process_without_it(tmp_path):
    code = """
        import dataclasses, pickle, sys
        import recurra
        from nets import random_input, random_net

        @recurra.cell()
        def function(p, x, h):
            return recurra.math.tanh(p.linear("ih", x) + p.linear("hh", h))

        @dataclasses.dataclass(frozen=True)
        class Leaky(recurra.Cell):
            leak: float
            def step(self, p, x, h):
                return self.leak * h + p.linear("ih", x)

        nets = [random_net(cell, "reference", num_layers=2) for cell in (function, Leaky(0.5))]
        x = random_input(nets[0], 3, 2)
        with open(sys.argv[1], "wb") as file:
            pickle.dump([(net.stream(2), x, net(x)[0]) for net in nets], file)
    """
    run_python(code, tmp_path / "streams.pickle")
    first, second = pickle.loads((tmp_path / "streams.pickle").read_bytes())
    for stream, x, y in first, second:
        assert_same_bits(stream.step(x), y)


def test_a_net_keeps_its_algorithm_and_explains_it():
    plain = random_net(LSTM(), "cpu")
    net = pickle.loads(pickle.dumps(recurra.Net(plain.spec, plain.weights, algorithm="standard")))
    x = random_input(net, 3, 2)
    assert net.explain(x, lengths=[3, 1]).algorithm == "standard"
    assert_same_bits(net(x), plain(x))
    with pytest.raises(ValueError, match="x has shape"):
        net.explain(x[..., 1:])
    with pytest.raises(ValueError, match="algorithm must be one of"):
        recurra.Net(plain.spec, plain.weights, algorithm="fast")
    with pytest.raises(ValueError, match="algorithm must be one of"):
        recurra.train.forward(plain.spec, plain.weights, x, algorithm="fast")
