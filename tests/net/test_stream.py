import gc

import numpy as np
import pytest

import oracles
from nets import (
    SHIPPED,
    WIDTH,
    assert_close,
    assert_same_bits,
    random_input,
    random_net,
    random_state,
)


@pytest.fixture
def net(backend):
    return random_net(SHIPPED["lstm"], backend, num_layers=2)


def rows_of(state, rows):
    return tuple(array[:, rows] for array in state)


@pytest.mark.parametrize("batch", [1, 7])
def test_frames_and_chunks_continue_one_sequence(cell, batch, backend):
    net = random_net(cell, backend, num_layers=2)
    x, stream = random_input(net, 12, batch), net.stream(batch)
    pieces = [stream.step(frame)[None] for frame in x[:3]]
    pieces += [stream.step(x[3:8]), stream.step(x[8:8]), stream.step(x[8])[None]]
    pieces += [stream.step(x[9:])]
    assert_close((np.concatenate(pieces), stream.state), oracles.run(net.spec, net.weights, x))


def test_a_batch_major_chunk_in_float64(backend):
    net = random_net(SHIPPED["gru"], backend, layout="batch_major", dtype="float64")
    x, stream = random_input(net, 3, 5), net.stream(3)
    y = np.concatenate([stream.step(x[:, 0])[:, None], stream.step(x[:, 1:])], axis=1)
    assert_close(y.swapaxes(0, 1), oracles.run(net.spec, net.weights, x.swapaxes(0, 1))[0])


def test_one_row_takes_a_bare_frame_or_a_list(net):
    x, stream = random_input(net, 2), net.stream()
    assert_close(np.stack([stream.step(x[0]), stream.step(x[1].tolist())]), net(x)[0])


@pytest.mark.parametrize("batch", [1, 3])
def test_frames_and_outs_of_any_strides(net, batch):
    x, stream = random_input(net, 4, batch), net.stream(batch)
    x[2] = 0.5
    frames = [x[0, ::-1, ::-1].copy()[::-1, ::-1], np.asfortranarray(x[1])]
    frames += [np.broadcast_to(np.float32(0.5), x[2].shape), x[3].repeat(2, axis=1)[:, ::2]]
    y = np.zeros((2 * WIDTH, batch, 4), np.float32).T
    for frame, out in zip(frames, y[..., ::2], strict=True):
        assert stream.step(frame, out=out) is out
    assert_close(y[..., ::2], net(x)[0])
    assert not y[..., 1::2].any()


def test_a_frame_may_be_its_own_out(net):
    x = random_input(net, 3)
    expected = net.stream(3).step(x)
    assert_same_bits(net.stream(3).step(x, out=x), expected)


def test_results_are_fresh_and_streams_are_apart(net):
    x, stream, other = random_input(net, 2, 3), net.stream(3), net.stream(3)
    first, state = stream.step(x[0]), stream.state
    stream.step(x[1])
    stream.state[0].fill(np.nan)
    assert_same_bits((other.step(x[0]), other.state), (first, state))
    assert_close(stream.state, net(x)[1])


def test_a_stream_outlives_its_net(backend):
    net = random_net(SHIPPED["gru"], backend)
    x, stream = random_input(net, 1, 1), net.stream()
    expected = net(x)[0][0]
    del net
    gc.collect()
    litter = [np.full(size, np.nan, np.float32) for size in range(16, 2048, 16)]
    assert_close(stream.step(x[0]), expected)
    del litter


def test_the_state_can_be_set(net):
    x, state, stream = random_input(net, 1, 3), random_state(net, 3), net.stream(3)
    stream.state = state
    y = stream.step(x[0])
    assert_close((y[None], stream.state), oracles.run(net.spec, net.weights, x, state))
    assert_same_bits(state, random_state(net, 3))


