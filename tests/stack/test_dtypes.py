"""The data's type apart from that of the arithmetic, and that of the weights."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

import oracles
import recurra
from gradients import random_problem
from nets import assert_close, assert_same_bits, random_input, random_net, random_state
from option_checks import SIZE
from processes import run_python
from recurra import SeqData
from recurra.cells import AUGRU, RNN

HALVES = ["float16", "bfloat16"]
PAIRS = [("float16", "float32"), ("bfloat16", "float32"), ("float32", "float64")]


def cast(arrays, dtype):
    if isinstance(arrays, tuple):
        return tuple(cast(array, dtype) for array in arrays)
    return arrays.astype(dtype)


def two_nets(data, compute, backend, cell=RNN(), **options):  # noqa: B008
    wide = random_net(cell, backend, SIZE, SIZE, 2, dtype=compute, **options)
    spec = replace(wide.spec, dtype=data, compute_dtype=compute)
    return recurra.Net(spec, wide.weights, backend=backend), wide


@pytest.mark.parametrize(("data", "compute"), PAIRS)
def test_results_are_rounded_once_at_the_end(data, compute, backend):
    net, wide = two_nets(data, compute, backend, direction="bidirectional", merge="sum", fill=-2)
    x, state = random_input(net, 30, 3), random_state(net, 3)
    for lengths in [30, 0, 7], None, None:
        result = net(x, state, lengths=lengths)
        assert_same_bits(result, cast(wide(*cast((x, state), compute), lengths=lengths), data))
    expected = oracles.run(net.spec, net.weights, x, state)
    assert_close(cast(result, float), expected, float(ml_dtypes.finfo(data).eps))
    assert_same_bits(net(x.tolist(), cast(state, compute), out=x)[0], result[0])
    assert {weight.dtype.name for weight in net.weights.values()} == {compute}


@pytest.mark.parametrize(("data", "compute"), PAIRS)
def test_a_stream_keeps_its_state_unrounded(data, compute, backend):
    net, wide = two_nets(data, compute, backend)
    x, stream = random_input(net, 9, 2), net.stream(2)
    y = [stream.step(x[0]), stream.step(x[1], reset=[False, False]), *stream.step(x[2:8])]
    stream.reorder([0, 1])
    stream.state = stream.state
    y.append(stream.step(x[8], out=np.empty_like(x[8])))
    assert_same_bits(np.stack(y), net(x)[0])
    assert_same_bits(stream.state, wide(cast(x, compute))[1])


@pytest.mark.parametrize("half", HALVES)
def test_a_float32_net_widens_16_bit_arrays(half, backend):
    net = random_net(AUGRU(), backend, SIZE, SIZE)
    x, state = cast((random_input(net, 4, 3), random_state(net, 3)), half)
    inputs, wide = {"attention": x[..., :1]}, cast(x, "float32")
    expected = net(wide, cast(state, "float32"), inputs={"attention": wide[..., :1]})
    assert_same_bits(net(x, state, inputs=inputs), expected)
    tensor = torch.from_numpy(wide).to(getattr(torch, half))
    assert_same_bits(net(tensor, state, inputs=inputs), expected)
    y, _ = net(SeqData(x[:, :, None]), state, inputs={"attention": x[:, :, None, :1]})
    assert_same_bits(y.data[:, :, 0], expected[0])
    (stream := net.stream(3)).state = state
    assert_same_bits(stream.step(x[0], inputs={"attention": x[0, :, :1]}), expected[0][0])
    assert_same_bits(stream.step(x[1:], inputs={"attention": x[1:, :, :1]}), expected[0][1:])
    plain = random_net(RNN(), backend, SIZE, SIZE)
    for _ in range(2):
        assert_same_bits(plain(x), plain(wide))
    assert_same_bits(plain.stream(3).step(x[0]), plain(wide)[0][0])


@pytest.mark.parametrize("recompute", [None, 2])
@pytest.mark.parametrize(("data", "compute"), [*PAIRS, ("float32", "float32")])
def test_training(data, compute, recompute, backend):
    spec = recurra.Spec(RNN(), SIZE, SIZE, 2, dtype=data, compute_dtype=compute)
    given = "float16" if data == compute else data
    problem = random_problem(replace(spec, dtype=compute), lengths=[5, 0, 2])

    def with_data(spec, dtype):
        arrays = {k: cast(cast(problem.arrays[k], given), dtype) for k in ("x", "state:0")}
        dy, dstate = cast(cast((problem.dy, problem.dstate), given), dtype)
        changed = replace(problem.changed(arrays), spec=spec, dy=dy, dstate=dstate)
        return changed.gradients(backend, recompute=recompute)

    found, expected = with_data(spec, given), with_data(problem.spec, compute)
    for name, gradient in expected.items():
        assert_same_bits(found[name], gradient if name in spec.parameters else cast(gradient, data))
    assert recurra.train.initial_weights(spec)["bias_hh_l0"].dtype == compute


def test_bfloat16_is_loaded_only_when_it_is_asked_for():
    code = """
        import sys
        import recurra
        from nets import random_net

        random_net(recurra.cells.RNN(), "reference", 1, 1, dtype="float16")([[1.0]])
        assert "ml_dtypes" not in sys.modules
        print(recurra.SeqData([[[[1.5]]]], dtype="bfloat16").dtype)
    """
    assert run_python(code).stdout.split() == ["bfloat16"]


def test_the_compute_type_follows_the_data_type_unless_it_was_chosen():
    spec = recurra.Spec(RNN(), 2, 2, dtype=ml_dtypes.bfloat16)
    assert (spec.dtype, spec.compute_dtype) == ("bfloat16", "float32")
    double = replace(spec, dtype="float64")
    assert double.compute_dtype == "float64"
    assert replace(double, dtype="float32").compute_dtype == "float32"
    assert (
        replace(replace(spec, compute_dtype="float64"), dtype="float32").compute_dtype == "float64"
    )


@pytest.mark.parametrize(("own", "other"), [("float16", "float32"), ("float16", "bfloat16")])
def test_no_input_is_narrowed(own, other):
    net = random_net(RNN(), "reference", dtype=own)
    for call in net, net.stream(3).step:
        with pytest.raises(TypeError, match=f"x has dtype {other}; expected {own}"):
            call(np.zeros((3, 11), other))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compute_dtype": "float16"}, "compute_dtype must be one of 'float32', 'float64'"),
        ({"dtype": "float64", "compute_dtype": "float32"}, "narrower than dtype='float64'"),
        ({"weight_dtype": "int4"}, "weight_dtype must be one of"),
        ({"dtype": "float64", "weight_dtype": "int8"}, "needs float32 arithmetic"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        recurra.Spec(RNN(), 2, 2, **options)


@pytest.mark.parametrize("half", HALVES)
def test_quantized_weights_are_rounded_and_cannot_be_trained(half):
    full = random_net(RNN(), "reference")
    net = recurra.Net(replace(full.spec, weight_dtype=half), full.weights, backend="reference")
    for name, weight in full.weights.items():
        held = cast(cast(weight, half), "float32") if weight.ndim == 2 else weight
        assert_same_bits(net.weights[name], held)
    with pytest.raises(ValueError, match=f"weight_dtype='{half}' is for inference only"):
        recurra.train.forward(net.spec, full.weights, random_input(net, 2, 2))
    with pytest.raises(ValueError, match="for inference only"):
        recurra.train.tape_size(net.spec, 2, 2)
