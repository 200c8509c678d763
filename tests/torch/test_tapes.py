"""A tape's memory is used again, but never while anything can still read it."""

import pytest

from recurra.base import memory
from torch_models import WIDTH, random, twins


@pytest.fixture(autouse=True)
def nothing_idle():
    memory.buffers.idle.clear()


def tape_of(y):
    return y.grad_fn.saved_tensors[0]


def test_the_next_step_uses_the_same_memory():
    _, layer = twins()
    addresses = set()
    for steps in 400, 400, 150, 390:
        y, _ = layer(random(steps, 8, WIDTH))
        addresses.add(tape_of(y).data_ptr())
        y.sum().backward()
        assert len(memory.buffers.idle) == 1
    assert len(addresses) == 1


def test_a_view_of_a_tape_keeps_it_from_reuse():
    _, layer = twins()
    x = random(400, 8, WIDTH)
    piece = tape_of(layer(x)[0]).detach()[100:200]
    before = piece.numpy().tobytes()
    layer(2 * x)[0].sum().backward()
    assert piece.numpy().tobytes() == before


def test_idle_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(memory.buffers, "capacity", 16 << 20)
    _, layer = twins()
    results = [layer(random(1600, 8, WIDTH)) for _ in range(10)]
    results.clear()
    assert 0 < sum(map(len, memory.buffers.idle.values())) <= 16 << 20
