"""What a user's cell can declare: further inputs, an output of its own, initial values."""

import numpy as np
import pytest

import oracles
import recurra
from nets import assert_close, random_input, random_net, random_state, run_checked
from recurra.math import concat, sigmoid, tanh


@recurra.cell(inputs={"attention": 1, "context": 3})
def attentive(p, x, h, attention, context):
    z, n = (p.linear("ih", concat(x, context), gates=2) + p.linear("hh", h, gates=2)).split(2)
    return h + attention * sigmoid(z) * (tanh(n) - h)


def attentive_oracle(cell, w, x, h, attention, context):
    z, n = np.split(oracles.affine(w, "ih", np.r_[x, context]) + oracles.affine(w, "hh", h), 2)
    share = attention * oracles.sigmoid(z)
    h = (1 - share) * h + share * np.tanh(n)
    return h, (h,)


@recurra.cell(states=(recurra.State("h", initial=0.5), recurra.State("count", 1.0, width=1)))
def with_readout(p, x, h, count):
    h = tanh(p.linear("joined", concat(x, h)))
    return p.linear("out", h, width=4) / count, h, count + 1


def with_readout_oracle(cell, w, x, h, count):
    h = np.tanh(oracles.affine(w, "joined", np.r_[x, h]))
    return oracles.affine(w, "out", h) / count, (h, count + 1)


def further_inputs(*leading):
    random = np.random.default_rng(3)
    return {n: random.random((*leading, w), np.float32) for n, w in attentive.inputs.items()}


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_every_layer_reads_the_further_inputs(direction, backend):
    net = random_net(attentive, backend, num_layers=2, direction=direction)
    x, inputs = random_input(net, 6, 4), further_inputs(6, 4)
    inputs["context"] = inputs["context"][::-1, :, ::-1]
    inputs["attention"][3:, 1] = np.nan  # padding
    run_checked(net, x, lengths=[6, 3, 0, 5], inputs=inputs, step=attentive_oracle)


def test_further_inputs_follow_the_layout(backend):
    net = random_net(attentive, backend, layout="batch_major")
    x, inputs = random_input(net, 6, 4), further_inputs(6, 4)
    y, final = oracles.run(net.spec, net.weights, x, inputs=inputs, step=attentive_oracle)
    swapped = {name: array.swapaxes(0, 1) for name, array in inputs.items()}
    assert_close(net(x.swapaxes(0, 1), inputs=swapped), (y.swapaxes(0, 1), final))
    stream = net.stream(4)
    frames = [stream.step(x[t], inputs={n: a[t] for n, a in inputs.items()}) for t in range(6)]
    assert_close((np.stack(frames), stream.state), (y, final))


def test_further_inputs_are_checked(backend):
    net = random_net(attentive, backend)
    x, inputs = random_input(net, 6, 4), further_inputs(6, 4)
    for wrong in None, {"context": inputs["context"]}, inputs | {"other": x}:
        with pytest.raises(ValueError, match=r"inputs must be a dict of \['attention', 'context'"):
            net(x, inputs=wrong)
    with pytest.raises(ValueError, match=r"'context'\] has shape \(5, 4, 3\); expected \(6, 4, 3"):
        net(x, inputs=inputs | {"context": inputs["context"][1:]})
    with pytest.raises(ValueError, match="inputs must be a dict"):
        net.stream(4).step(x[0])


@pytest.mark.parametrize("merge", ["concat", "sum"])
def test_an_output_that_is_no_state(merge, backend):
    net = random_net(with_readout, backend, num_layers=2, direction="bidirectional", merge=merge)
    x, reset = random_input(net, 7, 3), np.arange(21).reshape(7, 3) % 4 == 0
    assert net.spec.output_size == (8 if merge == "concat" else 4)
    for state in None, random_state(net, 3):
        run_checked(net, x, state, lengths=[7, 0, 4], reset=reset, step=with_readout_oracle)


def test_dropout_is_off_and_zoneout_takes_its_expectation(backend):
    def zoned(cell, w, x, h):
        h = 0.25 * h + 0.75 * oracles.gru(cell, w, x, h)[0]
        return h, (h,)

    rates = {"dropout": 0.5, "input_dropout": 0.5, "recurrent_dropout": 0.5, "zoneout": 0.25}
    net = random_net(recurra.cells.GRU(), backend, num_layers=2, **rates)
    run_checked(net, random_input(net, 5, 3), step=zoned)


@pytest.mark.parametrize("own", [attentive, with_readout])
def test_from_state_dict_finds_the_sizes_of_any_cell(own):
    net = random_net(own, "reference", 7, 5, 2, direction="bidirectional")
    assert recurra.from_state_dict(net.weights, cell=own, backend="reference").spec == net.spec
