"""Pooled memory is used again, is never shared, and is bounded."""

import random

import numpy as np
import pytest

from recurra.base import memory

MIB = 1 << 20


def test_borrowed_blocks_are_aligned_and_apart_and_the_idle_ones_bounded():
    pool, held, draw = memory.Pool(8 * MIB), [], random.Random(0)
    for _ in range(1000):
        if held and draw.random() < 0.5:
            pool.give_back(held.pop(draw.randrange(len(held))))
        else:
            block = pool.borrow("a block", size := draw.randrange(1, 2 << draw.randrange(24)))
            assert len(block) >= size and block.ctypes.data % 64 == 0
            assert not any(np.may_share_memory(block, other) for other in held)
            held.append(block)
        large = [len(block) for block in pool.idle.values() if len(block) > MIB]
        assert len(pool.idle) <= 32 and (sum(large) <= 8 * MIB or len(large) == 1)


@pytest.mark.parametrize("sizes", [[100], [20 * MIB], [MIB, 3 * MIB, 2 * MIB]])
def test_a_steady_loop_gets_no_fresh_block(sizes):
    pool = memory.Pool(8 * MIB)

    def step():
        blocks = [pool.borrow("a block", size) for size in sizes]
        for block in blocks:
            pool.give_back(block)
        return blocks

    first = step()
    for _ in range(3):
        assert sorted(map(id, step())) == sorted(map(id, first))


def test_a_lease_ends_only_with_its_last_view():
    memory.buffers.idle.clear()
    view = memory.lease("an array", (4, MIB), np.float32)[1:].T
    assert not memory.buffers.idle
    del view
    assert len(memory.buffers.idle) == 1
    memory.release_idle()
    assert not memory.buffers.idle
