"""Objects that pass for arrays, and what may happen to a stream between its steps."""

import copy
import weakref

import numpy as np
import pytest

import recurra
from recurra.backends.cpu import plan
from recurra.backends.cpu.runtime.launch import Launch


@recurra.cell()
def running_sum(p, x, h):
    return h + x


@pytest.fixture
def net():
    return recurra.Net(recurra.Spec(running_sum, 2, 2, num_layers=2), {})


FRAME = np.array([[1, 2]], np.float32)


@pytest.mark.parametrize("x", [FRAME, FRAME[None]])
def test_out_may_be_a_proxy(net, x):
    array = np.zeros_like(x)
    proxy = weakref.proxy(array)
    assert net.stream().step(x, out=proxy) is proxy
    assert array.ravel().tolist() == [1, 2]


@pytest.mark.parametrize("x", [[[None, None]], [["1", "2"]], [[1j, 2]], np.ma.array(FRAME, mask=1)])
def test_what_is_not_plain_real_numbers_is_refused(net, x):
    with pytest.raises(TypeError, match=r"^x "):
        net(x)


def test_an_out_that_overlaps_itself_is_refused(net):
    out = np.lib.stride_tricks.as_strided(np.zeros(9, np.float32), (3, 2), (4, 4))
    with pytest.raises(ValueError, match="share memory"):
        net(np.ones((3, 2), np.float32), out=out)


def test_ragged_lists_are_named(net):
    with pytest.raises(ValueError, match=r"^lengths is not a regular"):
        net(FRAME[None], lengths=[[1], [1, 2]])
    with pytest.raises(ValueError, match=r"^rows is not a regular"):
        net.stream().reorder([[0], [0, 0]])
    with pytest.raises(ValueError, match=r"reset has shape \(2,\); expected \(\)"):
        net.stream().step(FRAME[0], reset=[True, False])


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copied_stream_goes_on_alone(net, duplicate):
    stream = net.stream()
    stream.step(FRAME)
    twin = duplicate(stream)
    assert twin.step(FRAME).tolist() == stream.step(FRAME).tolist() == [[3, 6]]


def test_an_interrupted_chunk_leaves_the_state_as_it_was(net, monkeypatch):
    stream, pieces = net.stream(), Launch.pieces
    stream.step(FRAME)

    def interrupted(launch, lengths):
        yield next(pieces(launch, lengths))
        raise KeyboardInterrupt

    monkeypatch.setattr(plan, "_WORK_PER_RETURN", 10_000)
    monkeypatch.setattr(Launch, "pieces", interrupted)
    with pytest.raises(KeyboardInterrupt):
        stream.step(np.ones((77, 1, 2), np.float32))
    assert stream.state[0].tolist() == [[[1, 2]], [[1, 2]]]
