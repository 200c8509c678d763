"""Runs native calls with every array against a guard page, and with scratch memory poisoned."""

import contextlib
import ctypes
import mmap
from unittest import mock

import numpy as np
from numpy.lib.array_utils import byte_bounds

from platforms import forbid_access
from recurra.backends.cpu import abi
from recurra.backends.cpu.kernel import work_sharing
from recurra.backends.cpu.runtime.process import runtime
from recurra.base import memory

REGION = 1 << 27  # bytes between two guard pages
_regions = []


def _region(index):
    while len(_regions) <= index:
        memory = mmap.mmap(-1, REGION + 2 * mmap.PAGESIZE, access=mmap.ACCESS_COPY)
        pages = np.frombuffer(memory, np.uint8)
        for guard in (pages[: mmap.PAGESIZE], pages[-mmap.PAGESIZE :]):
            forbid_access(guard)
        _regions.append(pages[mmap.PAGESIZE : -mmap.PAGESIZE])
    return _regions[index]


def _spans(arrays):
    """[low, high, indices] of the arrays' memory. Those that overlap must move together."""
    spans = []
    known = [(k, a) for k, a in enumerate(arrays) if isinstance(a, np.ndarray)]
    for (low, high), k in sorted((byte_bounds(a) if a.size else (0, 0), k) for k, a in known):
        if spans and low < spans[-1][1]:
            spans[-1][1] = max(high, spans[-1][1])
            spans[-1][2].append(k)
        else:
            spans.append([low, high, [k]])
    return spans


class GuardedArrays:
    """Makes arrays that each touch a guard page at one end, and are filled with NaN."""

    def __init__(self, random):
        self._random, self._count = random, 0

    def aligned(self, _, size):
        """`size` must be whole cache lines, for the start to be aligned."""
        region, self._count = _region(self._count), self._count + 1
        block = region[REGION - size :] if self._random.random() < 0.7 else region[:size]
        block[:] = 0xFF
        return block

    def empty(self, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return self.aligned("", size).view(dtype).reshape(shape)

    def copy(self, values, dtype, order="C"):
        array = self.empty(np.shape(values), dtype)
        array[...] = values
        return array


def strided(draw, array):
    """The same values with axes in any order, gaps between them, and some of them backwards."""
    if draw.random() < 0.4:
        return array
    order = draw.sample(range(array.ndim), array.ndim)
    steps = [draw.choice([1, 1, 1, 2, -1]) for _ in order]
    base = np.full(
        [array.shape[a] * abs(s) for a, s in zip(order, steps, strict=True)], 77, array.dtype
    )
    view = base[tuple(slice(None, None, s) for s in steps)].transpose(np.argsort(order))
    view[...] = array
    return view


class Guard:
    """A context in which each native call works on copies that touch a guard page at one end."""

    def __init__(self, random, poison=0xFF, checks_inputs=True):
        """An input is read-only, but so are the views of PyTorch layers' results."""
        self.checks_inputs = checks_inputs
        self.random, self.poison, self.calls = random, poison, 0

    def poisoned(self, _, size, *most):
        return np.full(size, self.poison, np.uint8)  # all ones are a NaN of every width

    def run(self, native, header, *arrays):
        moved, copies = list(arrays), []
        for number, (low, high, members) in enumerate(_spans(arrays)):
            region, size = _region(number), high - low
            assert size <= REGION, f"an array of {size:,} bytes does not fit between the guards"
            start = REGION - size if self.random.random() < 0.7 else 0
            ctypes.memmove(region.ctypes.data + start, low, size)
            for k in members:
                array, offset = arrays[k], (arrays[k].ctypes.data - low) * bool(size)
                moved[k] = np.ndarray(
                    array.shape, array.dtype, region, start + offset, array.strides
                )
            copies.append((low, region[start : start + size], members))
        scratch = moved[abi.Fixed.SCRATCH]
        if scratch is not None:
            scratch[:] = self.poison
        native(header, *moved)
        self.calls += 1
        for low, copy, members in copies:
            if not self.checks_inputs or any(arrays[k].flags.writeable for k in members):
                ctypes.memmove(low, copy.ctypes.data, len(copy))
            else:
                assert ctypes.string_at(low, len(copy)) == copy.tobytes(), "an input was written to"
        if scratch is not None:
            packed = moved[abi.Fixed.PACKED]
            if isinstance(packed, np.ndarray) and np.may_share_memory(packed, scratch):
                scratch = scratch[: packed.ctypes.data - scratch.ctypes.data]  # one block has both
            self._check_gaps(header, scratch)

    def _check_gaps(self, header, scratch):
        """At least a page that nothing may write lies behind each thread's part."""
        call = dict(zip(abi.Call.fields, np.frombuffer(header, np.uint64).tolist(), strict=True))
        areas = scratch[work_sharing.COUNTER_BYTES :].reshape(-1, call["scratch_stride"])
        assert (areas[:, -4096:] == self.poison).all(), "a thread left its scratch memory"

    @contextlib.contextmanager
    def active(self):
        native = runtime().run
        with (
            mock.patch.object(runtime(), "run", lambda *arguments: self.run(native, *arguments)),
            mock.patch.object(memory, "aligned", self.poisoned),
            mock.patch.object(memory.scratch, "borrow", self.poisoned),
        ):
            yield self