@pytest.mark.parametrize("rows", [None, [0, 2], [True, False, True], 1, []])
def test_reset_gives_rows_their_declared_values(rows, backend):
    net = random_net(SHIPPED["slstm"], backend)
    stream, expected = net.stream(3), random_state(net, 3)
    stream.state = expected
    stream.reset(rows)
    for array, initial in zip(expected, [0, 0, 0, -np.inf], strict=True):
        array[:, slice(None) if rows is None else rows] = initial
    assert_same_bits(stream.state, expected)


@pytest.mark.parametrize("lengths", [[1, 0, 1], None])
def test_a_frame_takes_resets_and_lengths(net, lengths):
    x, state, stream = random_input(net, 1, 3), random_state(net, 3), net.stream(3)
    stream.state, reset = state, np.array([[True, True, False]])
    y = stream.step(x[0], lengths=lengths, reset=reset[0])
    expected = oracles.run(net.spec, net.weights, x, state, lengths=lengths, reset=reset)
    assert_close((y[None], stream.state), expected)


@pytest.mark.parametrize("rows", [[2, 0, 1], [1, 1, 1], [2], [0, 0, 1, 2, 2], []])
def test_reorder_as_a_beam_search_does(net, rows):
    state, stream = random_state(net, 3), net.stream(3)
    stream.state = state
    stream.reorder(rows)
    assert stream.batch == len(rows)
    x = random_input(net, 1, len(rows))
    expected = oracles.run(net.spec, net.weights, x, rows_of(state, rows))
    assert_close((stream.step(x[0])[None], stream.state), expected)


def test_a_refused_call_leaves_the_state_alone(net):
    x, state, stream = random_input(net, 3), random_state(net, 3), net.stream(3)
    stream.state = state
    refusals = [
        (r"x has shape \(2, 11\); expected a frame \(3, 11\)", lambda: stream.step(x[:2])),
        (r"x has shape \(11,\)", lambda: stream.step(x[0])),
        (r"x has shape \(3, 10\)", lambda: stream.step(x[:, 1:])),
        ("x has dtype float64; expected float32", lambda: stream.step(x.astype(float))),
        ("x has dtype >f4; expected float32", lambda: stream.step(x.astype(">f4"))),
        ("x must be an array, got NoneType", lambda: stream.step(None)),
        (r"out has shape \(2, 11\); expected \(3, 11\)", lambda: stream.step(x, out=x[1:])),
        ("out has dtype float64", lambda: stream.step(x, out=x.astype(float))),
        ("out is read-only", lambda: stream.step(x, out=np.broadcast_to(x, x.shape))),
        (r"reset has shape \(1,\); expected \(3,\)", lambda: stream.step(x, reset=[True])),
        ("rows holds 3; expected 0 to 2", lambda: stream.reorder([0, 3])),
        ("rows holds -1; expected 0 to 2", lambda: stream.reset([-1])),
        ("if it is a mask, make it boolean", lambda: stream.reset([0, 0, 1])),
        ("rows must be a list of integers", lambda: stream.reorder([0.5])),
        (r"state\[1\] has shape", lambda: setattr(stream, "state", (state[1], state[1][:1]))),
    ]
    for message, attempt in refusals:
        with pytest.raises((TypeError, ValueError), match=message):
            attempt()
        assert_same_bits(stream.state, state)


@pytest.mark.parametrize(
    "options", [{"direction": "reverse"}, {"direction": "bidirectional"}, {"layout": "packed"}]
)
def test_only_a_padded_forward_net_streams(options, backend):
    with pytest.raises(ValueError, match="a stream needs direction='forward' and a padded layout"):
        random_net(SHIPPED["gru"], backend, **options).stream()


def test_an_interrupted_reorder_changes_nothing(net, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    x, stream = random_input(net, 6, 5), net.stream(5)
    stream.step(x[:3])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(net._program), "bind", interrupted)
        stream.reorder([0, 1])
    assert stream.batch == 5
    assert_close(stream.step(x[3:]), net(x)[0][3:])
